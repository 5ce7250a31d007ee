"""Seeded fuzzing of gRPC's readers. Protobuf's own parser is the reference for messages."""

import math
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

import packwell as pw
from packwell.server.grpc import messages
from packwell.server.grpc.codec import _CONTENTS, GrpcCodec
from packwell.wire.datatypes import DTYPES
from tests.server.fuzzing import ROUNDS, capped, damaged
from tests.server.grpc import raw
from tests.server.grpc.raw import INFERENCE, Frame, RawClient, field, header_block, prefixed
from tests.server.grpc.support import message
from tests.server.samples import INPUT

TOKENS = [b"\xff" * 9 + b"\x01", b"\x80", b"\0", field(5, b""), field(4, b""), b"\x3d", b"\x18"]
PARAMETERS = {
    "a": {"bool_param": False},
    "b": {"int64_param": -5},
    "c": {"string_param": "é"},
    "d": {"double_param": 0.5},
    "e": {"uint64_param": 2**64 - 1},
    "f": {},
}


def random_request(generator):
    request = service_pb2.ModelInferRequest(model_name="m", model_version="1", id="i")
    for number in range(generator.randrange(4)):
        datatype = generator.choice(list(_CONTENTS))
        shape = [generator.choice([0, 1, 2, 150]) for _ in range(generator.randrange(3))]
        dtype, name = DTYPES[datatype], _CONTENTS[datatype][0]
        x = np.frombuffer(generator.randbytes(math.prod(shape) * dtype.itemsize), dtype)
        values = (x.view("u1") % 2 == 0 if datatype == "BOOL" else x).tolist()
        request.inputs.add(
            name=f"x{number}", datatype=datatype, shape=shape, contents={name: values}
        )
    request.outputs.add(name="y", parameters={"classification": {"int64_param": 2}})
    request.MergeFrom(service_pb2.ModelInferRequest(parameters=PARAMETERS))
    return request.SerializeToString()


def assert_same(data, found, decoded):
    try:
        expected = service_pb2.ModelInferRequest.FromString(data)
    except DecodeError:
        return  # It also checks what is overwritten or unused, and the width of tags.
    for name in ("model_name", "model_version", "id"):
        assert found.get(name, "") == getattr(expected, name)
    for name, parameter in expected.parameters.items():
        for _, value in parameter.ListFields():
            np.testing.assert_equal(decoded.parameters[name], value)
    assert [each.name for each in decoded.outputs] == [each.name for each in expected.outputs]
    assert list(decoded.inputs) == [tensor.name for tensor in expected.inputs]
    for tensor, x in zip(expected.inputs, decoded.inputs.values(), strict=True):
        assert x.shape == tuple(tensor.shape) and x.flags.aligned
        if not expected.raw_input_contents:
            values = getattr(tensor.contents, _CONTENTS[tensor.datatype][0])
            np.testing.assert_array_equal(x.ravel(), np.array(list(values), x.dtype))


def decode(data, reserve):
    found = messages.read(memoryview(data), messages.INFER, reserve)
    return found, GrpcCodec(found, len(data), 1 << 28, reserve).decode(None)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_a_message_is_read_as_protobuf_reads_it_or_is_refused(rounds):
    generator, accepted = random.Random(0), 0
    for _ in range(rounds):
        sound = random_request(generator)
        assert_same(sound, *decode(sound, lambda _: None))
        data = damaged(sound, generator, TOKENS)
        with capped(len(data)) as reserve:
            try:
                read = decode(data, reserve)
            except pw.Error:
                continue
        assert_same(data, *read)
        accepted += 1
    assert rounds / 20 < accepted < rounds


@pytest.mark.parametrize(
    "contents",
    [
        field(3, b"".join(raw.varint(n * n) for n in range(40_000))),
        b"".join(b"\x18" + raw.varint(n * n) for n in range(40_000)),
    ],
    ids=["packed", "one by one"],
)
def test_long_typed_contents(contents):
    tensor = field(1, b"x") + field(2, b"INT64") + field(3, raw.varint(40_000)) + field(5, contents)
    with capped(len(contents)) as reserve:
        _, request = decode(field(5, tensor), reserve)
    np.testing.assert_array_equal(request.inputs["x"], np.arange(40_000) ** 2)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_damaged_frames_never_break_the_server(server, upsampler, rounds):
    request = prefixed(message(upsampler, "input", INPUT).SerializeToString())
    sound = [Frame(raw.SETTINGS, 0, 0, b"\0\4\0\0\0\x20"), Frame(raw.PING, 0, 0, bytes(8))]
    for stream, method in ((1, "ModelInfer"), (3, "ModelStreamInfer"), (5, "ServerLive")):
        block = header_block(f"{INFERENCE}/{method}") + bytes.fromhex(
            "418cf1e3c2e5f23a6ba0ab90f4ff"
        )
        sound += [
            Frame(raw.HEADERS, raw.END_HEADERS, stream, block + b"\x01\x09localhost"),
            Frame(raw.DATA, 0, stream, request[:20]),
            Frame(raw.WINDOW_UPDATE, 0, stream, b"\0\0\1\0"),
            Frame(raw.DATA, raw.END_STREAM, stream, request[20:] + request),
        ]
    generator, logged = random.Random(0), len(server.log)
    for _ in range(rounds // 2):
        frames = list(sound)
        for _ in range(generator.randrange(1, 4)):
            kind, flags, stream, payload = frames[at := generator.randrange(len(frames))]
            frames[at] = generator.choice(
                [
                    Frame(generator.randrange(11), flags, stream, payload),
                    Frame(kind, generator.randrange(64), stream, payload),
                    Frame(kind, flags, generator.randrange(8), payload),
                    Frame(kind, flags, stream, damaged(payload, generator, TOKENS)[: 1 << 14]),
                    Frame(raw.RST_STREAM, 0, stream, bytes(4)),
                    generator.choice(sound),
                ]
            )
        with RawClient(server) as client:
            client.send(*frames, Frame(raw.PING, 0, 0, b"the last"))
            while (frame := client.next(raw.PING, raw.GOAWAY)).kind == raw.PING:
                if frame.payload == b"the last":
                    break
    assert "Traceback" not in server.log[logged:]
    assert server.client.ready()
