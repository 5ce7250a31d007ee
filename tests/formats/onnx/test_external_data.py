"""External data with no length is as long as its shape says, and a change to it is noticed."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import packwell as pw
from packwell.formats.onnx import parts as onnx_parts
from packwell.formats.onnx.reader import inline_external_data
from tests.graph.models import Net, noise, reference
from tests.support.server import Server, clean_environment

X, SCALE, SHIFT = (noise(2, 300, seed=seed) for seed in range(3))


def move_out(tensor, file, length):
    """Append a tensor's bytes to `file`, with some padding, and make the tensor point there."""
    fields = {"location": "weights.bin", "offset": str(file.tell()), "length": length}
    file.write(tensor.raw_data + bytes(8))
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in fields.items():
        if value is not None:
            tensor.external_data.add(key=key, value=value)


def save(folder, length):
    """Write a model with two tensors in one file. Return its path, and its bytes as one file."""
    net = Net()
    model = net.proto(net.Add(net.Mul(net.input(X, "x"), SCALE), SHIFT))
    model.graph.initializer[0].doc_string = "a field that follows raw_data"
    whole = model.SerializeToString()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "weights.bin").open("wb") as file:
        for tensor in model.graph.initializer:
            move_out(tensor, file, length)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", whole


def assert_right(outputs):
    np.testing.assert_allclose(*outputs.values(), X * SCALE + SHIFT, rtol=0, atol=1e-6)


@pytest.mark.parametrize("length", [None, "0"])
def test_in_this_process(tmp_path, length):
    path, whole = save(tmp_path, length)
    assert_right(reference(str(path), {"x": X}))
    assert_right(pw.Model(path).run({"x": X}))
    assert inline_external_data(path) == whole


def test_pushed_and_in_a_folder_of_models(tmp_path):
    save(tmp_path / "models/missing/1", None)
    path, _ = save(tmp_path / "models/zero/1", "0")
    with Server(tmp_path / "store", "--models", tmp_path / "models") as server:
        push = [sys.executable, "-m", "packwell", "push", "pushed", path, "--url", server.url]
        subprocess.run(push, env=clean_environment(no_proxy="*"), check=True)
        server.client.push_model("sent", path)
        for name in ("missing", "zero", "pushed", "sent"):
            assert_right(server.client.infer(name, {"x": X}))


def test_a_file_that_ends_too_soon_is_refused(tmp_path):
    path, _ = save(tmp_path, None)
    (tmp_path / "weights.bin").write_bytes(bytes(SCALE.nbytes + 100))
    with pytest.raises(pw.InvalidParameter, match="does not hold data of its type and shape"):
        pw.Model(path)


def test_a_function_may_hold_the_only_external_tensor(tmp_path):
    net, opsets = Net(), [helper.make_opsetid("", 19)]
    model = net.proto(net.Shifted(net.input(X * SCALE, "x"), domain="local"))
    nodes = [
        helper.make_node("Constant", [], ["shift"], value=numpy_helper.from_array(SHIFT)),
        helper.make_node("Add", ["x", "shift"], ["y"]),
    ]
    model.functions.append(helper.make_function("local", "Shifted", ["x"], ["y"], nodes, opsets))
    with (tmp_path / "weights.bin").open("wb") as file:
        move_out(model.functions[0].node[0].attribute[0].t, file, "0")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert onnx_parts.external_files(path.read_bytes()) == ["weights.bin"]
    assert_right(pw.Model(inline_external_data(path)).run(net.feeds))


def test_a_default_is_not_overridden_on_external_data_that_has_changed(tmp_path):
    path, _ = save(tmp_path, None)
    proto = onnx.load(path, load_external_data=False)
    shift = proto.graph.initializer[1].name
    proto.graph.input.append(helper.make_tensor_value_info(shift, 1, SHIFT.shape))
    path.write_bytes(proto.SerializeToString())
    first, second = pw.Model(path), pw.Model(path)
    assert_right(first.run({"x": X, shift: SHIFT}))
    (tmp_path / "weights.bin").write_bytes(bytes(3 * SCALE.nbytes))
    with pytest.raises(pw.InvalidState, match=r"weights\.bin has changed"):
        second.run({"x": X, shift: SHIFT})
