"""Whole files, as they are published or exported, agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.operators.process import planned_runs
from packwell_kernels.codegen import compiler
from tests.graph.models import reference
from tests.support import published, zoo

large = pytest.mark.large
_MERGED = "reranker-modules", "reranker.legacy.eager.optimized"
_QUICK = ("silero", "aecmos", "minilm-int8")


def loaded_twice(path):
    """Every product with weights is a cache entry, which a second copy hits."""
    cache, graph = pw.WeightsCache(), import_onnx(path).graph()
    products = (n for n in graph.all_nodes() if n.op.startswith(("Conv", "MatMul", "Einsum")))
    assert not [n.label for n in products if n.constant(1) is not None and n.constant(1).ndim == 2]
    first = pw.Model(path, cache=cache)
    before = cache.stats()
    pw.Model(path, cache=cache)
    look_ups = len(first.entries) + len(first.tables)
    assert cache.stats().hits - before.hits == before.hits + before.misses == look_ups > 0
    return first


@pytest.mark.breadth
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n.startswith(_QUICK) else large) for n in published.FILES]
)
def test_published(name):
    file = published.FILES[name]
    model, kernels = loaded_twice(file.path()), compiler.loaded.kernels
    for feeds in map(file.feeds, (0, 1)):
        expected = reference(file.path(), feeds).values()
        assert published.disagreement(name, model.run(feeds).values(), expected) < 1
    assert compiler.loaded.kernels == kernels


def test_a_branch_on_a_small_input_stays_one_native_call():
    file = published.FILES["silero-8k"]
    assert len(pw.Model(file.path()).plan(file.feeds()).segments) == 1


@large
def test_kokoro_agrees_on_both_sides_of_its_chaotic_phases():
    """It takes the angles of bins that are rounding noise, so each side gets the same ones here."""
    file, spectrum = published.FILES["kokoro"], "/decoder/decoder/generator/STFT_output_0"
    model, feeds = onnx.load(file.path()), file.feeds(1)
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    given = onnx.helper.make_tensor_value_info(spectrum, onnx.TensorProto.FLOAT, None)
    model.graph.output.append(given)
    expected = reference(model.SerializeToString(), feeds)
    stft.output[0] = model.graph.output[1].name = "computed"
    model.graph.input.append(given)
    made = pw.Model(model.SerializeToString()).run(feeds | {spectrum: expected[spectrum]})
    assert published.relative_error(made["waveform"], expected["waveform"]) < 1e-3
    # The sines before it have arguments in the thousands, where f32 has a spacing of 5e-4.
    assert published.relative_error(made["computed"], expected[spectrum]) < 1e-2


@large
@pytest.mark.parametrize("name", published.EXPORTS)
def test_exports(name):
    path, limit = published.exported(name), 0.2 if name.endswith("quantized") else 1e-3
    model, kernels = loaded_twice(path), compiler.loaded.kernels
    for feeds in published.saved_inputs(name):
        pairs = zip(model.run(feeds).values(), reference(path, feeds).values(), strict=True)
        assert max(published.relative_error(*pair) for pair in pairs) < limit
    assert compiler.loaded.kernels == kernels
    if "input_ids" in feeds and "position_ids" not in feeds:
        planned = planned_runs["planned"]
        for shape in ((1, 20), (2, 21), (1, 200)):
            model.run({name: x for name, x in zoo.tokens(shape).items() if name in feeds})
        assert planned_runs["planned"] == planned


@large
@pytest.mark.parametrize(
    ("adapter", "name"),
    [
        (adapter, name)
        for adapter, (source, _) in published.ADAPTERS.items()
        for name in published.EXPORTS
        if name.startswith(f"{source}.") and (adapter, name) != _MERGED
    ],
)
def test_adapters_agree_with_peft(adapter, name):
    folder, serialized = published.adapter(adapter), import_onnx(published.exported(name))
    cache, feeds = pw.WeightsCache(), published.saved_inputs(name)[1]
    base, expected = pw.Model(serialized, cache=cache), np.load(folder / "expected.npz")
    ignored = ["decoder"] if adapter == "whisper-encoder" else []
    model = pw.Model(serialized, cache=cache, adapter=folder, ignore_modules=ignored)
    errors = {
        kind: published.relative_error(next(iter(each.run(feeds).values())), expected[kind])
        for kind, each in {"plain": base, "adapted": model}.items()
    }
    print(errors, model.absent_modules[:2])
    effect = published.relative_error(expected["plain"], expected["adapted"])
    # Two runs' rounding to 8 bits is independent, so one may well be twice as far off.
    assert errors["adapted"] < (2 * errors["plain"] if name.endswith("quantized") else 1e-3)
    assert errors["adapted"] < effect / 2
    assert sum(not entry.hit for entry in model.entries) <= 3


@large
def test_an_adapter_is_refused_where_an_optimizer_has_merged_its_modules():
    with pytest.raises(pw.UnsupportedParameter, match="before any optimizer"):
        pw.Model(published.exported(_MERGED[1]), adapter=published.adapter(_MERGED[0]))
