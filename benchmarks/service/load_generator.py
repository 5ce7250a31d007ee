"""Sends requests cheaply, since the clients share the machine with the server that they time."""

import re
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle
from typing import NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from packwell.wire import tensors

_GRPC_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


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
        self._socket.sendall(next(self._requests).data)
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
        channel = grpc.insecure_channel(f"127.0.0.1:{requests[0].port}", _GRPC_OPTIONS)
        self._infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self.close = channel.close

    def __call__(self) -> bytes:
        answer = self._infer(next(self._requests).data, timeout=300, wait_for_ready=True)
        return service_pb2.ModelInferResponse.FromString(answer).raw_output_contents[0]


def connect(*requests: Request) -> Connection | GrpcConnection:
    return (GrpcConnection if isinstance(requests[0], GrpcRequest) else Connection)(*requests)


def load(
    requests: Sequence[Request], clients: int, seconds: float, period: float = 0
) -> tuple[float, list[float]]:
    """Return the requests a second and each one's time. A client sends at most one a `period`."""

    def client(connection: Connection | GrpcConnection) -> list[float]:
        times = []
        while (sent := time.perf_counter()) < started + seconds:
            connection()
            times.append(time.perf_counter() - sent)
            if times[-1] < period:
                time.sleep(period - times[-1])
        connection.close()
        return times

    starts = (n * len(requests) // clients for n in range(clients))
    connections = [connect(*requests[n:], *requests[:n]) for n in starts]
    with ThreadPoolExecutor(clients) as threads:
        started = time.perf_counter()
        times = list(chain.from_iterable(threads.map(client, connections)))
    return len(times) / (time.perf_counter() - started), times
