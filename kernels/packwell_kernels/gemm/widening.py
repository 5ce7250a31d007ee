"""Converts a panel of 16-bit weights to f32 once, so that many rows need not each convert it."""

from functools import partial

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32
from packwell_kernels.codegen.values import Value
from packwell_kernels.datatypes import DataType
from packwell_kernels.gemm.microkernel import GemmArguments

FEWEST_ROWS = 36  # Below that, converting in the micro-kernel costs less than storing the panel.
LARGEST_BYTES = 512 * 1024  # of a widened panel, which must stay in L2


@partial(generated, arity=3)
def widen_panel(code: FunctionBuilder, dtype: DataType) -> None:
    """Write the panel of a `GemmArguments`, of so many columns and runs, to its workspace."""
    address, columns, runs = code.arguments
    job, lanes = code.record(GemmArguments[Value], address), code.target.lanes
    biases, result = job.panel.pointer(F32), job.workspace.pointer(F32)
    with code.loop(columns, step=lanes) as n:
        result[n] = (biases + n).load(lanes)
    weights = (biases + columns).view(dtype.stored)
    with code.loop(runs * job.steps * columns, step=lanes) as n:
        result[columns + n] = dtype.load(weights + n, lanes)
