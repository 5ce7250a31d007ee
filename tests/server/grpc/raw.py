"""An HTTP/2 client on a bare socket, for what no gRPC library will do: stall, or break a rule."""

import socket
import struct
from typing import NamedTuple

from tests.support.server import PATIENCE

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    0, 1, 3, 4, 6, 7, 8, 9,
)  # fmt: skip
END_STREAM, END_HEADERS, PADDED = 1, 4, 8
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
INFERENCE, HEALTH = "/inference.GRPCInferenceService", "/grpc.health.v1.Health"


class Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes

    def __bytes__(self):
        head = len(self.payload).to_bytes(3) + struct.pack(">BBI", *self[:3])
        return head + self.payload


def header_block(path, **more):
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    headers |= {name.replace("_", "-"): value for name, value in more.items()}
    fields = (each.encode() for pair in headers.items() for each in pair)
    return b"".join(
        (b"" if number % 2 else b"\0") + bytes([len(field)]) + field
        for number, field in enumerate(fields)
    )


def prefixed(message, size=None):
    return struct.pack(">BI", 0, len(message) if size is None else size) + message


def varint(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number, content):
    """A length-delimited field of a protobuf message."""
    return varint(number << 3 | 2) + varint(len(content)) + content


class RawClient:
    def __init__(self, server):
        host, _, port = server.grpc.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), PATIENCE)
        self._file = self.socket.makefile("rb")
        self.send(PREFACE, Frame(SETTINGS, 0, 0, b""))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, *frames):
        self.socket.sendall(b"".join(map(bytes, frames)))

    def call(self, stream, path, data, *, ends=True, **headers):
        self.send(
            Frame(HEADERS, END_HEADERS, stream, header_block(path, **headers)),
            Frame(DATA, END_STREAM if ends else 0, stream, data),
        )

    def next(self, *kinds):
        """The next frame of one of these kinds, or None once the server has closed."""
        while len(head := self._file.read(9)) == 9:
            payload = self._file.read(int.from_bytes(head[:3]))
            frame = Frame(*struct.unpack(">BBI", head[3:]), payload)
            if frame.kind in kinds:
                return frame
        return None

    def trailers(self):
        """The next call's last headers, which the server writes without compression."""
        while not (frame := self.next(HEADERS)).flags & END_STREAM:
            pass
        return frame.payload
