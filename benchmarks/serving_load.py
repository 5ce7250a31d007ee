"""Clients that cost little, since they share the machine with the server that they time."""

import re
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from packwell.wire import tensors


class Request(NamedTuple):
    port: int
    data: bytes

    @classmethod
    def of(cls, port: int, path: str, body: bytes, headers: Mapping[str, str] = {}) -> "Request":
        lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return cls(port, "\r\n".join([*lines, "", ""]).encode() + body)

    @classmethod
    def of_tensors(cls, port: int, name: str, arrays: Mapping[str, np.ndarray]) -> "Request":
        fields = {"parameters": {"binary_data_output": True}}
        message = tensors.encode(fields, "inputs", arrays, binary=arrays)
        return cls.of(port, f"/v2/models/{name}/infer", b"".join(message.chunks), message.headers)

    @classmethod
    def of_json(cls, port: int, name: str, arrays: Mapping[str, np.ndarray]) -> "Request":
        body = b"".join(tensors.encode({}, "inputs", arrays, binary=()).chunks)
        return cls.of(port, f"/v2/models/{name}/infer", body)


class Connection:
    """Sends one request again and again, and reads each answer into one buffer."""

    def __init__(self, request: Request) -> None:
        self._data = request.data
        self._socket = socket.create_connection(("127.0.0.1", request.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = memoryview(bytearray(1 << 16))

    def __call__(self) -> memoryview:
        self._socket.sendall(self._data)
        received = b""
        while b"\r\n\r\n" not in received:
            piece = self._socket.recv(4096)
            assert piece, "the server closed the connection"
            received += piece
        head, _, start = received.partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), received
        length = int(re.findall(rb"\ncontent-length: (\d+)", head)[0])
        if length > len(self._buffer):
            self._buffer = memoryview(bytearray(length))
        self._buffer[: len(start)] = start
        if length > len(start):
            self._socket.recv_into(self._buffer[len(start) : length], 0, socket.MSG_WAITALL)
        return self._buffer[:length]

    def close(self) -> None:
        self._socket.close()


def load(request: Request, clients: int, seconds: float) -> tuple[float, list[float]]:
    """Requests a second from clients that never pause, and each request's time."""

    def client(connection: Connection) -> list[float]:
        times = []
        while (sent := time.perf_counter()) < started + seconds:
            connection()
            times.append(time.perf_counter() - sent)
        connection.close()
        return times

    connections = [Connection(request) for _ in range(clients)]
    with ThreadPoolExecutor(clients) as threads:
        started = time.perf_counter()
        times = [each for some in threads.map(client, connections) for each in some]
    return len(times) / (time.perf_counter() - started), times
