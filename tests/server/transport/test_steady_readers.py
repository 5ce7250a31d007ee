"""A client that reads far less than the kernel buffers within the send timeout has not stalled."""

import socket
import struct
import time

import pytest

from tests.server import costly_clients as clients
from tests.server.costly_clients import MIB
from tests.server.grpc import raw
from tests.server.grpc.support import message
from tests.server.samples import INPUT, npy
from tests.support.server import PATIENCE, Server

pytestmark = pytest.mark.breadth


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--grpc-port", 0, "--send-timeout", 2
    with Server(tmp_path_factory.mktemp("steady") / "store", *flags) as server:
        clients.create_enlarger(server.client, "large", 21 * MIB)
        yield server


def read_slowly_at_first(connection):
    """Read 200 KB a second for two timeouts, and then quickly. Return how much, up to 20 MiB."""
    size = len(connection.recv(1000, socket.MSG_WAITALL))
    for _ in range(40):
        size += len(connection.recv(20_000))
        time.sleep(0.1)
    while size < 20 * MIB and (piece := connection.recv(MIB)):
        size += len(piece)
    return size


def test_over_http(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(clients.http_request("large", npy(INPUT)))
        assert read_slowly_at_first(connection) >= 20 * MIB


def test_over_grpc(server):
    data = raw.prefixed(message("large", "input", INPUT).SerializeToString())
    with raw.RawClient(server) as client:
        client.send(
            raw.Frame(raw.SETTINGS, 0, 0, struct.pack(">HI", 4, 64 * MIB)),
            raw.Frame(raw.WINDOW_UPDATE, 0, 0, (64 * MIB).to_bytes(4)),
        )
        client.call(1, f"{raw.INFERENCE}/ModelInfer", data)
        assert read_slowly_at_first(client.socket) >= 20 * MIB
