"""Sends requests cheaply, since the clients share the machine with the server that they time."""

import os
import re
import selectors
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import cycle
from typing import NamedTuple

import grpc
import numpy as np
import orjson
from tritonclient.grpc import service_pb2

from packwell.wire import tensors

_GRPC_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
_PATIENCE = 300


class Request(NamedTuple):
    """An HTTP request that is already encoded, and the port to send it to."""

    port: int
    data: bytes

    @classmethod
    def of(cls, port: int, path: str, body: bytes, headers: Mapping[str, str] = {}) -> "Request":
        lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return cls(port, "\r\n".join([*lines, "", ""]).encode() + body)

    @classmethod
    def of_document(cls, port: int, path: str, **fields: object) -> "Request":
        return cls.of(port, path, orjson.dumps(fields), {"Content-Type": "application/json"})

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
    """Sends its requests in turn, and reads each answer into one buffer. A refusal is an error."""

    def __init__(self, *requests: Request) -> None:
        self._requests = cycle(requests)
        self._socket = socket.create_connection(("127.0.0.1", requests[0].port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = memoryview(bytearray(1 << 16))

    def __call__(self) -> memoryview:
        self.send()
        return self.receive()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self) -> Request:
        request = next(self._requests)
        self._socket.sendall(request.data)
        return request

    def receive(self) -> memoryview:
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


class GrpcRequest(Request):
    """A ModelInfer request that is already encoded."""

    @classmethod
    def of_tensors(cls, port: int, name: str, arrays: Mapping[str, np.ndarray]) -> "Request":
        message = service_pb2.ModelInferRequest(
            model_name=name,
            inputs=[tensors.describe(key, x.shape, x.dtype) for key, x in arrays.items()],
            raw_input_contents=[x.tobytes() for x in arrays.values()],
        )
        return cls(port, message.SerializeToString())


class GrpcConnection:
    """Sends its requests in turn over gRPC, and returns the bytes of each first output."""

    def __init__(self, *requests: Request) -> None:
        self._requests = cycle(requests)
        self._channel = grpc.insecure_channel(f"127.0.0.1:{requests[0].port}", _GRPC_OPTIONS)
        self._infer = self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        # It is readable once an answer has come, as a socket would be.
        self._answered = os.fdopen(os.eventfd(0), "rb", buffering=0)

    def __call__(self) -> bytes:
        self.send()
        return self.receive()

    def fileno(self) -> int:
        return self._answered.fileno()

    def send(self) -> Request:
        request = next(self._requests)
        self._call = self._infer.future(request.data, timeout=_PATIENCE, wait_for_ready=True)
        self._call.add_done_callback(lambda _: os.eventfd_write(self.fileno(), 1))
        return request

    def receive(self) -> bytes:
        os.eventfd_read(self.fileno())
        return service_pb2.ModelInferResponse.FromString(self._call.result()).raw_output_contents[0]

    def close(self) -> None:
        self._channel.close()
        self._answered.close()


def connect(*requests: Request) -> Connection | GrpcConnection:
    return (GrpcConnection if isinstance(requests[0], GrpcRequest) else Connection)(*requests)


def load(
    requests: Sequence[Request],
    clients: int,
    seconds: float,
    period: float = 0,
    answers: dict[Request, bytes] | None = None,
) -> tuple[float, list[float]]:
    """Return the requests a second and each one's time. One thread plays all the clients.

    A client sends at most one request a `period`. `answers` gets the last answer to each request.
    """
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        starts = (n * len(requests) // clients for n in range(clients))
        connections = [
            stack.enter_context(closing(connect(*requests[n:], *requests[:n]))) for n in starts
        ]
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ)
        started = time.perf_counter()
        resting = deque((started, connection) for connection in connections)
        waiting, times = {}, []
        while resting or waiting:
            while resting and resting[0][0] <= (now := time.perf_counter()):
                connection = resting.popleft()[1]
                waiting[connection] = now, connection.send()
            ready = selector.select(resting[0][0] - now if resting else _PATIENCE)
            assert ready or resting, f"no answer came in {_PATIENCE} s"
            for key, _ in ready:
                answer, now = key.fileobj.receive(), time.perf_counter()
                sent, request = waiting.pop(key.fileobj)
                times.append(now - sent)
                if answers is not None:
                    answers[request] = bytes(answer)
                if (due := max(now, sent + period)) < started + seconds:
                    resting.append((due, key.fileobj))
                else:
                    selector.unregister(key.fileobj)
        return len(times) / max(time.perf_counter() - started, seconds), times
