"""The transport under gRPC: its headers, its flow control, and clients that break its rules."""

import struct

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from packwell.server.grpc import header_blocks
from tests.server.costly_clients import grpc_status
from tests.server.grpc import raw
from tests.server.grpc.raw import INFERENCE, Frame, RawClient, header_block, prefixed
from tests.server.grpc.support import first_output, message, stub_of
from tests.server.samples import upsampled
from tests.support.server import Server

LIVE = f"{INFERENCE}/ServerLive"
IS_LIVE = prefixed(b"\x08\x01")


@pytest.mark.parametrize("length", [0, 126, 127, 128, 254, 255, 256, 9000])
def test_what_is_encoded_decodes_to_the_same(length):
    assert header_blocks.Decoder().decode(header_blocks.encode([("a", "é" * length)])) == {
        "a": "é" * length
    }


def test_a_small_block_cannot_expand_past_the_limit():
    kept = b"\x40" + header_blocks.encode([("a", "x" * 4000)])[1:]
    assert header_blocks.Decoder().decode(kept + b"\xbe" * 5) is None
    with pytest.raises(header_blocks.HeaderError):
        header_blocks.Decoder().decode(kept + b"\xbe" * 10_000)


def test_padding_continuation_and_a_byte_at_a_time(server):
    block = header_block(LIVE)
    frames = [
        Frame(raw.HEADERS, raw.PADDED, 1, b"\2" + block[:9] + b"\0\0"),
        Frame(raw.CONTINUATION, raw.END_HEADERS, 1, block[9:]),
        Frame(99, 0, 1, b"a frame of an unknown kind"),
        *(Frame(raw.DATA, raw.PADDED, 1, b"\1\0\0") for _ in range(5)),
    ]
    with RawClient(server) as client:
        for byte in b"".join(map(bytes, frames)):
            client.send(bytes([byte]))
        assert client.next(raw.DATA).payload == IS_LIVE


def test_an_answer_keeps_to_the_clients_window(server):
    with RawClient(server) as client:
        client.send(Frame(raw.SETTINGS, 0, 0, struct.pack(">HI", 4, 3)))
        client.call(1, LIVE, prefixed(b""))
        assert client.next(raw.DATA).payload == IS_LIVE[:3]
        client.send(Frame(raw.WINDOW_UPDATE, 0, 1, (1).to_bytes(4)))
        assert client.next(raw.DATA).payload == IS_LIVE[3:4]
        client.send(Frame(raw.SETTINGS, 0, 0, struct.pack(">HI", 4, 100)))
        # What had to wait is sent in its parts: the end of the prefix, and the message.
        assert client.next(raw.DATA).payload + client.next(raw.DATA).payload == IS_LIVE[4:]


def test_large_calls_share_a_connection_with_many_small_ones(server, upsampler):
    sides = [500, 3, 400, *range(1, 40), 450]
    images = [np.full((1, side, side, 1), side, np.float32) for side in sides]
    requests = [message(upsampler, "input", x) for x in images]
    with stub_of(server) as stub:
        calls = [stub.ModelInfer.future(request) for request in requests]
        streamed = [each.infer_response for each in stub.ModelStreamInfer(iter(requests))]
        for x, call, answer in zip(images, calls, streamed, strict=True):
            np.testing.assert_array_equal(first_output(call.result()), upsampled(x))
            np.testing.assert_array_equal(first_output(answer), upsampled(x))
        probes = [stub.ServerLive.future(service_pb2.ServerLiveRequest()) for _ in range(600)]
        assert all(each.result().live for each in probes)


OPEN = Frame(raw.HEADERS, raw.END_HEADERS, 1, header_block(f"{INFERENCE}/ModelStreamInfer"))
UNFINISHED = Frame(raw.HEADERS, 0, 1, b"")


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        ([Frame(raw.DATA, 0, 0, b"")], 1),
        ([Frame(raw.DATA, 0, 1, b"")], 1),
        ([OPEN._replace(stream=2)], 1),
        ([OPEN, Frame(raw.DATA, raw.PADDED, 1, b"\5")], 1),
        ([UNFINISHED, Frame(raw.PING, 0, 0, bytes(8))], 1),
        ([Frame(raw.WINDOW_UPDATE, 0, 0, b"\x7f\xff\xff\xff")], 3),
        ([Frame(raw.PING, 0, 0, b"")], 6),
        ([b"\xff\xff\xff" + bytes(6)], 6),
        ([OPEN._replace(payload=b"\xff\x7f")], 9),
        ([UNFINISHED, *[Frame(raw.CONTINUATION, 0, 1, bytes(1 << 14))] * 3], 11),
    ],
)
def test_a_broken_rule_ends_the_connection(server, frames, code):
    with RawClient(server) as client:
        client.send(*frames)
        assert int.from_bytes(client.next(raw.GOAWAY).payload[4:8]) == code
        assert client.next() is None


def test_too_much_metadata_fails_only_its_call(server):
    with RawClient(server) as client:
        long = {f"x{number}": "x" * 100 for number in range(150)}
        client.call(1, LIVE, prefixed(b""), **long)
        assert b"metadata is past the limit" in client.trailers()
        client.call(3, LIVE, prefixed(b""))
        assert client.next(raw.DATA).payload == IS_LIVE


def test_a_flood_of_cancelled_calls_leaves_nothing_behind(server):
    with RawClient(server) as client:
        for stream in range(1, 6000, 2):
            client.send(OPEN._replace(stream=stream), Frame(raw.RST_STREAM, 0, stream, bytes(4)))
        client.call(6001, LIVE, prefixed(b""))
        assert client.next(raw.DATA).payload == IS_LIVE


@pytest.mark.breadth
def test_clients_that_never_finish_are_cut_off(tmp_path):
    flags = [f"--{stage}-timeout=1" for stage in ("idle", "body")]
    with Server(tmp_path, "--grpc-port", 0, *flags) as server:
        with RawClient(server) as idle, RawClient(server) as stalled, RawClient(server) as late:
            stalled.call(1, LIVE, prefixed(b"", 9), ends=False)
            late.call(1, f"{raw.HEALTH}/Watch", prefixed(b""), grpc_timeout="100m")
            assert b"stalled for 1 seconds" in stalled.trailers()
            assert b"deadline has passed" in late.trailers()
            assert idle.next(raw.GOAWAY) and idle.next() is None
        assert grpc_status(server, LIVE, b"") == ("OK", "")
