"""Branches, loops and sizes that come from data."""

import os

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.operators.process import planned_runs
from packwell.store import Store
from packwell_kernels.codegen import compiler
from tests.graph.models import Net, assert_agree, noise

CHANNELS = 4
TURN = [("i8", 0), ("?", 0)]
MATRIX = ("f4", 2)


class Grower:
    """Grows a graph of tensors [rows, CHANNELS], whose rows may come and go with the data.

    Its decisions read `flags` and `x` alone, which are exact, so no rounding can change one.
    """

    def __init__(self, seed):
        self.rng, self.net = np.random.default_rng(seed), Net()
        self.x = self.net.input(noise(1, CHANNELS), "x", [None, CHANNELS])
        self.flags = self.net.input(np.zeros(1, bool), "flags")

    def grow(self, x, steps, depth=0):
        kinds = [name for name in dir(self) if name.startswith("_grow_")]
        kinds += [name for name in dir(self) if name.startswith("_nest_") and depth < 2] * 2
        for _ in range(steps):
            name = self.rng.choice(kinds)
            x = getattr(self, name)(x, *[depth + 1] * name.startswith("_nest_"))
        return x

    def count(self, shape=(1,)):
        """The number of flags that are set, or of positive rows, by one of several routes."""
        net, route = self.net, self.rng.integers(3)
        if route == 0:
            count = net.ReduceSum(net.Cast(self.flags, to=TensorProto.INT64))
        elif route == 1:
            count = net.Gather(net.Shape(net.NonZero(self.flags)), np.int64([1]))
        else:
            positive = net.Greater(net.Gather(self.x, np.int64(0), axis=1), 0.0)
            count = net.ReduceSum(net.Cast(positive, to=TensorProto.FLOAT))
            count = net.Cast(count, to=TensorProto.INT64)
        return net.Reshape(count, np.int64(shape))

    def rows(self, x):
        return self.net.Shape(x, end=1)

    def _grow_layer(self, x):
        weights = self.rng.standard_normal((CHANNELS + 1, CHANNELS), np.float32)
        return self.net.Tanh(self.net.Add(self.net.MatMul(x, weights[1:]), weights[0]))

    def _grow_softmax(self, x):
        return self.net.Softmax(x, axis=1)

    def _grow_outer_value(self, x):
        return self.net.Concat(x, self.x, axis=0)

    def _grow_slice(self, x):
        ends = [np.int64([0]), self.count()], [self.net.Neg(self.count()), np.int64([2**63 - 1])]
        return self.net.Slice(x, *ends[self.rng.integers(2)])

    def _grow_pad(self, x):
        return self.net.Pad(x, self.net.Concat(self.count(), np.int64([0, 1, 0]), axis=0), 0.5)

    def _grow_range(self, x):
        net = self.net
        steps = net.Cast(net.Range(np.int64(0), self.count(()), np.int64(2)), to=TensorProto.FLOAT)
        spread = net.Expand(net.Unsqueeze(steps, np.int64([1])), np.int64([1, CHANNELS]))
        return net.Concat(spread, x, axis=0)

    def _grow_expand(self, x):
        net, rows = self.net, self.count()
        stacked = net.Expand(x, net.Concat(rows, np.int64([1, 1]), axis=0))
        shape = net.Concat(net.Mul(rows, self.rows(x)), np.int64([CHANNELS]), axis=0)
        return net.Slice(net.Reshape(stacked, shape, allowzero=1), np.int64([0]), np.int64([20]))

    def _grow_compress(self, x):
        return self.net.Compress(x, self.flags, axis=0)

    def _grow_non_zero(self, x):
        flags = self.net.Slice(self.flags, np.int64([0]), self.rows(x))
        return self.net.Gather(x, self.net.Squeeze(self.net.NonZero(flags), np.int64([0])))

    def _grow_top_k(self, x):
        return self.net.TopK(x, self.net.Min(self.count(), self.rows(x)), axis=0, outputs=2)[0]

    def _nest_if(self, x, depth):
        first, second = (self.net.body([], lambda: [self.grow(x, 2, depth)]) for _ in range(2))
        condition = self.net.Greater(self.count(), np.int64(2))
        return self.net.If(condition, then_branch=first, else_branch=second)

    def _nest_loop(self, x, depth):
        net = self.net

        def turn(number, condition, carried):
            grown = net.Slice(self.grow(carried, 2, depth), np.int64([0]), np.int64([9]))
            return [net.Less(number, np.int64(2)), grown]

        return net.Loop(self.count(()), np.True_, x, body=net.body([*TURN, MATRIX], turn))

    def _nest_scan(self, x, depth):
        net, row = self.net, ("f4", 1)

        def turn(total, each):
            total = self._grow_layer(net.Add(total, each))
            return [total, net.Mul(total, each)]

        x, direction = net.Concat(x, noise(1, CHANNELS), axis=0), [int(self.rng.integers(2))]
        options = {"num_scan_inputs": 1, "scan_input_directions": direction, "outputs": 2}
        return net.Scan(noise(CHANNELS), x, body=net.body([row, row], turn), **options)[1]


