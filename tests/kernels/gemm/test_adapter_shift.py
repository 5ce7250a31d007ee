"""The shift of each row by its adapter, against NumPy and beside guard pages."""

from itertools import accumulate

import numpy as np
import pytest

from packwell.operators import find_target
from packwell_kernels.gemm.adapter_shift import adapter_shift_step
from packwell_kernels.gemm.adapter_table import Group, adapter_table
from packwell_kernels.runtime.program import Location, address_of
from packwell_kernels.runtime.reshape import program_of
from tests.graph.models import noise
from tests.kernels.gemm.test_low_rank import SLOT, Adapter
from tests.support.guard import guarded, poisoned, run_with_guarded_scratch


@pytest.mark.parametrize("width", [1, 7, 16, 37])
@pytest.mark.parametrize("rows_each", [(1, 5, 2, 9), (1, 1, 1, 1), (3, 3, 3, 3)])
def test_each_row_gets_its_own_shift(width, rows_each, target):
    first, second = (Adapter(0, width, 0, is_affine=True, seed=seed) for seed in (0, 9))
    adapters = first, None, Adapter(4, width, 2), second
    addresses = [address_of(each.terms) if each else 0 for each in adapters]
    starts = [0, *accumulate((1, 5, 2, 9))]
    table = adapter_table(list(map(Group, starts, range(4), addresses)), starts[-1], 4)
    x = noise(sum(rows_each), width)
    arrays = list(map(guarded, (x, poisoned(x.shape, np.float32), table)))
    step = adapter_shift_step(find_target(), SLOT, *x.shape)
    run_with_guarded_scratch(program_of([(step, list(map(Location, range(3))))]), arrays)
    shifts = np.float32([first.affine[1], *np.zeros((2, width)), second.affine[1]])
    np.testing.assert_array_equal(arrays[1], x + shifts.repeat(rows_each, 0))
