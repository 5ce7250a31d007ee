"""Planning is charged to a run's budget."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import packwell as pw
from packwell.operators.process import planned_runs
from tests.graph import costly
from tests.graph.models import Net, assert_agree, noise, reference


def turns(count):
    return {"turns": np.int64(count), "x": np.float32([1, 2, 3])}


def test_a_run_makes_no_more_plans_than_its_budget_allows():
    model = pw.Model(costly.changing_slices(), pool=pw.ThreadPool(1))
    model.run(turns(0), budget=pw.Budget(plans=0))
    before = planned_runs["planned"]
    with pytest.raises(pw.TooLarge, match="plans"):
        model.run(turns(3), budget=pw.Budget(plans=0))
    assert planned_runs["planned"] == before
    (expected,) = model.run(turns(3), budget=pw.Budget(plans=3)).values()
    (again,) = model.run(turns(3), budget=pw.Budget(plans=0)).values()
    assert again.tolist() == expected.tolist() == [46, 47, 48]
    with pytest.raises(pw.TooLarge, match="plans"):
        model.run(turns(6), budget=pw.Budget(plans=2))


def test_an_operator_is_set_up_without_planning_only_once_it_has_a_plan():
    pooling, no_planning = pw.MaxPooling2D(2), pw.Budget(plans=0)
    with pytest.raises(pw.TooLarge, match="plans"):
        pooling.setup((1, 8, 8, 4), budget=no_planning)
    pooling.setup((1, 8, 8, 4))
    assert pooling.setup((1, 12, 10, 4), budget=no_planning).output_shape == (1, 6, 5, 4)


def test_a_loop_that_needs_a_plan_for_each_turn_is_refused():
    model = pw.Model(costly.changing_slices())
    with pytest.raises(pw.TooLarge, match=r"Loop node.*needed \d\d plans.*replanning"):
        model.run(turns(999_999), budget=pw.Budget(replanning=10_000))


@pytest.mark.breadth
def test_by_default_it_is_refused_after_a_few_seconds_of_planning():
    with pytest.raises(pw.TooLarge, match="replanning"):
        pw.Model(costly.changing_slices()).run(turns(3000))


def test_a_larger_body_gets_fewer_plans():
    model = pw.Model(costly.changing_slices(extra_nodes=20))
    with pytest.raises(pw.TooLarge, match=r"needed 1\d plans"):
        model.run(turns(999_999), budget=pw.Budget(replanning=10_000))


def test_many_regions_branches_and_shapes_are_no_replanning():
    net = Net()

    def turn(number, go, x):
        for _ in range(10):
            twice, same = (net.body([], lambda f=f, x=x: [f(x, x)]) for f in (net.Add, net.Max))
            x = net.If(net.Less(net.ReduceSum(x), 50.0), then_branch=twice, else_branch=same)
        return [go, net.Concat(x, np.float32([1]), axis=0)]

    body = net.body([*costly.TURN, ("f4", 1)], turn)
    file = net.file(net.Loop(np.int64(100), "", net.input(np.float32([])), body=body))
    outputs = pw.Model(file).run(net.feeds, budget=pw.Budget(replanning=0))
    assert_agree(outputs, reference(file, net.feeds), 0)


def test_a_convolution_of_computed_weights_plans_in_every_run():
    net = Net()
    model = pw.Model(net.file(net.Conv(net.input(noise(1, 2, 5, 5)), net.input(noise(3, 2, 1, 1)))))
    model.run(net.feeds)
    model.run(net.feeds, budget=pw.Budget(plans=1))
    with pytest.raises(pw.TooLarge, match="plans"):
        model.run(net.feeds, budget=pw.Budget(plans=0))


def test_the_many_regions_of_a_turn_count_as_work():
    feeds, budget = {"turns": np.int64(100), "x": np.float32([0])}, pw.Budget(multiply_adds=10**7)
    (y,) = pw.Model(costly.counting_loop()).run(feeds, budget=budget).values()
    assert y.tolist() == [100]
    with pytest.raises(pw.TooLarge, match="multiply-adds"):
        pw.Model(costly.counting_loop(regions=30)).run(feeds, budget=budget)


def test_the_many_steps_of_a_native_loop_count_as_work():
    net = Net()

    def turn(state, x):
        for _ in range(100):
            state = net.ReduceSum(net.Concat(state, x, axis=0))
        return [state]

    body = net.body([("f4", 1)] * 2, turn)
    x = net.input(np.zeros((1000, 1), np.float32))
    model = pw.Model(net.file(net.Scan(np.float32([0]), x, body=body, num_scan_inputs=1)))
    with pytest.raises(pw.TooLarge, match="multiply-adds"):
        model.run(net.feeds, budget=pw.Budget(multiply_adds=10**7))


def test_what_the_plans_of_many_regions_keep_counts_together():
    feeds, budget = {"x": np.float32([1]), "length": np.float16(60_000)}, pw.Budget(4 << 20)
    pw.Model(costly.folding_regions(2)).run(feeds, budget=budget)
    with pytest.raises(pw.TooLarge, match="bytes"):
        pw.Model(costly.folding_regions(30)).run(feeds, budget=budget)


def test_a_run_that_may_not_plan_imports_nothing(monkeypatch):
    net = Net()
    proto = net.proto(net.Add(net.input(np.float32([1]), "x"), np.float32([2])))
    proto.graph.input.append(helper.make_tensor_value_info("c0", TensorProto.FLOAT, [1]))
    model = pw.Model(proto.SerializeToString())
    monkeypatch.delattr("packwell.formats.onnx.importer.Importer")
    with pytest.raises(pw.TooLarge, match="plans"):
        model.run({"x": np.float32([1]), "c0": np.float32([5])}, budget=pw.Budget(plans=0))
