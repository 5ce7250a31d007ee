"""Files as users have them: what loads, and what a refusal says."""

import gzip
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

import packwell as pw
from packwell.formats.onnx.reader import import_onnx, inline_external_data
from packwell.formats.onnx.schemas import FIRST_OPSET
from tests.graph.models import Net, assert_agree, noise, reference


def convolution(opset=19):
    net = Net(opset)
    return net, net.Conv(net.input(noise(1, 3, 6, 6)), noise(8, 3, 3, 3), noise(8))


def test_a_refusal_names_each_operator_once_with_a_count_an_example_and_advice():
    net = Net()
    x = y = net.input(noise(1, 3, 6, 6))
    for _ in range(40):
        y = net.Unheard(y)
    y = net.Relu(net.MaxPool(y, kernel_shape=[2] * 4), leak=0.5)
    inner = net.body([], lambda: [net.Unheard(x)])
    branched = net.If(net.input(True), then_branch=inner, else_branch=net.body([], lambda: [x]))
    narrow = [net.Cast(x, to=kind) for kind in (TensorProto.FLOAT8E5M2, TensorProto.INT4)]
    with pytest.raises(pw.UnsupportedParameter) as refusal:
        pw.Model(net.file(y, branched, *narrow, net.MatMulBnb4(x, domain="com.microsoft")))
    _, unheard, pool, relu, cast, vendor = str(refusal.value).split("\n- ")
    assert unheard.startswith("Unheard node 'n0' and 40 more like it (41 in all): the operator")
    assert "4-D" in pool and "attribute leak" in relu and "Export the model without it" in relu
    assert "2 in all" in cast and "FLOAT8E5M2" in cast and "INT4" in cast and "Convert" in cast
    assert vendor.startswith("com.microsoft.MatMulBnb4") and "before ONNX Runtime's tools" in vendor


def test_upsample_of_opset_7():
    net = Net(7)
    y = net.Upsample(net.input(np.float32([[[[1, 2]]]])), scales=[1.0, 1.0, 1.0, 2.0])
    assert net.run(y).tolist() == [[[[1, 1, 2, 2]]]]


@pytest.mark.parametrize(
    ("content", "diagnosis"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
        (b"", "empty"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TensorFlow Lite"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (safetensors.numpy.save({"w": noise(2)}), "safetensors"),
        (b"hello, world", "not an ONNX model"),
    ],
)
def test_other_formats_are_named(tmp_path, content, diagnosis):
    (tmp_path / "net.onnx").write_bytes(content)
    for source in (content, tmp_path / "net.onnx"):
        with pytest.raises(pw.InvalidParameter, match=diagnosis):
            pw.Model(source)


def test_a_file_cut_anywhere_is_called_truncated():
    net, y = convolution()
    content = net.file(y)
    for length in range(1, len(content)):
        with pytest.raises(pw.InvalidParameter, match="truncated"):
            pw.Model(content[:length])


def test_a_missing_file(tmp_path):
    with pytest.raises(pw.NotFound, match=r"absent\.onnx"):
        pw.Model(tmp_path / "absent.onnx")


@pytest.mark.breadth
def test_damaged_files_load_or_are_refused():
    net = Net()
    x = net.MaxPool(net.input(noise(1, 1, 6, 6)), kernel_shape=[2, 2], strides=[2, 2])
    x = net.Conv(net.Pad(x, [0, 0, 1, 1] * 2), noise(1, 1, 1, 1), pads=[1] * 4, group=1)
    x = net.Slice(net.Concat(x, net.Resize(x, "", [1.0, 2, 1, 1]), axis=1), [1], [4], [2])
    content = net.file(net.Softmax(net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [3, -1])))
    rng, ran = np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.choice([0, 1, 2, 3, 7, 127, 255])
        try:
            serialized = import_onnx(bytes(damaged))
            serialized.to_json()
            pw.Model(serialized).run(net.feeds, budget=pw.Budget(1 << 20, 1 << 20))
            ran += 1
        except pw.Error:
            pass
    assert 0 < ran < 1500


def save_with_external_data(folder, net, y):
    folder.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(net.proto(y), folder / "net.onnx", **options)
    return folder / "net.onnx"


