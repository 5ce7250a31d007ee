"""A node of constants that cannot be computed fails only the runs that reach it."""

import numpy as np
import pytest

import packwell as pw
from tests.graph.costly import TURN
from tests.graph.models import Net

TABLE, BUDGET = np.float32([1, 2, 3]), pw.Budget(1 << 30)


def ints(*numbers):
    return np.array(numbers, np.int64)


FAILURES = {
    "Gather": lambda n: n.Gather(TABLE, ints(7)),
    "GatherElements": lambda n: n.GatherElements(TABLE, ints(-4)),
    "GatherND": lambda n: n.GatherND(TABLE, ints([3])),
    "ScatterND": lambda n: n.ScatterND(TABLE, ints([3]), np.float32([1])),
    "Reshape": lambda n: n.Reshape(TABLE, ints(2)),
    "Add": lambda n: n.Add(TABLE, np.float32([1, 2])),
    "Concat": lambda n: n.Concat(TABLE, TABLE[None], axis=0),
    "Squeeze": lambda n: n.Squeeze(TABLE, ints(0)),
    "Unsqueeze": lambda n: n.Unsqueeze(TABLE, ints(5)),
    "Slice": lambda n: n.Slice(TABLE, ints(0), ints(2), ints(0), ints(0)),
    "Split": lambda n: n.Split(TABLE, ints(2, 2), outputs=2)[1],
    "Range": lambda n: n.Range(0.0, 1.0, 0.0),
    "Tile": lambda n: n.Tile(TABLE, ints(-1)),
    "Pad": lambda n: n.Pad(TABLE, ints(1)),
    "ReduceSum": lambda n: n.ReduceSum(TABLE, ints(3)),
    "Transpose": lambda n: n.Transpose(TABLE, perm=[1, 0]),
    "MatMul": lambda n: n.MatMul(TABLE, np.ones((2, 2), np.float32)),
    "Gemm": lambda n: n.Gemm(TABLE[None], TABLE[None]),
    "Conv": lambda n: n.Conv(TABLE[None, None], TABLE[None, :, None]),
    "Resize": lambda n: n.Resize(TABLE, "", np.float32([-1])),
    "ConstantOfShape": lambda n: n.ConstantOfShape(ints(1 << 40)),
    "Expand": lambda n: n.Expand(TABLE, ints(1 << 30, 3)),
}


def branch(net, condition, taken, otherwise):
    bodies = (net.body([], lambda build=build: [build()]) for build in (taken, otherwise))
    return net.If(condition, then_branch=next(bodies), else_branch=next(bodies))


def if_on_data(net, x, risky):
    return branch(net, net.Greater(net.ReduceMax(x), 0.0), risky, lambda: x)


def if_on_size(net, x, risky):
    return branch(net, net.Greater(net.Size(x), np.int64(1)), risky, lambda: x)


def nested_if(net, x, risky):
    return if_on_size(net, x, lambda: if_on_data(net, x, risky))


def loop(net, x, risky):
    body = net.body([*TURN, ("f4", 1)], lambda number, go, carried: [go, risky()])
    return net.Loop(net.Sub(net.Size(x), np.int64(1)), "", x, body=body)


def check(failure, guard, limited=True):
    net = Net()
    x = net.input(np.float32([0]))
    y = guard(net, x, lambda: net.Add(x, net.ReduceSum(FAILURES[failure](net), keepdims=0)))
    model = pw.Model(net.file(y), limited=limited)
    assert model.run({x: np.float32([-5])}, budget=BUDGET)[y].tolist() == [-5]
    with pytest.raises((pw.InvalidParameter, pw.TooLarge), match=f"{failure} node"):
        model.run({x: np.float32([1, 1])}, budget=BUDGET)


@pytest.mark.parametrize("failure", FAILURES)
def test_any_node_may_fail_in_a_branch(failure):
    check(failure, if_on_size)


@pytest.mark.parametrize("guard", [if_on_data, nested_if, loop])
@pytest.mark.parametrize("failure", ["Gather", "Reshape"])
def test_any_kind_of_branch_may_hold_one(failure, guard):
    check(failure, guard)


def test_an_import_without_limits_leaves_a_vast_constant_too():
    check("ConstantOfShape", if_on_data, limited=False)


def test_outside_a_branch_it_fails_the_load():
    net = Net()
    with pytest.raises(pw.InvalidParameter, match="index 7 is outside"):
        pw.Model(net.file(net.Add(net.input(TABLE), FAILURES["Gather"](net))))
