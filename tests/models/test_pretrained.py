"""Real models agree with ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime import quantization

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.operators.process import planned_runs
from packwell_kernels.codegen import compiler
from tests.graph.models import assert_agree, reference
from tests.support import zoo

pytestmark = pytest.mark.breadth


@pytest.mark.parametrize("name", zoo.MODELS)
def test_at_two_sizes(name):
    specimen = zoo.MODELS[name]
    model = pw.Model(specimen.path())
    for shape in specimen.shapes:
        feeds = specimen.inputs(shape)
        expected = reference(specimen.path(), feeds)
        (output,) = expected.values()
        # An output that is flat, or saturated everywhere, would agree by accident.
        low, high = output.min(), output.max()
        assert high - low > 0.05 and not np.isin(output.round(3), (0, 1)).all()
        assert_agree(model.run(feeds), expected, 2e-3)
    assert len(model.plan(feeds).segments) == 1


def test_resnet_in_f16():
    """The reference computes in f32 from the same rounded weights and input.

    f16 has a relative spacing of 1e-3, and each of 20 layers rounds its weights and its output.
    """
    rounded = {name: w.astype(np.float16) for name, w in zoo.resnet_weights(18).items() if w.ndim}
    half, single = (zoo.build_resnet(18, rounded, t).SerializeToString() for t in ("f2", "f4"))
    x = zoo.MODELS["resnet18"].inputs()["input"].astype(np.float16)
    expected = reference(single, {"input": x.astype(np.float32)})["logits"].astype(np.float16)
    assert_agree(pw.Model(half).run({"input": x}), {"logits": expected}, 5e-3)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter([feeds])

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize(("activations", "per_channel"), [("QInt8", False), ("QUInt8", True)])
def test_resnet_from_the_static_quantizer(tmp_path, activations, per_channel):
    """The reference runs the file as written, dequantized to f32.

    Its sums round differently, so an activation may land one step away, and such steps spread.
    The tolerance is five steps of the output, half of what quantization itself costs on average.
    """
    feeds = zoo.MODELS["resnet18"].inputs((2, 3, 128, 128))
    folded, quantized = tmp_path / "folded.onnx", tmp_path / "quantized.onnx"
    quantization.quant_pre_process(zoo.resnet(18), folded, skip_symbolic_shape=True)
    options = {"activation_type": quantization.QuantType[activations], "per_channel": per_channel}
    quantization.quantize_static(folded, quantized, Calibration(feeds), **options)

    serialized = import_onnx(quantized)
    layers = [node.attributes for node in serialized.graph().nodes if node.op == "Layer"]
    assert [layer["weights"].dtype.itemsize for layer in layers] == [1] * 21
    assert_agree(pw.Model(serialized).run(feeds), reference(quantized, feeds), 2e-2)


def test_variants_of_one_backbone_store_it_once():
    cache = pw.WeightsCache()
    files = (zoo.resnet_variant(18, seed).SerializeToString() for seed in range(2))
    first, second = (pw.Model(file, cache=cache) for file in files)
    assert [entry.hit for entry in second.entries] == [True] * 20 + [False]
    assert cache.stats().bytes_saved == sum(entry.nbytes for entry in first.entries[:-1])


@pytest.mark.parametrize("name", zoo.STREAMS)
def test_a_stream_of_shapes_is_planned_once_and_compiles_nothing(name):
    stream = zoo.STREAMS[name]
    model = pw.Model(stream.path())
    kernels, planned = compiler.loaded.kernels, planned_runs["planned"]
    for shape in stream.shapes(3):
        feeds = stream.inputs(shape)
        assert_agree(model.run(feeds), reference(stream.path(), feeds), 2e-3)
    assert planned_runs["planned"] - planned == 1
    first = model.plan(feeds).labels
    assert all(model.plan(stream.inputs(shape)).labels is first for shape in stream.shapes(40))
    assert compiler.loaded.kernels == kernels
