"""Exact types, 3-D windows, indexing and the rare path, beyond ONNX's conformance cases."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import packwell as pw
from packwell.models.inspection import inspect
from tests.graph.models import Net, assert_agree, integers, noise, reference

INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


def like_onnx(net, *outputs, tolerance=0):
    """Against ONNX's reference, for types that ONNX Runtime has no kernels for."""
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(net.proto(*outputs)).run(None, net.feeds)
    for got, want in zip(
        pw.Model(net.file(*outputs)).run(net.feeds).values(), expected, strict=True
    ):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(
            got, want, tolerance, tolerance
        ) if tolerance else np.testing.assert_array_equal(got, want)


def test_a_fully_masked_row():
    net = Net()
    p = net.Softmax(net.input(np.float32([[-np.inf, -np.inf], [0, 0]])))
    assert net.run(net.Where(net.IsNaN(p), 0.0, p)).tolist() == [[0, 0], [0.5, 0.5]]


def test_wide_types_stay_exact():
    net = Net()
    above = net.Greater(net.input(np.array([1, 1 + 1e-12])), np.array(1.0))
    total = net.ReduceSum(net.input(np.array([2**53, 1])))
    assert [each.tolist() for each in net.run(above, total)] == [[False, True], [2**53 + 1]]


@pytest.mark.breadth
@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_integer_type(dtype):
    net = Net(21)
    x, y = net.input(integers(dtype, 6, 6)), net.input(integers(dtype, 6, 6, seed=1) | 1)
    binary = "Add Sub Mul Mod Max Min Equal LessOrEqual GreaterOrEqual BitwiseXor"
    made = [getattr(net, op)(x, y) for op in binary.split()]
    made += [net.Mod(x, y, fmod=1), net.Sign(x), net.Abs(x), net.BitwiseNot(x), net.ArgMax(x)]
    made += [net.Trilu(x), net.Where(net.Less(x, y), x, y), net.Clip(x, np.array(3, dtype))]
    if dtype[1] in "48":
        made += [net.MatMul(x, y), net.ReduceProd(x, [0]), net.ReduceMax(x), net.CumSum(x, 1)]
        made += [net.MatMul(x, integers(dtype, 6, 2)), net.Einsum(x, y, equation="ij,kj->ik")]
    like_onnx(net, *made)


def test_float64():
    net = Net(21)
    x, w, vector = (
        net.input(noise(2, 4, 6, 6, dtype="f8")),
        noise(4, 4, 3, 3, dtype="f8"),
        noise(6, dtype="f8"),
    )
    made = [
        getattr(net, op)(x)
        for op in ("Exp", "Tanh", "Sigmoid", "Sin", "Softmax", "LogSoftmax", "Softplus")
    ]
    made += [net.Conv(x, w, vector[:4], pads=[1] * 4), net.ConvTranspose(x, w, strides=[2, 2])]
    made += [net.MatMul(x, noise(6, 3, dtype="f8")), net.ReduceMean(x, [1]), net.ReduceL2(x)]
    made += [
        getattr(net, op)(x, kernel_shape=[3, 3], pads=[1] * 4) for op in ("MaxPool", "AveragePool")
    ]
    made += [net.InstanceNormalization(x, vector[:4], vector[2:]), net.Clip(x, np.array(1e-300))]
    like_onnx(net, *made, tolerance=1e-12)


