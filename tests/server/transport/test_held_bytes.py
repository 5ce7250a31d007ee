"""What a worker holds for its clients stays within --max-queue-bytes, and others are served."""

import socket
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.server import costly_clients as clients
from tests.server.costly_clients import MIB, grpc_status
from tests.server.grpc import raw
from tests.server.grpc.raw import HEALTH, INFERENCE, RawClient, field
from tests.server.grpc.support import first_output, message, stub_of
from tests.server.samples import INPUT, assert_refused, create_upsampler, npy, upsampled
from tests.support.server import PATIENCE, Server, wait_until

pytestmark = pytest.mark.breadth

LIMIT = 32 * MIB
IMAGE = np.ones((1, 200, 200, 1), np.float32)  # Its request is too large to go uncounted.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--max-queue-bytes", LIMIT, "--max-request-bytes", LIMIT, "--grpc-port", 0
    with Server(tmp_path_factory.mktemp("held") / "store", *flags) as server:
        create_upsampler(server.client, "other")
        for name in ("large", "large-2", "large-3"):
            clients.create_enlarger(server.client, name, 20 * MIB)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def all_is_released(server):
    yield
    wait_until(lambda: server.metric("packwell_queue_bytes") == 0, "the bytes' release", 20)


def assert_others_are_served(server):
    np.testing.assert_array_equal(server.client.run("other", IMAGE), upsampled(IMAGE))
    with stub_of(server) as stub:
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        answer = stub.ModelInfer(message("other", "input", IMAGE))
    np.testing.assert_array_equal(first_output(answer), upsampled(IMAGE))


def resident_bytes(server):
    return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * 4096


def test_unread_http_answers_stop_only_their_own_model(server):
    with ExitStack() as stack:
        statuses = [
            stack.enter_context(clients.unread_http_answer(server, "large")) for _ in "1234"
        ]
        assert_others_are_served(server)
        assert statuses == [200, 503, 503, 503]


def test_unread_grpc_answers_share_the_account_with_http(server):
    with clients.unread_grpc_answer(server, "large"):
        assert_refused(server.http.post("/v2/models/large/infer", content=npy(INPUT)), 503)
        with clients.unread_grpc_answer(server, "large") as second:
            assert second.code() == grpc.StatusCode.UNAVAILABLE
        assert_others_are_served(server)


def test_a_grpc_answer_is_freed_at_its_send_timeout(tmp_path):
    with Server(tmp_path, "--grpc-port", 0, "--send-timeout", 1) as server, ExitStack() as stack:
        clients.create_enlarger(server.client, "large", 100 * MIB)
        server.client.run("large", INPUT, output_size=2)
        before = resident_bytes(server)
        stack.enter_context(clients.unread_grpc_answer(server, "large"))
        wait_until(lambda: resident_bytes(server) < before + 50 * MIB, "the answer's release", 20)


@pytest.mark.parametrize("unread", [clients.unread_http_answer, clients.unread_grpc_answer])
def test_clients_that_do_not_read_make_way_for_a_model_that_lacks_room(server, unread):
    def is_served():
        return server.http.post("/v2/models/large-3/infer", content=npy(INPUT)).is_success

    with unread(server, "large"), unread(server, "large-2"):
        assert not is_served()
        wait_until(is_served, "room, long before the send timeout", 20)


def test_stalled_bodies_make_way_for_a_model_that_lacks_room(server):
    def is_served():
        return server.http.post("/v2/models/large/infer", content=npy(INPUT)).is_success

    with ExitStack() as stack:
        for name in ("one", "two"):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(clients.http_request(name, bytes(12 * MIB))[:-1])
        wait_until(lambda: not is_served(), "the bodies")
        wait_until(is_served, "room, long before the body timeout", 20)


@pytest.mark.parametrize("slow", [clients.slow_http_body, clients.slow_grpc_message])
def test_slow_uploads_that_hold_much_make_way_for_a_model_that_lacks_room(server, slow):
    def is_served():
        return server.http.post("/v2/models/other/infer", content=content).is_success

    content = npy(np.ones((1, 800, 800, 1), np.float32))
    with slow(server, "one", 22 * MIB), slow(server, "two", 16 * MIB):
        wait_until(lambda: server.metric("packwell_queue_bytes") >= 42 * MIB, "the bodies", 20)
        assert not is_served()
        wait_until(is_served, "room, long before the uploads end", 15)


def test_small_unread_answers_add_up_and_leave_room_for_probes(tmp_path):
    flags = "--grpc-port", 0, "--max-queue-bytes", MIB, "--max-queue", 256
    with Server(tmp_path, *flags) as server:
        clients.create_enlarger(server.client, "small", 14_000)
        with clients.unread_grpc_calls(server, "small", 250) as client:
            client.socket.settimeout(20)
            assert b"--max-queue-bytes" in client.trailers()
            wait_until(lambda: server.metric("packwell_queue_bytes") > MIB / 2, "the answers", 20)
            client.call(501, f"{HEALTH}/Check", raw.prefixed(b""))
            while (answer := client.next(raw.HEADERS)).stream != 501:
                pass
            assert not answer.flags & raw.END_STREAM  # as a refusal would
            assert server.http.post("/v2/models/small/infer", content=npy(INPUT)).is_success


