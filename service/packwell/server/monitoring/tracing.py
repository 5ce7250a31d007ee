"""Sends OpenTelemetry spans for requests, if the standard variables name a collector."""

import logging
import os
import time
from importlib import import_module

from packwell import __version__
from packwell.server.context import RequestContext
from packwell.server.logs import event

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}


class Tracer:
    """Records each request after its answer, so that tracing adds nothing to its latency."""

    def __init__(self, protocol: str) -> None:
        from opentelemetry import trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        exporter = import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
        resource = Resource.create({"service.name": "packwell", "service.version": __version__})
        # The global provider is left alone, since it belongs to a program that embeds the app.
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("packwell", __version__)
        self._api = trace
        self._parent_of = TraceContextTextMapPropagator().extract

    @classmethod
    def from_environment(cls) -> "Tracer | None":
        """Return a tracer as the OTEL_* variables describe it, or None if tracing is off."""
        protocol = _setting("PROTOCOL") or "http/protobuf"
        is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        uses_otlp = "otlp" in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp")
        if is_disabled or not uses_otlp or not _setting("ENDPOINT"):
            return None
        try:
            return cls(_EXPORTERS[protocol])
        except KeyError:
            reason = f"the protocol is {protocol!r}; it must be {' or '.join(_EXPORTERS)}"
        except ImportError:
            reason = "a collector is named, and packwell's tracing extra is not installed"
        event(logging.WARNING, "no spans are sent", reason=reason)
        return None

    def record(self, request: RequestContext, name: str, status: int) -> None:
        """Make a span for a request that has ended, with a child for each phase of its run."""
        epoch = time.time_ns() - time.perf_counter_ns()
        api = self._api
        span = self._tracer.start_span(
            name,
            self._parent_of(request.headers),
            api.SpanKind.SERVER,
            {"packwell.request_id": request.id, "http.response.status_code": status},
            start_time=epoch + request.arrived_ns,
        )
        if request.model:
            span.set_attribute("packwell.model", request.model[0])
            span.set_attribute("packwell.version", request.model[1])
        for size, count in (request.run._asdict() if request.run else {}).items():
            span.set_attribute(f"packwell.run.{size}", count)
        if status >= 500:
            span.set_status(api.StatusCode.ERROR, request.error_code)
        parent = api.set_span_in_context(span)
        for phase, start, end in request.phases:
            self._tracer.start_span(phase, parent, start_time=epoch + start).end(epoch + end)
        span.end()
        request.trace_id = api.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _setting(name: str) -> str | None:
    """Return an exporter's variable: the one for traces if it is set, or else the general one."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
