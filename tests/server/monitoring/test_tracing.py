"""Trace context in answers and logs, and spans at a collector on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from packwell.server.monitoring.tracing import Tracer
from tests.server.grpc.support import message, stub_of
from tests.server.samples import INPUT, create_upsampler, tensor
from tests.support.server import Server, wait_until

TRACE, PARENT = "1234567890abcdef" * 2, "fedcba0987654321"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def over_http(server, model, headers):
    body = {"inputs": [tensor("input", INPUT)]}
    return server.http.post(f"/v2/models/{model}/infer", json=body, headers=headers).headers


def over_grpc(server, model, headers):
    with stub_of(server) as stub:
        call = stub.ModelInfer.future(message(model, "input", INPUT), metadata=headers.items())
        return dict(call.trailing_metadata())


@pytest.mark.parametrize("send", [over_http, over_grpc])
@pytest.mark.parametrize("exists", [True, False])
def test_the_ids_come_back_and_reach_the_log(server, upsampler, send, exists):
    headers = {"traceparent": TRACEPARENT, "x-request-id": upsampler}
    answered = send(server, upsampler if exists else "absent", headers)
    assert {name: answered[name] for name in headers} == headers
    (event,) = wait_until(
        lambda: [e for e in server.events("request") if e["request_id"] == upsampler]
    )
    assert (event["trace_id"], event["status"]) == (TRACE, 200 if exists else 404)


@pytest.mark.parametrize("send", [over_http, over_grpc])
@pytest.mark.parametrize(
    "parent",
    ["nonsense", f"00-{'0' * 32}-{PARENT}-01", f"ff-{TRACE}-{PARENT}-01", f"{TRACEPARENT}-more"],
)
def test_an_invalid_traceparent_is_dropped(server, upsampler, send, parent):
    answered = send(server, upsampler, {"traceparent": parent})
    assert "traceparent" not in answered and answered["x-request-id"]


@contextmanager
def http_collector(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector.server_port
        collector.shutdown()


@contextmanager
def grpc_collector(received):
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            received.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    yield port
    collector.stop(None)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("protocol", "collector", "send", "workers"),
    [("http/protobuf", http_collector, over_http, 1), ("grpc", grpc_collector, over_grpc, 2)],
)
def test_spans_reach_the_collector_by_the_stop(tmp_path, protocol, collector, send, workers):
    with collector(received := []) as port:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_SERVICE_NAME": "encoders",
            "no_proxy": "*",
        }
        with Server(tmp_path, "--grpc-port", 0, "--workers", workers, env=env) as server:
            create_upsampler(server.client, "up")
            send(server, "up", {"traceparent": TRACEPARENT})
            send(server, "up", {"traceparent": f"00-{TRACE}-{PARENT}-00"})  # Not sampled.

    resources = [each for request in received for each in request.resource_spans]
    assert attributes(resources[0].resource)["service.name"] == "encoders"
    spans = [span for each in resources for scope in each.scope_spans for span in scope.spans]
    *phases, root = [span for span in spans if span.trace_id.hex() == TRACE]
    assert root.parent_span_id.hex() == PARENT and attributes(root)["packwell.model"] == "up"
    assert [span.name for span in phases] == ["queue", "load", "compute"]
    assert {span.parent_span_id for span in phases} == {root.span_id}
    times = [t for span in phases for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    assert times == sorted(times)


def attributes(message):
    return {each.key: each.value.string_value for each in message.attributes}


@pytest.mark.parametrize(
    "env",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "", "OTEL_SERVICE_NAME": "encoders"},
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
    ],
)
def test_there_is_no_tracer_unless_a_usable_collector_is_named(monkeypatch, env):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", raising=False)
    for name, value in ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"} | env).items():
        monkeypatch.setenv(name, value)
    assert Tracer.from_environment() is None