def test_external_data(tmp_path):
    net, y = convolution()
    path = save_with_external_data(tmp_path, net, y)
    for source in (path, str(path), inline_external_data(path)):
        assert_agree(pw.Model(source).run(net.feeds), {y: net.run(y)}, 0)
    with pytest.raises(pw.InvalidParameter, match="from a path"):
        pw.Model(path.read_bytes())
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(pw.InvalidParameter, match="it has 5 bytes"):
        pw.Model(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(pw.InvalidParameter, match="missing"):
        pw.Model(path)


@pytest.mark.parametrize("location", ["../weights.bin", "link.bin", "{outside}"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    path = save_with_external_data(tmp_path / "model", *convolution())
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link.bin").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(outside=outside)
    path.write_bytes(model.SerializeToString())
    for read in (pw.Model, inline_external_data):
        with pytest.raises(pw.InvalidParameter, match="within the model's folder"):
            read(path)


def test_what_exporters_leave_in_files():
    net, y = convolution()
    y = net.Identity(net.Identity(net.Dropout(net.Relu(y))))
    model = net.proto(y)
    expected = reference(model.SerializeToString(), net.feeds)
    model.opset_import.append(helper.make_opsetid("com.example.unused", 3))
    model.graph.input.append(helper.make_tensor_value_info("c0", 1, [8, 3, 3, 3]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.graph.node.reverse()
    loaded = pw.Model(model.SerializeToString())
    assert [spec.name for spec in loaded.inputs] == ["x0"]
    assert_agree(loaded.run(net.feeds), expected, 1e-5)


def test_local_functions_are_inlined():
    net = Net()
    model = net.proto(net.Twice(net.input(noise(3)), domain="local"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Twice", "a", "b", body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert (pw.Model(model.SerializeToString()).run(net.feeds)["t0_0"] == 2 * noise(3)).all()


@pytest.mark.parametrize("opset", [9, 10, 11, 12, 13, 17, 18, 21])
def test_the_forms_of_each_opset(opset):
    net, x = convolution(opset)

    def either(since, op, x, inputs, outputs=1, **attributes):
        if opset < since:
            return getattr(net, op)(x, outputs=outputs, **inputs, **attributes)
        return getattr(net, op)(x, *inputs.values(), outputs=outputs, **attributes)

    x = either(11, "Clip", x, {"min": -2.0, "max": 3.0})
    x = either(11, "Pad", x, {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 0.5})
    x = either(10, "Slice", x, {"starts": [1], "ends": [-1], "axes": [1]})
    left, right = either(13, "Split", x, {"split": [2, 4]}, outputs=2, axis=1)
    mean = either(18, "ReduceMean", left, {"axes": [2, 3]})
    mean = either(13, "Unsqueeze", either(13, "Squeeze", mean, {"axes": [2]}), {"axes": [0]})
    resize = net.Upsample if opset == 9 else net.Resize
    region = [np.float32([])] if opset >= 11 else []
    scales = [1, 1, 1.5, 2.0 if opset == 9 else 0.6]
    resized = [resize(right, *region, scales, mode=mode) for mode in ("nearest", "linear")]
    net.check(mean, net.Softmax(right), net.Softmax(right, axis=2), *resized)


@pytest.mark.parametrize("opset", [FIRST_OPSET - 1, onnx.defs.onnx_opset_version() + 1])
def test_other_opsets_are_refused(opset):
    net, y = convolution(opset)
    with pytest.raises(pw.UnsupportedParameter, match=f"opset {opset} is not supported"):
        pw.Model(net.file(y))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.Conv(x, noise(4, 3, 1, 1), strides=[0, 1]), r"strides \[0, 1\]"),
        (lambda net, x: net.Conv(x, noise(4, 3, 1, 1), kernel_shape=[3, 3]), "contradicts"),
        (lambda net, x: net.Conv(x, noise(4, 3, 1, 1), noise(5)), r"bias has shape \[5\]"),
        (lambda net, x: net.Conv(x, noise(4, 1, 1, 1), group=3), "3 groups"),
        (lambda net, x: net.Conv(x, noise(4, 2, 1, 1)), "take 2 channels"),
        (lambda net, x: net.Conv(x, noise(4, 3, 7, 7)), "too small"),
        (lambda net, x: net.Add(x, np.int32(1)), "int32"),
        (lambda net, x: net.Add(x, noise(5)), "broadcast"),
        (lambda net, x: net.Relu("nowhere"), "'nowhere' is used"),
        (lambda net, x: net.Concat(x, x), "axis is missing"),
        (lambda net, x: net.Reshape(x, [7, -1]), "cannot take the shape"),
        (lambda net, x: net.Gather(x, [3], axis=1), "index 3"),
    ],
)
def test_malformed_models_are_refused_at_load(build, message):
    net = Net()
    y = build(net, net.input(noise(1, 3, 6, 6), shape=[1, 3, 6, 6]))
    with pytest.raises(pw.InvalidParameter, match=message):
        pw.Model(net.file(y))


def test_a_small_file_cannot_fold_to_a_huge_constant():
    net = Net()
    y = net.Add(net.input(noise(1)), net.ConstantOfShape([1 << 20, 1 << 20]))
    with pytest.raises(pw.TooLarge, match="ConstantOfShape"):
        pw.Model(net.file(y))


def test_fixed_shapes_that_are_huge_cost_nothing_at_load():
    net = Net()
    y = net.Resize(net.input(noise(1, 1, 1), shape=[1, 1, 1]), "", "", [1, 1, 1 << 40])
    model = pw.Model(net.file(y))
    with pytest.raises(pw.UnsupportedParameter, match=r"below 2\^24"):
        model.run(net.feeds)


def test_the_package_imports_onnx_only_to_parse():
    script = "import sys, packwell.graph; assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
