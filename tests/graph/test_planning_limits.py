"""Planning is charged to a run's budget."""

import numpy as np
import pytest

import packwell as pw
from packwell.operators.process import planned_runs
from tests.graph import costly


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
