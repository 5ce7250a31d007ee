"""The kernels of dynamic quantization: one finds a tensor's range, the next maps it to uint8."""

from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.math_functions import clamp, round_to_integer
from packwell_kernels.codegen.types import F32, U8
from packwell_kernels.codegen.values import Value
from packwell_kernels.runtime.program import Step, Word, task_count
from packwell_kernels.runtime.symbols import maximum
from packwell_kernels.targets import Target

_CHAINS = 4  # independent vectors, which hide a comparison's latency


class _Job(NamedTuple, Generic[Word]):
    elements: Word
    tasks: Word


def range_parts(target: Target, count: int, threads: int) -> int:
    """How many tasks share `count` elements. Each leaves two f32 for `quantization_steps`."""
    return task_count(16 * count // target.lanes, maximum(count, 1), threads)


def quantization_steps(target: Target, count: int, parts: int) -> list[Step]:
    """Plan steps on dense f32 values, the parts' ranges, the result, its scale and zero point."""
    return [Step(each(target).address, _Job(count, parts), parts) for each in (_range, _quantize)]


def _share(code: FunctionBuilder) -> tuple[Value, Value]:
    """The first element of this task, and their count."""
    job, task = code.record(_Job[Value], code.arguments[0]), code.arguments[2]
    first = job.elements * task // job.tasks
    return first, job.elements * (task + 1) // job.tasks - first


@generated
def _range(code: FunctionBuilder) -> None:
    (first, count), lanes = _share(code), _CHAINS * code.target.lanes
    source, ranges = code.operand(0, F32) + first, code.operand(1, F32) + 2 * code.arguments[2]
    low, high = (Variable(code.constant(F32 * lanes, 0)) for _ in range(2))

    def include(start: Value, width: int) -> None:
        x = (source + start).load(width)
        low.value, high.value = low.value.minimum(x), high.value.maximum(x)

    code.for_each_vector(count, lanes, include)
    ranges[0], ranges[1] = low.value.reduced(Value.minimum), high.value.reduced(Value.maximum)


@generated
def _quantize(code: FunctionBuilder) -> None:
    job, ranges = code.record(_Job[Value], code.arguments[0]), code.operand(1, F32)
    low, high = (Variable(code.constant(F32, 0)) for _ in range(2))
    with code.loop(2 * job.tasks, step=2) as n:
        low.value, high.value = low.value.minimum(ranges[n]), high.value.maximum(ranges[n + 1])
    scale = high.value.equals(low.value).select(1, (high.value - low.value) / 255)
    zero_point = round_to_integer(clamp(-low.value / scale, 0, 255))
    with code.when(code.arguments[2].equals(0)):
        code.operand(3, F32)[0], code.operand(4, U8)[0] = scale, zero_point.to(U8)
    first, count = _share(code)
    source, result = code.operand(0, F32) + first, code.operand(2, U8) + first

    def convert(start: Value, width: int) -> None:
        steps = round_to_integer((source + start).load(width) / scale)
        result[start] = clamp(steps + zero_point, 0, 255).to(U8)

    code.for_each_vector(count, code.target.lanes, convert)
