"""Both ports serve TLS, files that cannot be used stop the start, and every limit still holds."""

import asyncio
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton

import packwell as pw
from packwell import ray_serve
from packwell.server import Settings, create_app
from packwell.server.transport.turns import HandshakeTurns
from tests.server.costly_clients import MIB, create_enlarger, http_request
from tests.server.grpc import raw
from tests.server.grpc.support import OPTIONS, inputs, message
from tests.server.process.certificates import make_certificates
from tests.server.samples import INPUT, OUTPUT, create_upsampler, npy, upsampled
from tests.support.paths import ROOT
from tests.support.server import PATIENCE, Server, clean_environment, wait_until

LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n"
LARGE = 64 * MIB
HTTP_CALL = http_request("large", npy(INPUT))
CLOSING_CALL = HTTP_CALL.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
GRPC_START = raw.PREFACE + bytes(raw.Frame(raw.SETTINGS, 0, 0, struct.pack(">HI", 4, 2 * LARGE)))
_MESSAGE = raw.prefixed(message("large", "input", INPUT).SerializeToString())
_GRPC_FRAMES = [
    raw.Frame(raw.WINDOW_UPDATE, 0, 0, (2 * LARGE).to_bytes(4)),
    raw.Frame(raw.HEADERS, raw.END_HEADERS, 1, raw.header_block(f"{raw.INFERENCE}/ModelInfer")),
    raw.Frame(raw.DATA, raw.END_STREAM, 1, _MESSAGE),
]
LARGE_CALLS = {"http": CLOSING_CALL, "grpc": GRPC_START + b"".join(map(bytes, _GRPC_FRAMES))}
on_both_ports = pytest.mark.parametrize("port", ["http", "grpc"])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


def tls_server(store, files, *flags):
    tls = "--tls-cert", files / "chain.pem", "--tls-key", files / "server.key"
    return Server(store, *tls, "--grpc-port", 0, *flags, ca_file=files / "root.pem")


@pytest.fixture(scope="module")
def server(tmp_path_factory, files):
    with tls_server(tmp_path_factory.mktemp("tls"), files, "--max-connections", 16) as server:
        create_upsampler(server.client, "up")
        create_enlarger(server.client, "large", LARGE)
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, files):
    flags = [f"--{stage}-timeout=2" for stage in ("idle", "header", "body", "send")]
    with tls_server(tmp_path_factory.mktemp("impatient"), files, *flags) as server:
        create_enlarger(server.client, "large", LARGE)
        yield server
    assert "Traceback" not in server.log


def trusting(server):
    return ssl.create_default_context(cafile=server.ca_file)


def connect_tcp(server, port="http"):
    number = server.port if port == "http" else int(server.grpc.rpartition(":")[2])
    return socket.create_connection(("127.0.0.1", number), PATIENCE)


def connect(server, port="http", sent=b"", context=None):
    connection = (context or trusting(server)).wrap_socket(
        connect_tcp(server, port), server_hostname="127.0.0.1"
    )
    connection.sendall(sent)
    return connection


def until_closed(connection):
    received = bytearray()
    with connection, suppress(ConnectionResetError):
        while piece := connection.recv(MIB):
            received += piece
    return received


def read(connection, nbytes):
    """Read at least so many bytes, and return how many came."""
    size = 0
    while size < nbytes:
        piece = connection.recv(MIB)
        assert piece, f"the connection ended after {size} bytes"
        size += len(piece)
    return size


def triton_client(server):
    return triton.InferenceServerClient(
        server.grpc, ssl=True, root_certificates=str(server.ca_file), channel_args=OPTIONS
    )


def held_bytes(server):
    return server.metric("packwell_queue_bytes")


def resident_bytes(server):
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


# Serving


@pytest.mark.parametrize("side", [1, 500])
def test_clients_of_both_ports_get_their_answers(server, side):
    x = np.random.default_rng(0).integers(9, size=(1, side, side, 1)).astype(np.float32)
    np.testing.assert_array_equal(server.client.run("up", x), upsampled(x))
    with triton_client(server) as client:
        answer = client.infer("up", inputs(input=x))
    np.testing.assert_array_equal(answer.as_numpy("output"), upsampled(x))
    url = server.events("listening")[0]["url"]
    assert httpx.get(f"{url}/v2", verify=trusting(server), trust_env=False).url.scheme == "https"


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize(("port", "protocol"), [("http", "http/1.1"), ("grpc", "h2")])
def test_each_port_offers_its_own_protocol(server, port, protocol, version):
    context = trusting(server)
    context.maximum_version = version
    context.set_alpn_protocols(["h2", "http/1.1"])
    with connect(server, port, context=context) as connection:
        assert connection.selected_alpn_protocol() == protocol


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
def test_an_old_version_is_refused(server):
    context = trusting(server)
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_1
    context.set_ciphers("ALL:@SECLEVEL=0")
    with pytest.raises(ssl.SSLError, match="ALERT_PROTOCOL_VERSION"):
        connect(server, context=context)