def session_for(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(file, options)


SOAK = range(60, 60 + int(os.environ.get("GRAPHS", "2000")) // 2)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "seeds", [range(30), range(30, 60), pytest.param(SOAK, marks=pytest.mark.soak)], ids=str
)
def test_random_graphs(seeds, pools):
    empty = 0
    for seed in seeds:
        grower = Grower(seed)
        file = grower.net.file(y := grower.grow(grower.x, 1 + seed % 4))
        model, session = pw.Model(file, pool=pools[seed % 2]), session_for(file)
        kernels = compiler.loaded.kernels
        for rows in grower.rng.permutation([1, 1, 2, 3, 4, 4, 5, 8, 9, 17]):
            flags = grower.rng.random(grower.rng.integers(1, 9)) < grower.rng.choice([0, 0.5, 1])
            feeds = {"x": noise(rows, CHANNELS, seed=seed), "flags": flags}
            (expected,) = session.run(None, feeds)
            try:
                assert_agree(model.run(feeds), {y: expected}, 1e-4)
                assert compiler.loaded.kernels == kernels
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
            empty += not expected.size
    assert 0 < empty < 5 * len(seeds)


def branching():
    net = Net()
    x = net.input(np.float32([[1, -2]]), "x")
    weights = net.Transpose(np.float32([[1, 0], [0, 2], [1, 1]]))  # It folds outside the branch.
    first = net.body([], lambda: [net.MatMul(x, weights)])
    second = net.body([], lambda: [net.Abs(x)])
    return net.file(net.If(net.input(True, "c"), then_branch=first, else_branch=second))


def answers(model):
    feeds = [{"x": np.float32([[1, -2]]), "c": np.array(c)} for c in (True, False)]
    return [y.tolist() for each in feeds for y in model.run(each).values()]


def test_a_layer_in_a_branch_is_a_cache_entry_and_is_restored(tmp_path):
    with Store(tmp_path) as store:
        made = [store.put_model(name, branching()).registration for name in "ab"]
        assert [(each.misses, each.hits) for each in made] == [(1, 0), (0, 1)]
        store.caches.finalize("default", "hard")
    with Store(tmp_path) as store:
        assert answers(store.get("b").runner) == [[[1, -4, -1]], [[1, 2]]]
        assert store.onnx_file("b") == branching()


def test_a_branch_within_a_function_reads_the_call_s_own_tensors():
    text = """<ir_version: 10, opset_import: ["" : 19, "l" : 1]>
    g (float[N] x, bool c) => (float[N] y) {
        t = l.F <slope = 0.5> (x, c)
        y = l.F <slope = 3.0> (t, c)
    }
    <domain: "l", opset_import: ["" : 19]>
    F <slope> (a, b) => (r) {
        r = If (b) <
            then_branch = one () => (float[N] x) { x = LeakyRelu <alpha: float = @slope> (a) },
            else_branch = two () => (float[N] x) { x = Neg (a) }
        >
    }"""
    model = pw.Model(onnx.parser.parse_model(text).SerializeToString())
    assert model.run({"x": np.float32([-8, 1]), "c": np.array(True)})["y"].tolist() == [-12, 1]


def test_outputs_are_never_the_caller_s_arrays_or_the_model_s():
    net = Net()
    x, constant = net.input(np.float32([1]), "x"), net.constant(np.float32([2]))
    branches = {f"{n}_branch": net.body([], lambda: [x, constant]) for n in ("then", "else")}
    model = pw.Model(net.file(*net.If(net.input(True), outputs=2, **branches)))
    for _ in range(2):
        outputs = list(model.run(net.feeds).values())
        assert [y.item() for y in outputs] == [1, 2]
        for y in outputs:
            y += 5


def looping(turn, scans=0):
    """A Loop with no trip count, whose condition stays true."""
    net = Net()
    body = net.body([*TURN, MATRIX], lambda number, go, x: [go, *turn(net, x)])
    x = net.input(noise(64, 64))
    made = net.Loop("", np.True_, x, body=body, outputs=1 + scans)
    return pw.Model(net.file(*made if scans else [made])), net.feeds


@pytest.mark.parametrize(
    ("turn", "scans", "reason"),
    [
        (lambda net, x: [net.Neg(x)], 0, "1,000 iterations"),
        (lambda net, x: [net.Concat(x, x, axis=0)], 0, "bytes"),
        (lambda net, x: [x, net.Neg(x)], 1, "bytes"),
        (lambda net, x: [net.Tanh(net.MatMul(x, noise(64, 64)))], 0, "multiply-adds"),
    ],
    ids=["endless", "growing", "collecting", "working"],
)
def test_the_limits_hold_across_the_turns_of_a_loop(turn, scans, reason):
    model, feeds = looping(turn, scans)
    with pytest.raises(pw.TooLarge, match=reason):
        model.run(feeds, budget=pw.Budget(4 << 20, 10**8, 1000))


def test_nested_loops_share_one_count_of_iterations():
    net = Net()

    def loop(x, inner):
        body = net.body([*TURN, MATRIX], lambda number, go, carried: [go, inner(carried)])
        return net.Loop(np.int64(40), "", x, body=body)

    model = pw.Model(net.file(loop(net.input(noise(1, 1)), lambda x: loop(x, net.Neg))))
    assert model.run(net.feeds, budget=pw.Budget(loop_iterations=1640))
    with pytest.raises(pw.TooLarge):
        model.run(net.feeds, budget=pw.Budget(loop_iterations=1639))


def test_a_computed_size_past_the_budget_is_refused_on_a_plan_that_exists():
    net = Net()
    length = net.Cast(net.ReduceMax(net.input(np.float32([3]), "x")), to=TensorProto.INT64)
    model = pw.Model(net.file(net.Expand(1.0, length), net.Range(np.int64(0), length, np.int64(1))))
    assert [len(y) for y in model.run(net.feeds).values()] == [3, 3]
    for size in (1e9, 4e18):
        with pytest.raises(pw.TooLarge):
            model.run({"x": np.float32([size])}, budget=pw.Budget(1 << 20))


def test_computed_sizes_are_planned_once():
    grower = Grower(0)
    y = grower._grow_range(grower._grow_pad(grower._grow_slice(grower.x)))
    model, before = pw.Model(grower.net.file(y)), planned_runs["planned"]
    for rows in range(3, 60):
        model.run({"x": abs(noise(rows, CHANNELS)), "flags": np.ones(rows - 1, bool)})
    assert planned_runs["planned"] - before <= 3


def test_the_shape_of_a_shape_does_not_fix_its_values():
    """PyTorch's older exporter writes `expand` like this."""
    net = Net()
    x = net.input(noise(2, 3))
    shape = net.Shape(x)
    ones = net.ConstantOfShape(net.Shape(shape), value=numpy_helper.from_array(np.int64([1])))
    file = net.file(net.Expand(np.float32(7), net.Where(net.Equal(shape, -1), ones, shape)))
    model, before = pw.Model(file), planned_runs["planned"]
    for columns in range(3, 9):
        (y,) = model.run({x: noise(2, columns)}).values()
        np.testing.assert_array_equal(y, np.full((2, columns), 7))
    assert planned_runs["planned"] - before == 1


@pytest.mark.parametrize("route", ["floats", "a range", "float64"])
def test_a_size_from_a_small_input_is_not_planned_for_each_value(route):
    net = Net()
    x = net.input(np.ones(4, np.float32), "x", [4])
    if route == "float64":  # The rows that it passes through are more than a plan could depend on.
        wide = net.Cast(net.Softplus(net.Expand(x, np.int64([2000, 4]))), to=TensorProto.DOUBLE)
        x = net.Cast(net.Floor(wide), to=TensorProto.FLOAT)
    size = net.Cast(net.ReduceMax(x, keepdims=0), to=TensorProto.INT64)
    if route == "a range":
        size = net.ReduceSum(net.Range(np.int64(0), size, np.int64(1)), keepdims=0)
    file = net.file(net.Range(np.int64(0), size, np.int64(1)))
    model, before = pw.Model(file), planned_runs["planned"]
    for largest in range(3, 20):
        (y,) = model.run({"x": np.float32([0, largest + 0.5, 1, 2])}).values()
        assert len(y) == (sum(range(largest)) if route == "a range" else largest)
    assert planned_runs["planned"] - before == 1


@pytest.mark.parametrize("count", [0, 3, 100])
def test_non_max_suppression_of_many_boxes(count):
    net, rng = Net(), np.random.default_rng(count)
    boxes, scores = rng.random((2, 300, 4), np.float32), rng.random((2, 3, 300), np.float32)
    scores = net.input(scores.round(2))  # with ties
    net.check(net.NonMaxSuppression(net.input(boxes), scores, np.int64([count]), [0.3], [0.2]))


def test_bodies_nest_only_so_deep():
    net = Net()
    x, condition = net.input(noise(1)), net.input(True)

    def nest(depth):
        inner = net.body([], lambda: [nest(depth - 1) if depth else x])
        return net.If(condition, then_branch=inner, else_branch=net.body([], lambda: [x]))

    with pytest.raises(pw.TooLarge, match="nest deeper"):
        import_onnx(net.file(nest(25)))
