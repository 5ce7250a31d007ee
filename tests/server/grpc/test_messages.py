"""Typed contents, and messages that are wrong."""

import numpy as np
import pytest

from tests.graph.models import Net
from tests.server.grpc.support import channel_to, first_output, message, refused, stub_of
from tests.server.samples import INPUT

FIELDS = {
    "bool": "bool_contents",
    **dict.fromkeys(("int8", "int16", "int32"), "int_contents"),
    **dict.fromkeys(("uint8", "uint16", "uint32"), "uint_contents"),
    "int64": "int64_contents",
    "uint64": "uint64_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
}


@pytest.fixture(scope="module")
def stub(server):
    with stub_of(server) as stub:
        yield stub


def push_identity(server, name, x):
    net = Net()
    server.client.push_model(name, net.file(net.Identity(net.input(x, "x"))))


def typed(model, x, field, values):
    request = message(model, "x", x, raw_input_contents=[])
    getattr(request.inputs[0].contents, field).extend(values)
    return request


@pytest.mark.parametrize("dtype", FIELDS)
def test_typed_and_raw_contents_keep_each_types_extremes(server, stub, name, dtype):
    limits = {"f": np.finfo, "i": np.iinfo, "u": np.iinfo}.get(np.dtype(dtype).kind)
    x = np.array([[limits(dtype).min, 1, limits(dtype).max] if limits else [0, 1, 1]], dtype)
    push_identity(server, name, x)
    for request in (message(name, "x", x), typed(name, x, FIELDS[dtype], x.ravel().tolist())):
        np.testing.assert_array_equal(first_output(stub.ModelInfer(request), dtype), x)


def test_an_empty_tensor_and_a_scalar(server, stub, name):
    for x in (np.zeros((0, 3), np.float32), np.array(2, np.float32)):
        push_identity(server, name, x)
        for request in (message(name, "x", x), typed(name, x, "fp32_contents", x.ravel())):
            np.testing.assert_array_equal(first_output(stub.ModelInfer(request)), x, strict=True)


@pytest.mark.parametrize(
    ("dtype", "field", "values", "words"),
    [
        ("int8", "int_contents", [1, 2, 3], "has 3 values"),
        ("int8", "fp32_contents", [1, 2], "int_contents has 0 values"),
        ("int8", "int_contents", [1, 128], "128, which is no INT8"),
        ("float16", "fp32_contents", [1, 2], "only come in raw_input_contents"),
    ],
)
def test_wrong_typed_contents(server, stub, name, dtype, field, values, words):
    push_identity(server, name, x := np.zeros(2, dtype))
    with refused("INVALID_ARGUMENT", words):
        stub.ModelInfer(typed(name, x, field, values))


def described(**changes):
    return [{"name": "input", "shape": INPUT.shape, "datatype": "FP32"} | changes]


SHARED = {"shared_memory_region": {"string_param": "region"}}


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"raw_input_contents": [b"123"]}, "INVALID_ARGUMENT", "has 3 raw bytes"),
        ({"raw_input_contents": [b"", b""]}, "INVALID_ARGUMENT", "2 raw_input_contents"),
        ({"inputs": described(contents={"fp32_contents": [1]})}, "INVALID_ARGUMENT", "no contents"),
        ({"inputs": described(shape=[1, -1, 2, 1])}, "INVALID_ARGUMENT", "shape"),
        ({"inputs": described(shape=[1 << 20] * 2)}, "RESOURCE_EXHAUSTED", "bytes"),
        ({"inputs": described(datatype="FLOAT")}, "INVALID_ARGUMENT", "FLOAT"),
        ({"inputs": described(parameters=SHARED)}, "UNIMPLEMENTED", "shared memory"),
        ({"outputs": [{"name": "other"}]}, "INVALID_ARGUMENT", "other"),
        ({"model_version": "latest"}, "INVALID_ARGUMENT", "positive integer"),
        ({"model_version": "2"}, "NOT_FOUND", "version"),
    ],
)
def test_a_wrong_message_is_refused_with_its_cause(stub, upsampler, fields, code, words):
    with refused(code, words) as caught:
        stub.ModelInfer(message(upsampler, "input", INPUT, **fields))
    assert dict(caught.value.trailing_metadata()).keys() >= {"packwell-code", "x-request-id"}


def test_a_vast_name_gets_a_short_error(stub):
    with refused("INVALID_ARGUMENT", "name"):
        stub.ModelInfer(message("é\n" * 50_000, "input", INPUT))


def test_bytes_that_are_no_message(server):
    with channel_to(server) as channel:
        infer = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        with refused("INVALID_ARGUMENT", "cannot be parsed"):
            infer(iter([b"\xff\xff\xff"]))
        with refused("INVALID_ARGUMENT", "without a whole message"):
            infer(iter([]))