def test_plain_text_is_refused_without_a_line_in_the_log(server):
    with (
        pw.Client(f"http://127.0.0.1:{server.port}") as client,
        pytest.raises(pw.InvalidParameter, match="use https://"),
    ):
        client.models()
    plain = connect_tcp(server, "grpc")
    plain.sendall(GRPC_START)
    until_closed(plain)
    damaged = connect(server)
    os.write(damaged.fileno(), LIVE)
    assert until_closed(damaged) == b""
    assert server.client.ready()
    assert not server.events("handshake failed")
    assert "Traceback" not in server.log


def test_a_broken_rule_of_http2_is_explained(server):
    assert b"over HTTP/2 with TLS" in until_closed(connect(server, "grpc", LIVE))


def test_workers_serve_one_file_of_both_as_it_was_at_the_start(tmp_path, files):
    both = shutil.copy(files / "both.pem", tmp_path)
    env = {"PACKWELL_TLS_CERT": both, "PACKWELL_TLS_KEY": both}
    flags = "--workers", 2, "--grpc-port", 0
    with Server(tmp_path / "store", *flags, env=env, ca_file=files / "root.pem") as server:
        Path(both).unlink()
        for _ in range(10):
            answer = until_closed(connect(server, sent=LIVE + b"Connection: close\r\n\r\n"))
            assert answer.startswith(b"HTTP/1.1 200")
            with triton_client(server) as client:
                assert client.is_server_live()


def test_the_health_check_of_the_image(server, files):
    env = clean_environment(PACKWELL_PORT=str(server.port))
    command = [sys.executable, "-S", ROOT / "docker" / "healthcheck.py"]
    assert subprocess.call(command, env=env | {"PACKWELL_TLS_CERT": str(files / "chain.pem")}) == 0
    assert subprocess.call(command, env=env) == 1


# Settings


@pytest.mark.parametrize(
    ("cert", "key", "words"),
    [
        ("chain.pem", None, "needs both"),
        (None, "server.key", "needs both"),
        ("", "", "is empty"),
        ("absent.pem", "server.key", "cannot read --tls-cert absent.pem: No such file"),
        ("chain.pem", ".", "cannot read --tls-key ."),
        ("server.der", "server.key", "holds no certificate"),
        ("chain.pem", "chain.pem", "holds no private key"),
        ("cut.pem", "server.key", "damaged PEM"),
        ("chain.pem", "root.key", "does not match"),
        ("chain.pem", "rsa.key", "does not match"),
        ("chain.pem", "encrypted.key", "is encrypted"),
    ],
)
def test_unusable_files_stop_the_start(tmp_path, files, cert, key, words):
    variables = {"PACKWELL_TLS_CERT": cert, "PACKWELL_TLS_KEY": key}
    env = clean_environment(**{k: v for k, v in variables.items() if v is not None})
    command = [sys.executable, "-m", "packwell", "serve", "--store", tmp_path, "--port", "0"]
    ended = subprocess.run(
        command, env=env, cwd=files, capture_output=True, text=True, timeout=PATIENCE
    )
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1
    assert line.startswith("Error: ")
    assert words in line


def test_hosts_that_hold_the_connections_refuse_the_settings(tmp_path, files):
    values = {"store": tmp_path, "tls_cert": files / "both.pem", "tls_key": files / "both.pem"}
    with pytest.raises(pw.InvalidParameter, match="the server that runs this app"):
        create_app(Settings(**values))
    with pytest.raises(pw.InvalidParameter, match="Ray's proxy"):
        ray_serve.build(values)


# The client's trust


