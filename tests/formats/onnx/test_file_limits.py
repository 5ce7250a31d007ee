"""A file is counted before it is parsed, and its large tensors are read in pieces."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from tests.graph import costly
from tests.graph.models import Net, integers, noise

# Just past the limit that each meets first.
COUNTS = {"attributes": 1_100_000, "metadata": 1_100_000, "inputs": 300_000}
COUNTS |= dict.fromkeys(["node inputs", "packed attribute", "packed sizes"], 4_100_000)


@pytest.mark.breadth
@pytest.mark.parametrize("kind", costly.SWARMS)
def test_a_swarm_of_empty_things_is_refused(kind):
    with pytest.raises((pw.TooLarge, pw.InvalidParameter), match=r"holds more than|damaged"):
        pw.Model(costly.SWARMS[kind](COUNTS.get(kind, 210_000)))


def test_a_stored_model_is_not_counted():
    file = costly.SWARMS["packed attribute"](4_100_000)
    with pytest.raises(pw.UnsupportedParameter, match="operator is not supported"):
        import_onnx(file, limited=False)


@pytest.mark.parametrize(("number", "reason"), [(7, "int64_data"), (12, "holds no weights")])
def test_what_cannot_be_read_cheaply_has_a_limit(number, reason):
    tensor = costly.field(number, bytes((1 << 26) + 1))
    with pytest.raises(pw.TooLarge, match=reason):
        pw.Model(costly.with_graph_fields(costly.field(5, tensor)))


def test_a_vast_rank_is_refused():
    net = Net()
    file = net.file(net.Neg(net.input(np.float32(0), shape=[1 << 62] * 1000)))
    with pytest.raises(pw.InvalidParameter, match="1,000 axes"):
        pw.Model(file)


def typed(name, array):
    """Return a tensor whose values are in the list for their type, and not in `raw_data`."""
    return helper.make_tensor(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array
    )


def model_with(tensor, place):
    """Build a model that gathers from `tensor`: an initializer, a Constant or one in a branch."""
    net = Net()
    at = net.input(np.int64([0]), "at")
    if place == "initializer":
        net.initializers.append(tensor)
        table = tensor.name
    elif place == "constant":
        table = net.Constant(value=tensor)
    else:
        body = net.body([], lambda: [tensor.name])
        body.initializer.append(tensor)
        table = net.If(np.True_, then_branch=body, else_branch=body)
    return pw.Model(net.file(net.Gather(table, at)))


@pytest.mark.parametrize(
    ("dtype", "encode", "place"),
    [
        *((t, typed, "initializer") for t in ("f4", "f8", "f2", "i1", "i8", "u4")),
        ("f4", typed, "constant"),
        ("i4", typed, "branch"),
        ("f4", lambda name, array: numpy_helper.from_array(array, name), "constant"),
        ("i2", lambda name, array: numpy_helper.from_array(array, name), "branch"),
    ],
)
def test_a_tensor_of_several_pieces_keeps_its_values(dtype, encode, place):
    shape = (300_001, 2)
    array = noise(*shape, dtype=dtype) if dtype[0] == "f" else integers(dtype, *shape)
    tensor = encode("table", array)
    assert tensor.ByteSize() > 1 << 20
    (y,) = model_with(tensor, place).run({"at": np.arange(len(array))}).values()
    np.testing.assert_array_equal(y, array, strict=True)


@pytest.mark.parametrize("rows", [299_999, 300_001, 1 << 60])
def test_a_large_tensor_must_have_as_many_values_as_its_shape(rows):
    tensor = onnx.TensorProto(name="table", data_type=1, dims=[rows], float_data=noise(300_000))
    with pytest.raises(pw.InvalidParameter, match="does not hold data of its type and shape"):
        model_with(tensor, "initializer")