def test_a_grpc_message_is_counted_while_it_arrives(server):
    with RawClient(server) as client:
        client.call(1, f"{INFERENCE}/ModelInfer", raw.prefixed(b"", 3 * MIB), ends=False)
        while client.next(raw.WINDOW_UPDATE).stream != 1:
            pass
        client.send(*[raw.Frame(raw.DATA, 0, 1, bytes(1 << 14))] * 64)
        wait_until(lambda: server.metric("packwell_queue_bytes") == MIB, "its bytes", 20)


def test_a_stream_outlives_a_message_for_which_there_is_no_room(server):
    vast = np.ones((1, 2048, 2048, 1), np.float32)
    requests = SimpleQueue()
    with stub_of(server) as stub, ExitStack() as stack:
        answers = stub.ModelStreamInfer(iter(requests.get, None))
        for name in ("large", "large-2"):
            stack.enter_context(clients.unread_http_answer(server, name))
        for request in (message("other", "input", vast), message("other", "input", INPUT), None):
            requests.put(request)
        refused, served = answers
    assert "queue is full" in refused.error_message
    np.testing.assert_array_equal(first_output(served.infer_response), upsampled(INPUT))


def test_a_watch_takes_no_large_message(server):
    with clients.watch(server, field(15, bytes(MIB))) as status:
        assert status == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
@pytest.mark.parametrize(
    "path", [f"{HEALTH}/Check", f"{INFERENCE}/ServerLive", f"{INFERENCE}/ModelReady"]
)
def test_nor_does_any_other_call_without_tensors(server, path, compression):
    status, _ = grpc_status(server, path, field(15, bytes(MIB)), compression=compression)
    assert status == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize(
    ("method", "data"),
    [
        ("ModelInfer", field(5, b"") * 10**5),
        ("ModelInfer", field(7, b"") * 10**5),
        ("ModelInfer", field(5, field(5, field(8, b"") * 10**5))),
        ("ModelInfer", field(6, field(2, field(1, b"k")) * 10**5)),
        ("RepositoryModelUnload", field(3, b"") * 10**5),
    ],
    ids=["inputs", "raw contents", "strings", "parameters", "unload"],
)
def test_a_messages_fields_are_counted_before_they_are_built(server, method, data):
    data = field(1, b"other") + data
    found = grpc_status(server, f"{INFERENCE}/{method}", data, compression=grpc.Compression.Gzip)
    assert found == ("RESOURCE_EXHAUSTED", "the message has more than 65536 fields")


@pytest.mark.parametrize(
    ("path", "start"),
    [
        ("/v2/models/other/infer", b'{"inputs":[],"parameters":{"data":['),
        ("/v2/repository/index", b'{"unknown":{"list":['),
    ],
)
def test_a_documents_values_are_counted_before_they_are_built(server, path, start):
    content = start + b"0.5," * 300_000 + b"0]}}"
    assert_refused(server.http.post(path, content=content), 413, "262144 values")


def test_what_a_body_grows_to_is_counted(server):
    """Each byte of the text becomes four of the tensor, for which there is no room."""
    count = 3 * MIB // 2
    text = b'{"inputs":[{"name":"input","datatype":"FP64","shape":[%d],"data":[%b0]}]}'
    unread = clients.unread_http_answer
    with unread(server, "large"), unread(server, "large-2"):
        refused = server.http.post(
            "/v2/models/other/infer", content=text % (count, b"0," * (count - 1))
        )
    assert_refused(refused, 503, "--max-queue-bytes")


def test_adapters_that_wait_for_the_write_lock_are_counted(server):
    form = clients.adapter_form(server, 8 * MIB)
    with ExitStack() as sending:
        with clients.write_lock_of(server):
            statuses = sending.enter_context(clients.adapters_sent(server, 8, form))
            assert [statuses.get(timeout=20) for _ in range(4)] == [503] * 4
            assert_others_are_served(server)
        assert {statuses.get(timeout=PATIENCE) for _ in range(4)} - {503} == {201}


def test_idle_streams_make_way_for_a_new_client(tmp_path):
    flags = "--grpc-port", 0, "--max-connections", 16
    with Server(tmp_path, *flags) as server, ExitStack() as stack:
        assert {stack.enter_context(clients.watch(server)) for _ in range(24)} == {"OK"}
        assert grpc_status(server, f"{INFERENCE}/ServerLive", b"") == ("OK", "")


def test_the_streams_of_a_worker_are_bounded_too(tmp_path):
    with (
        Server(tmp_path, "--grpc-port", 0, "--max-connections", 16) as server,
        ExitStack() as stack,
    ):
        first, second = (stack.enter_context(RawClient(server)) for _ in range(2))
        for client in (first, second):
            for stream in range(1, 400, 2):
                client.call(stream, f"{HEALTH}/Watch", raw.prefixed(b""))
                client.next(raw.DATA)
        first.socket.settimeout(20)
        assert b"longest idle" in first.trailers()
