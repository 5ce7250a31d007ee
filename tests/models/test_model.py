"""Loading, planning and running: the contract of `pw.Model`."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.graph.serialization import SerializedGraph
from packwell_kernels.codegen import compiler
from packwell_kernels.targets import TARGETS
from tests.graph.models import Net, assert_agree, noise, reference


def segmenter():
    """A net with most kinds of step, and its two outputs."""
    net = Net()
    x = net.Relu(
        net.Conv(
            net.input(noise(1, 3, 9, 8), "image", [None, 3, None, None]),
            noise(8, 3, 3, 3),
            pads=[1] * 4,
        )
    )
    small = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(small), noise(8, 8, 1, 1) / 9))
    small = net.Mul(small, gate)
    wide = [net.Resize(small, "", "", net.Shape(x), mode=mode) for mode in ("nearest", "linear")]
    y = net.Conv(net.Concat(x, *wide, axis=1), noise(3, 24, 1, 1) / 9)
    return net, net.Softmax(y, axis=1), net.Gemm(net.Flatten(gate), noise(8, 2), noise(2))


@pytest.fixture(scope="module")
def file():
    net, *outputs = segmenter()
    return net.file(*outputs)


def test_a_new_size_compiles_nothing(file):
    model = pw.Model(file)
    model.run({"image": noise(1, 3, 9, 8)})
    before = compiler.loaded.kernels
    for shape in [(1, 3, 1, 1), (5, 3, 2, 1), (2, 3, 1, 40), (1, 3, 150, 131), (0, 3, 4, 4)]:
        feeds = {"image": noise(*shape)}
        results = model.run(feeds)
        if shape[0]:
            assert_agree(results, reference(file, feeds), 1e-4)
    assert [result.shape for result in results.values()] == [(0, 3, 4, 4), (0, 2)]
    assert compiler.loaded.kernels == before


def test_kernels_that_the_first_size_does_not_need_are_ready_too():
    net = Net()
    x = net.Cast(net.input(noise(1, 3, 1, 1)), to=TensorProto.FLOAT16)
    small = net.GlobalMaxPool(x)
    wide = [net.Resize(small, "", "", net.Shape(x), mode=mode) for mode in ("nearest", "linear")]
    y = net.Flatten(net.Sum(x, *wide))
    model = pw.Model(net.file(net.Softmax(y), net.ArgMax(y, axis=1)))
    model.run(net.feeds)
    before = compiler.loaded.kernels
    model.run({"x0": noise(2, 3, 200, 99)})
    assert compiler.loaded.kernels == before


def test_a_run_is_one_native_call_and_concatenation_copies_nothing(file):
    plan = pw.Model(file).plan({"image": noise(1, 3, 9, 8)})
    assert len(plan.segments) == 1
    assert not [label for label in plan.labels if "Concat" in label]


def test_a_tensor_that_is_split_and_concatenated_again_is_not_copied():
    net = Net()
    x = net.Conv(net.input(noise(2, 3, 5, 5)), noise(16, 3, 1, 1))
    left, right = net.Split(x, axis=1, num_outputs=2, outputs=2)
    block = net.Add(right, net.Conv(right, noise(8, 8, 1, 1)))
    y, swapped = (net.Concat(*halves, block, axis=1) for halves in ((left, right), (right, left)))
    assert not [s for s in pw.Model(net.file(y)).plan(net.feeds).labels if "Concat" in s]
    net.check(y, swapped)
    net.check(swapped)


def test_a_repeated_token_does_not_choose_the_layout_of_a_concatenation():
    net = Net()
    token = net.Expand(noise(1, 1, 32), net.Shape(net.input(noise(3, 1, 32))))
    y = net.LayerNormalization(net.Concat(token, net.input(noise(3, 5, 32)), axis=1), noise(32))
    labels = pw.Model(net.file(y)).plan(net.feeds).labels
    assert sum("LayerNormalization" in label for label in labels) == 1
    net.check(y)


def test_a_sum_reads_an_enlarged_operand_from_its_source():
    net = Net()
    small, large = (net.Conv(net.input(noise(2, 3, n, n)), noise(20, 3, 1, 1)) for n in (4, 12))
    enlarged = net.Resize(small, "", [1.0, 1, 3, 3])
    y = net.Mul(net.Add(net.Mul(large, large), enlarged), noise(12))
    assert not [s for s in pw.Model(net.file(y)).plan(net.feeds).labels if "Resize" in s]
    net.check(y)
    net.check(y, enlarged)


def test_activations_reuse_the_arena():
    net = Net()
    x = net.input(noise(1, 8, 16, 16))
    for _ in range(10):
        x = net.Conv(x, noise(8, 8, 1, 1))
    assert pw.Model(net.file(x)).plan(net.feeds).arena_bytes == 2 * 4 * 8 * 16 * 16


def test_dropping_a_model_frees_its_entries_at_once(file):
    gc.disable()
    try:
        model = pw.Model(file)
        model.run({"image": noise(1, 3, 9, 8)})
        held = [weakref.ref(entry.data) for entry in model.entries]
        del model
        assert [data() for data in held] == [None] * 4
    finally:
        gc.enable()


def test_threads_share_a_model(file):
    model = pw.Model(file, pool=pw.ThreadPool(2))
    requests = [{"image": noise(1, 3, 20 + n % 20, 30, seed=n)} for n in range(80)]
    expected = [model.run(feeds) for feeds in requests]
    with ThreadPoolExecutor(8) as threads:
        for actual, wanted in zip(threads.map(model.run, requests), expected, strict=True):
            assert_agree(actual, wanted, 0)


def test_any_memory_layout_and_any_choice_of_outputs(file):
    model, x = pw.Model(file), noise(2, 3, 6, 5)
    expected = model.run({"image": x})
    for same in (np.asfortranarray(x), x.astype(">f4"), x.repeat(2, 3)[..., ::2]):
        assert_agree(model.run({"image": same}), expected, 0)
    for name, array in expected.items():
        assert_agree(model.run({"image": x}, [name]), {name: array}, 0)


def test_outputs_are_the_callers_own():
    net = Net()
    x = net.input(noise(4))
    y = net.Neg(x)
    outputs = [net.Identity(x), y, net.Identity(y), net.Identity(np.float32([1, 2, 3, 4]))]
    model = pw.Model(net.file(*outputs))
    expected = [noise(4), -noise(4), -noise(4), [1, 2, 3, 4]]
    for _ in range(2):
        for array, wanted in zip(model.run(net.feeds).values(), expected, strict=True):
            assert (array == wanted).all()
            array[:] = 0


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({}, None, r"takes \['image'\]"),
        ({"image": noise(1, 3, 4, 4), "extra": noise(1)}, None, "extra"),
        (noise(1, 3, 4, 4), None, "must be a dict"),
        ({"image": np.zeros((1, 3, 4, 4))}, None, "float64, and must be float32"),
        ({"image": noise(1, 4, 4, 3)}, None, r"must be \[-1, 3, -1, -1\]"),
        ({"image": noise(1, 3, 0, 4)}, None, "Conv node 'n0'.*empty"),
        ({"image": noise(1, 3, 4, 4)}, ["absent"], "no output 'absent'"),
    ],
)
def test_wrong_requests(file, inputs, outputs, message):
    with pytest.raises(pw.InvalidParameter, match=message):
        pw.Model(file).run(inputs, outputs)


def test_shapes_and_indices_that_arrive_with_the_run():
    net = Net()
    x = net.Reshape(net.input(noise(12)), net.input([3, 4], "shape"))
    model = pw.Model(net.file(net.Gather(x, net.input([-1], "at"))))
    for shape in ([3, 4], [2, 6]):
        (y,) = model.run(net.feeds | {"shape": np.array(shape)}).values()
        assert (y == noise(12).reshape(shape)[[-1]]).all()
    with pytest.raises(pw.InvalidParameter, match="index 3"):
        model.run(net.feeds | {"at": np.array([3])})


@pytest.mark.parametrize("index", [-1, 4, 1 << 62])
def test_unpooling_checks_its_indices(index):
    net = Net()
    y = net.MaxUnpool(net.input(noise(1, 1, 1, 1)), net.input([[[[index]]]]), kernel_shape=[2, 2])
    with pytest.raises(pw.InvalidParameter, match=f"index {index} is outside"):
        net.run(y)


def test_budgets_hold_for_new_and_kept_plans(file):
    model, feeds = pw.Model(file), {"image": noise(1, 3, 64, 64)}
    for _ in range(2):
        with pytest.raises(pw.TooLarge, match="bytes"):
            model.run(feeds, budget=pw.Budget(bytes=200_000))
        with pytest.raises(pw.TooLarge, match="multiply-adds"):
            model.run(feeds, budget=pw.Budget(multiply_adds=100_000))
        model.run(feeds)


@pytest.mark.parametrize("op", ["Resize", "Pad", "Tile", "Expand", "Range"])
def test_a_small_request_for_a_huge_result_is_refused(op):
    net, huge = Net(), 1 << 40
    x = net.input(noise(1, 1, 2, 1))
    arguments = {
        "Resize": (x, "", "", net.input([1, 1, 2, huge])),
        "Pad": (x, net.input([0] * 7 + [huge])),
        "Range": (0, net.input(huge), 1),
    }
    y = getattr(net, op)(*arguments.get(op, (x, net.input([1, 1, 1, huge]))))
    with pytest.raises(pw.TooLarge, match=op):
        pw.Model(net.file(y)).run(net.feeds, budget=pw.Budget(bytes=1 << 30))


def test_a_model_is_loaded_whole_or_not_at_all():
    cache, net = pw.WeightsCache(), Net()
    x = net.Conv(net.input(noise(1, 3, 4, 4), shape=[1, 3, 4, 4]), noise(8, 3, 1, 1))
    with pytest.raises(pw.InvalidParameter, match="take 5 channels"):
        pw.Model(net.file(net.Conv(x, noise(8, 5, 1, 1))), cache=cache)
    assert cache.stats().entries == 0

    known = pw.Model(net.file(x), cache=cache)
    cache.finalize("soft")
    with pytest.raises(pw.InvalidState, match="Conv node 'n2'"):
        pw.Model(net.file(net.Conv(x, noise(8, 8, 1, 1))), cache=cache)
    assert (cache.stats().entries, cache.stats().bytes_saved) == (len(known.entries), 0)


def test_supplied_weights_stay_out_of_the_cache():
    cache, net = pw.WeightsCache(), Net()
    x, w, bias = (net.input(noise(*shape)) for shape in [(2, 4, 9), (6, 2, 3), (6,)])
    cache.finalize("hard")
    net.check(net.Relu(net.Conv(net.Neg(x), net.Tanh(w), bias, group=2, strides=[2])), cache=cache)


def test_a_target_that_this_cpu_lacks_only_packs(file):
    foreign = next(name for name, target in TARGETS.items() if not target.runs_here)
    model = pw.Model(file, target=foreign)
    assert len(model.entries) == 4
    with pytest.raises(pw.InvalidState, match=foreign):
        model.run({"image": noise(1, 3, 4, 4)})


def test_a_restored_graph_reads_no_weights():
    cache, net = pw.WeightsCache(), Net()
    y = net.Add(net.Conv(net.input(noise(1, 3, 40, 40)), noise(8, 3, 1, 1)), noise(8, 40, 40))
    serialized = import_onnx(net.file(y))
    first = pw.Model(serialized, cache=cache)

    def find(digest, shape, dtype):
        source = serialized.tensors[digest]
        assert (source.shape, source.dtype) == (shape, dtype)
        return source if digest in serialized.constants else replace(source, load=pytest.fail)

    restored = pw.Model(SerializedGraph.from_json(serialized.to_json(), find), cache=cache)
    assert (len(serialized.tensors), len(serialized.constants)) == (2, 1)
    assert (restored.inputs, restored.outputs) == (serialized.inputs, serialized.outputs)
    assert_agree(restored.run(net.feeds), first.run(net.feeds), 0)


def test_a_stored_graph_still_opens(file):
    """It also shows that folding gives the digests that it gave then. Never regenerate the file."""
    text = Path(__file__).with_name("graph-format-1.json").read_text()
    tensors, feeds = import_onnx(file).tensors, {"image": noise(2, 3, 7, 5)}
    model = pw.Model(SerializedGraph.from_json(text, lambda digest, *_: tensors[digest]))
    assert_agree(model.run(feeds), reference(file, feeds), 1e-4)
    with pytest.raises(pw.InvalidState, match="newer packwell"):
        SerializedGraph.from_json(json.dumps(json.loads(text) | {"format": 99}), pytest.fail)


def test_a_residual_that_broadcasts_and_a_range_of_one_compile_nothing():
    net = Net()
    x, other = net.input(noise(2, 3, 4, 4), "x"), net.input(noise(2, 7, 4, 4), "other")
    y = net.Mul(net.Tanh(net.Add(net.Conv(x, noise(7, 3, 1, 1)), other)), 1.25)
    steps = net.Range(np.int64(0), net.Squeeze(net.Shape(x, start=3)), np.int64(1))
    file = net.file(net.Elu(net.Sub(y, net.Cast(steps, to=1))))
    model = pw.Model(file)
    before = compiler.loaded.kernels
    for shape in [(2, 3, 4, 4), (1, 3, 1, 1), (2, 3, 4, 1), (1, 3, 4, 4)]:
        feeds = net.feeds | {"x": noise(*shape)}
        assert_agree(model.run(feeds), reference(file, feeds), 1e-4)
    assert compiler.loaded.kernels == before
