"""The geometries of XNNPACK's deconvolution tests, where that file is at hand."""

import csv

import pytest

from tests.operators.checks import TYPES
from tests.operators.problems import Problem
from tests.support.paths import SHARED

pytestmark = pytest.mark.breadth

GRID = SHARED / "cases/deconvolution-grid.csv"


def problem_of(number, row):
    def fields(*names):
        return tuple(int(row[name]) for name in names)

    first = fields("batch", "height", "width")
    following = fields("next_batch", "next_height", "next_width")
    second = tuple(new or old for new, old in zip(following, first, strict=True))
    return Problem(
        transposed=True,
        shapes=(first, second) if any(following) else (first,),
        group_in=int(row["group_in"]),
        group_out=int(row["group_out"]),
        kernel=fields("kernel_h", "kernel_w"),
        stride=fields("stride_h", "stride_w"),
        dilation=fields("dilation_h", "dilation_w"),
        padding=fields("pad_top", "pad_right", "pad_bottom", "pad_left"),
        groups=int(row["groups"]),
        adjustment=fields("adjust_h", "adjust_w"),
        input_pixel_stride=int(row["input_pixel_stride"]) or None,
        output_pixel_stride=int(row["output_pixel_stride"]) or None,
        clamp=fields("qmin", "qmax"),
        bias=row["bias"] == "1",
        seed=number,
    )


@pytest.mark.skipif(not GRID.exists(), reason="the grid of geometries is not beside the checkout")
@pytest.mark.parametrize("dtype", TYPES)
def test_every_row(target, dtype, pools):
    rows = list(csv.DictReader(GRID.read_text().splitlines()))
    assert len(rows) == 649
    # A lowered target is slow, and has only its tiles to prove.
    for number, row in list(enumerate(rows))[:: 5 if target.endswith("lowered") else 1]:
        problem = problem_of(number, row)
        try:
            problem.check(dtype, pools)
        except AssertionError as error:
            raise AssertionError(problem) from error
