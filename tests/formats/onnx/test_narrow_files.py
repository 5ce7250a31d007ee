"""Files as people publish them: with MatMulNBits, in bfloat16, and in f16 under an adapter."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import packwell as pw
from tests.graph.models import Net, assert_agree, integers, noise, reference
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.server import Server

BFLOAT16 = ml_dtypes.bfloat16
SIZES = {"K": 70, "N": 24, "block_size": 32, "bits": 4}


def low_bit_inputs(dtype=np.float32, zero_points=None, **sizes):
    n, blocks, bits = sizes["N"], -(-sizes["K"] // sizes["block_size"]), sizes["bits"]
    zeros = {
        None: "",
        "packed": integers(np.uint8, n, -(-blocks * bits // 8), seed=1),
        "floats": (noise(n, blocks, seed=2) + 7).astype(dtype),
    }[zero_points]
    codes = integers(np.uint8, n, blocks, sizes["block_size"] * bits // 8)
    return [codes, (noise(n, blocks) / 2**bits).astype(dtype), zeros]


def low_bit(net, x, *inputs, **sizes):
    return net.MatMulNBits(net.input(x), *inputs, domain="com.microsoft", **sizes)


@pytest.mark.parametrize(
    ("bits", "block", "zero_points"),
    [
        (4, 32, None),
        (4, 16, "packed"),
        (4, 128, "packed"),
        (4, 32, "floats"),
        (8, 32, None),
        (8, 64, "packed"),
        (2, 32, None),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
def test_low_bit_products(bits, block, zero_points, dtype, tolerance):
    net, sizes = Net(), SIZES | {"bits": bits, "block_size": block}
    inputs = low_bit_inputs(dtype, zero_points, **sizes)
    y = low_bit(net, noise(2, 5, 70, dtype=dtype), *inputs, "", noise(24, dtype=dtype), **sizes)
    y = net.Relu(net.Mul(y, noise(24, seed=1, dtype=dtype)))
    assert net.ops(y) == ["Layer"]
    net.check_cached(y, layers=1, tolerance=tolerance)


def test_older_files_have_flat_scales_and_zero_points():
    net, (codes, scales, zeros) = Net(), low_bit_inputs(zero_points="packed", **SIZES)
    net.check(low_bit(net, noise(70), codes, scales.ravel(), zeros.ravel(), **SIZES))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"K": 97}, pw.InvalidParameter, r"B has shape \[24, 3, 16\].*call for \[24, 4, 16\]"),
        ({"N": 12, "K": 192}, pw.InvalidParameter, "B has shape"),
        ({"K": 69}, pw.InvalidParameter, "70"),
        ({"N": 0}, pw.InvalidParameter, "positive"),
        ({"block_size": 24}, pw.InvalidParameter, "power of two"),
        ({"block_size": 1 << 15}, pw.UnsupportedParameter, "at most 16384"),
        ({"bits": 3}, pw.UnsupportedParameter, "bits 3"),
        ({1: noise(24, 2)}, pw.InvalidParameter, "scales has shape"),
        ({1: noise(24, 3, dtype=np.float16)}, pw.InvalidParameter, "type of A"),
        ({2: integers(np.uint8, 24, 3)}, pw.InvalidParameter, "zero_points has shape"),
        ({3: np.zeros(70, np.int32)}, pw.UnsupportedParameter, "g_idx"),
        ({1: "scales"}, pw.UnsupportedParameter, "must be constants"),
    ],
    ids=lambda given: str(list(given)) if isinstance(given, dict) else "",
)
def test_low_bit_refusals(change, error, message):
    net, inputs = Net(), [*low_bit_inputs(**SIZES), ""]
    net.input(noise(24, 3), "scales")
    inputs = [change.get(position, each) for position, each in enumerate(inputs)]
    sizes = {name: change.get(name, size) for name, size in SIZES.items()}
    with pytest.raises(error, match=message):
        net.run(low_bit(net, noise(5, 70), *inputs, **sizes))


@pytest.mark.parametrize(("bits", "size"), [(4, 0.2), (8, 0.33)])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_what_onnx_runtimes_quantizer_writes(bits, size, is_symmetric, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    base = Encoder(width=256)
    quantizer = MatMulNBitsQuantizer(
        onnx.load_from_string(base.content), bits=bits, block_size=32, is_symmetric=is_symmetric
    )
    quantizer.process()
    file = quantizer.model.model.SerializeToString()
    model, wide = pw.Model(file), pw.Model(base.content)
    assert_agree(model.run(FEEDS), reference(file, FEEDS), 1e-4)
    assert sum(e.nbytes for e in model.entries) < 1.1 * size * sum(e.nbytes for e in wide.entries)
    base.adapter(tmp_path)
    with pytest.raises(pw.UnsupportedParameter, match=r"layer\.0\.query.*MatMulNBits"):
        pw.Model(file, adapter=tmp_path)


def converted(content, dtype, then=None):
    """The model with all its floats rounded to `dtype`, and `then` perhaps in another type."""
    model = onnx.load_from_string(content)
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(then or dtype))
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor).clip(-6e4).astype(dtype).astype(then or dtype)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for node in (node for node in model.graph.node if node.op_type == "Cast"):
        node.attribute[0].i = element
    model.graph.output[0].type.tensor_type.elem_type = element
    return model.SerializeToString()


def test_a_file_in_bfloat16_keeps_its_weights_narrow_and_computes_in_f32():
    content = Encoder(width=128).content
    narrow, wide = converted(content, BFLOAT16), converted(content, BFLOAT16, np.float32)
    models = [pw.Model(file) for file in (narrow, wide)]
    sizes = [sum(entry.nbytes for entry in (*each.entries, *each.tables)) for each in models]
    assert sizes[0] < 0.52 * sizes[1] and not models[0].rare_path
    (actual,), (expected,) = models[0].run(FEEDS).values(), reference(wide, FEEDS).values()
    assert actual.dtype == models[0].outputs[0].dtype == BFLOAT16
    np.testing.assert_allclose(np.float32(actual), expected, 2.0**-8, 1e-4)


def test_tied_and_rearranged_weights_stay_narrow_too():
    net, table = Net(), noise(300, 128).astype(BFLOAT16)
    rows = net.Gather(table, net.input([[1, 2]]))
    tied = net.Gemm(net.Squeeze(rows, [0]), net.initializers[0].name, transB=1)
    halves = net.Split(noise(256, 128).astype(BFLOAT16), num_outputs=2, outputs=2)
    branch = net.body([], lambda: [net.MatMul(rows, halves[1])])
    chosen = net.If(net.input(True), then_branch=branch, else_branch=net.body([], lambda: [rows]))
    model = pw.Model(net.file(tied, chosen))
    nbytes = sum(entry.nbytes for entry in (*model.entries, *model.tables))
    assert nbytes < 1.05 * 2 * 128 * (300 + 300 + 128)
    expected = np.float32(table[1:3]) @ np.float32(table).T
    np.testing.assert_allclose(model.run(net.feeds)[tied], expected, atol=1e-4)


def test_bfloat16_over_http(tmp_path):
    net, x = Net(), np.array([[1.5, -3e38, np.inf]], BFLOAT16)
    model = net.proto(net.Neg(net.input(x, "x")))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.BFLOAT16
    tensor = {"name": "x", "shape": [1, 3], "datatype": "BF16"}
    with Server(tmp_path) as server:
        server.client.push_model("net", model.SerializeToString())
        (actual,) = server.client.infer("net", {"x": x}).values()
        assert (actual.dtype, actual.tolist()) == (x.dtype, (-x).tolist())

        def post(data, **fields):
            body = {"inputs": [tensor | {"data": data}], **fields}
            return server.http.post("/v2/models/net/infer", json=body).json()

        for last, negated in [(1, -1), ("Infinity", "-Infinity")]:
            (output,) = post([1.5, 0.1, last])["outputs"]
            assert (output["datatype"], output["data"]) == ("BF16", [-1.5, -0.10009765625, negated])
        best = [{"name": model.graph.output[0].name, "parameters": {"classification": 1}}]
        assert post([3, 1, 2], outputs=best)["outputs"][0]["data"] == ["-1.000000:1"]
        assert "BF16 ends at 3.38953e+38" in post([1, 2, 3.4e38])["error"]


def test_a_cast_to_bfloat16_rounds_to_the_nearest_even(target):
    ties = np.uint32(np.arange(1 << 16) << 16)[:, None] + np.uint32([0, 0x7FFF, 0x8000, 0x8001])
    net, x = Net(), ties.view(np.float32)
    x = x[(abs(x) >= 2.0**-126).all(1) | np.isnan(x).all(1)]  # Kernels flush smaller numbers.
    actual = net.run(net.Cast(net.Cast(net.input(x), to=TensorProto.BFLOAT16), to=1))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual, x.astype(BFLOAT16).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("saved", [(), ("classifier", "layer.0.down", "words")])
def test_adapters_on_narrow_files(dtype, precision, saved, tmp_path):
    base = Encoder(width=128)
    merged = base.adapter(tmp_path, saved=saved)
    model = pw.Model(converted(base.content, dtype), adapter=tmp_path, precision=precision)
    assert abs(merged.logits - base.logits).max() > 0.1 * np.ptp(merged.logits)
    assert_logits({"logits": np.float32(model.run(FEEDS)["logits"])}, merged.logits, 0.02)