WINDOWS = [
    {},
    {"strides": [2, 1, 2], "pads": [1, 0, 1, 0, 1, 1]},
    {"dilations": [2, 1, 1], "pads": [1] * 6},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("group", [1, 2, 6])
def test_3d_convolutions_are_cached_layers(target, window, group):
    net = Net()
    x, w = net.input(noise(2, 6, 5, 6, 7)), noise(6, 6 // group, 3, 2, 3)
    y = net.Conv(x, w, noise(6), group=group, **window)
    summed = net.Relu(net.Add(net.Conv(x, w * 2, group=group, **window), y))
    net.check_cached(summed, net.ConvTranspose(x, w, noise(6), group=group, **window), layers=3)


@pytest.mark.parametrize("window", WINDOWS)
def test_3d_pools_and_weights_that_arrive_with_the_run(window):
    net, pool = Net(), {"kernel_shape": [3, 2, 3], **window}
    x, w = net.input(noise(2, 4, 5, 6, 7)), net.input(noise(4, 2, 3, 2, 3))
    made = [net.AveragePool(x, **pool, count_include_pad=n, ceil_mode=n) for n in (0, 1)]
    made += [each for n in (0, 1) for each in net.MaxPool(x, **pool, storage_order=n, outputs=2)]
    net.check_cached(*made, net.LpPool(x, **pool, p=3), layers=0)
    net.check(net.Conv(x, w, group=2, **window), net.ConvTranspose(x, w, group=2, **window))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(mode, padding):
    net, options = Net(20), {"mode": mode, "padding_mode": padding}
    x, grid = net.input(noise(2, 19, 5, 7)), net.input(noise(2, 6, 3, 2))
    net.check_cached(
        *(net.GridSample(x, grid, align_corners=n, **options) for n in (0, 1)), layers=0
    )


def test_a_grid_that_is_not_finite_reads_nothing_outside():
    net = Net(20)
    grid = net.input(np.float32([[[[np.nan, 0], [np.inf, -np.inf], [1e30, 0], [0, 0]]]]))
    y = net.run(net.GridSample(net.input(np.ones((1, 1, 3, 3), "f4")), grid))
    assert y.ravel().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing(mode):
    net = Net()
    x, options = net.input(noise(2, 3, 23, 31)), {"mode": mode, "antialias": 1}
    sizes = [[2, 3, 5, 9], [2, 3, 40, 4]]
    net.check_cached(
        *(net.Resize(x, "", "", n, **options, exclude_outside=int(mode == "cubic")) for n in sizes),
        layers=0,
    )


@pytest.mark.parametrize(
    ("equation", "shapes", "layers"),
    [
        ("bsd,hde->bhse", [(2, 5, 4), (3, 4, 6)], 1),
        ("...hd,hde", [(2, 5, 3, 4), (3, 4, 6)], 1),
        ("bhqd,hkd->bhqk", [(2, 3, 5, 4), (3, 6, 4)], 0),
        ("iij,jk,lk->l", [(3, 3, 4), (4, 5), (2, 5)], 0),
        ("...ij,...jk->...ki", [(2, 1, 3, 4), (1, 5, 4, 2)], 0),
        ("i,j", [(3,), (4,)], 0),
    ],
)
def test_einsum(equation, shapes, layers):
    net, (x, *others) = Net(), [noise(*shape) for shape in shapes]
    model = pw.Model(net.file(y := net.Einsum(net.input(x), *others, equation=equation)))
    np.testing.assert_allclose(model.run(net.feeds)[y], np.einsum(equation, x, *others), atol=1e-5)
    assert len(model.entries) == layers


@pytest.mark.parametrize(
    ("op", "indices", "updates"),
    [
        ("Gather", [0, 3], None),
        ("GatherElements", [[0, -4]], None),
        ("GatherND", [[0, 3]], None),  # As a flat index, this would be inside.
        ("GatherND", [[1, -4]], None),
        ("ScatterElements", [[3]], [[1]]),
        ("ScatterND", [[2**62, 0]], [1]),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_an_index_out_of_range_is_an_error(op, indices, updates, constant):
    net = Net()
    inputs = [noise(3, 3), np.int64(indices), *[np.float32(updates)] * bool(updates)]
    with pytest.raises(pw.InvalidParameter, match=f"{op} node 'n0': .*is outside"):
        net.run(getattr(net, op)(*(inputs if constant else map(net.input, inputs))))


def test_a_sequence_built_in_a_loop():
    """As PyTorch exports repeat_interleave."""
    net = Net()
    rows, counts = net.SplitToSequence(net.input(noise(3, 2))), net.input([2, 0, 3])

    def turn(number, going, built):
        shape = net.Concat(net.Unsqueeze(net.Gather(counts, number), [0]), [2], axis=0)
        return going, net.SequenceInsert(built, net.Expand(net.SequenceAt(rows, number), shape))

    body = net.body([("i8", 0), ("?", 0), ("f4", 0)], turn)
    body.input[2].type.Clear()
    built = net.Loop(net.SequenceLength(rows), True, net.SequenceEmpty(), body=body)
    y = net.run(net.ConcatFromSequence(built, axis=0))
    np.testing.assert_array_equal(y, noise(3, 2).repeat([2, 0, 3], 0))


def test_random_numbers():
    net = Net()
    x = net.input(np.zeros((200, 200), "f4"))
    made = [
        net.RandomNormalLike(x, mean=3.0, scale=2.0),
        net.RandomNormalLike(x, mean=3.0, scale=2.0),
    ]
    made += [net.RandomUniform(shape=[40_000], low=-1.0, high=3.0, seed=5.0)]
    made += [net.Multinomial(np.log(np.float32([[1, 3]])), sample_size=40_000, seed=1.0)]
    model = pw.Model(net.file(*made))
    (normal, other, uniform, classes), again = (
        list(model.run(net.feeds).values()) for _ in range(2)
    )
    assert [normal.mean(), normal.std()] == pytest.approx([3, 2], abs=0.1)
    assert [uniform.min(), uniform.max(), classes.mean()] == pytest.approx([-1, 3, 0.75], abs=0.02)
    assert (normal != other).any() and (normal != again[0]).any() and (uniform == again[2]).all()


def test_the_rare_path_is_reported_and_stays_within_its_region(tmp_path):
    net = Net()
    x = net.input(noise(4, 5))
    y = net.Relu(net.Atan(net.Reshape(x, net.Unsqueeze(net.Size(x), [0]))))
    (path := tmp_path / "net.onnx").write_bytes(net.file(y))
    model = pw.Model(path)
    assert model.rare_path == inspect([path]).files[0].rare_path == ("Atan node 'n3'",)
    assert len(model.plan(net.feeds).segments) == 2
    assert_agree(model.run(net.feeds), reference(path, net.feeds), 1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda net, n: net.RandomNormalLike(net.Expand(1.0, net.Unsqueeze(n, [0]))),
        lambda net, n: net.DFT(noise(1, 4, 1), n),
        lambda net, n: net.OneHot([1], n, [0.0, 1.0]),
        lambda net, n: net.MelWeightMatrix(n, 16, 8000, 0.0, 4000.0),
        lambda net, n: net.HannWindow(n),
        lambda net, n: net.Det(net.Expand(1.0, net.Expand(net.Div(n, 2**20), [2]))),
        lambda net, n: net.RoiAlign(
            noise(1, 1, 4, 4),
            net.Mul(net.Cast(n, to=TensorProto.FLOAT), np.float32([[0, 0, 1, 1]])),
            [0],
        ),
    ],
)
def test_the_rare_path_is_charged_before_it_runs(build):
    net = Net()
    model = pw.Model(net.file(build(net, net.input(2**36))))
    with pytest.raises(pw.TooLarge):
        model.run(net.feeds, budget=pw.Budget(1 << 28, 1 << 36))