def test_a_certificate_that_fails_verification_is_named(server, files, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    for url, ca_file, reason in [
        (server.url, None, "issuer"),
        (server.url, files / "rsa.pem", "issuer"),
        (f"https://localhost:{server.port}", server.ca_file, "mismatch"),
    ]:
        with (
            pw.Client(url, ca_file=ca_file) as client,
            pytest.raises(pw.Error, match=f"failed verification: .*{reason}"),
        ):
            client.models()


def test_the_usual_variable_holds_on_loopback(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(server.ca_file))
    with pw.Client(server.url) as client:
        assert client.ready()


def test_a_ca_file_never_means_plain_text(server, files):
    with pw.Client(f"127.0.0.1:{server.port}", ca_file=server.ca_file) as client:
        np.testing.assert_array_equal(client.run("up", INPUT), OUTPUT)
    with pytest.raises(pw.InvalidParameter, match="not encrypted"):
        pw.Client(f"http://127.0.0.1:{server.port}", ca_file=server.ca_file)
    for unusable in ("", files / "absent.pem", files / "server.key"):
        with pytest.raises(pw.InvalidParameter, match="cannot read certificates"):
            pw.Client(server.url, ca_file=unusable)


# Limits


@on_both_ports
def test_stalled_handshakes_make_way_for_a_probe(server, port):
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect_tcp(server, port)) for _ in range(40)]
        stalled[0].settimeout(5)  # less than the header timeout, which would close it too
        assert until_closed(stalled[0]) == b""
        probe = connect(server, sent=LIVE + b"Connection: close\r\n\r\n")
        assert until_closed(probe).startswith(b"HTTP/1.1 200")


def test_a_new_handshake_passes_a_crowd_that_then_gets_its_turns():
    async def order_of_steps():
        turns, order = HandshakeTurns(), []
        for number in range(100):
            turns.wait(partial(order.append, number))
        await asyncio.sleep(0)
        turns.wait(partial(order.append, "probe"))
        for _ in range(100):
            await asyncio.sleep(0)
        return order

    order = asyncio.run(order_of_steps())
    assert order.index("probe") < 10
    assert len(order) == 101


@on_both_ports
def test_an_unread_answer_is_counted_and_not_copied_until_its_client_leaves(server, port):
    server.client.run("large", INPUT)  # This compiles the kernels.
    wait_until(lambda: held_bytes(server) == 0)
    before = resident_bytes(server)
    with ExitStack() as stack:
        for _ in range(4):
            read(stack.enter_context(connect(server, port, LARGE_CALLS[port])), 100_000)
        assert held_bytes(server) >= 4 * LARGE
        assert resident_bytes(server) - before < 6 * LARGE
    wait_until(lambda: held_bytes(server) == 0, timeout=20)


def test_a_stop_finishes_answers_and_waits_for_no_idle_client(tmp_path, files):
    flags = "--drain-timeout", 10 * PATIENCE, "--header-timeout", 10 * PATIENCE
    with tls_server(tmp_path, files, *flags) as server, ExitStack() as stack:
        create_enlarger(server.client, "large", LARGE)
        stalled = stack.enter_context(connect_tcp(server))
        stack.enter_context(connect(server))
        stack.enter_context(connect(server, "grpc", GRPC_START))
        calls = [stack.enter_context(connect(server, *call)) for call in LARGE_CALLS.items()]
        sizes = [read(call, 100_000) for call in calls]
        server.process.terminate()
        assert until_closed(stalled) == b""
        for call, size in zip(calls, sizes, strict=True):
            assert size + len(until_closed(call)) > LARGE
        assert server.process.wait(PATIENCE) == 0
    assert "Traceback" not in server.log


@pytest.mark.breadth
@on_both_ports
def test_a_handshake_that_trickles_is_cut_off(impatient, port):
    with connect_tcp(impatient, port) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"\x16\x03\x01\x10\x00")  # the head of a record of 4 KiB
        for _ in range(200):
            connection.sendall(b"\1")
            time.sleep(0.1)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"", b""), (LIVE, b"408"), (LIVE + b"\r\n", b"200"), (HTTP_CALL[:-1], b"400")],
    ids=["silent", "headers", "idle", "body"],
)
def test_a_client_that_never_finishes_is_cut_off(impatient, sent, status):
    assert until_closed(connect(impatient, sent=sent))[9:12] == status


@pytest.mark.breadth
@on_both_ports
def test_an_answer_that_is_not_read_is_dropped(impatient, port):
    with connect(impatient, port, LARGE_CALLS[port]) as deaf:
        read(deaf, 100_000)
        wait_until(lambda: held_bytes(impatient) == 0, timeout=20)
        assert len(until_closed(deaf)) < LARGE // 2


@pytest.mark.breadth
@on_both_ports
def test_a_slow_and_steady_reader_gets_its_whole_answer(impatient, port):
    with connect(impatient, port, LARGE_CALLS[port]) as slow:
        size = 0
        for _ in range(50):  # over two timeouts, at far less than the kernel buffers
            size += read(slow, 20_000)
            time.sleep(0.1)
        assert size + len(until_closed(slow)) > LARGE
