"""Finds, from the masks alone, the keys that get a weight of exactly 0.

It takes a product of a query and a key to lie within 1e20 of zero. A key is dead for a query if its
modified score must then be below -1e30, while another key's is above -1e25. So a row that is masked
all over keeps every key, as does a mask of -10,000.
"""

from math import prod

from packwell_kernels.attention.scores import Modifier, ScoreFormula
from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32, I32, Type
from packwell_kernels.codegen.values import Value
from packwell_kernels.elementwise.formulas import operand_pointers, widen
from packwell_kernels.elementwise.loop_nest import Axis, LoopNest, iterations, job_words
from packwell_kernels.runtime.program import Field, Step, task_count
from packwell_kernels.runtime.symbols import is_static
from packwell_kernels.targets import Target

_LARGEST_PRODUCT, _DEAD, _ALIVE = 1e20, -1e30, -1e25


def summarized_queries(modifier: Modifier) -> int:
    """One stands for all, if no mask depends on the query."""
    return _distinct(modifier, -2)


def summary_step(target: Target, modifier: Modifier, threads: int) -> Step:
    """Plan a step on the masks and two dense int32 results, each with a row for each batch entry.

    The first says for each key whether any head and query needs it. The second gives each of
    `summarized_queries` the end of the keys that it needs, and then a bit for each mask that
    differs by query.
    """
    shape, queries = modifier.masks[0].shape, summarized_queries(modifier)
    sizes = [shape[0], *(_distinct(modifier, axis) for axis in range(1, len(shape) - 1))]
    axes = [
        Axis(size, (*(mask.strides[axis] for mask in modifier.masks), int(axis == len(shape) - 2)))
        for axis, size in enumerate(sizes)
    ]
    nest = LoopNest.over(axes[::-1], 0, 1)._replace(tasks=shape[0])
    job: list[Field] = [*nest, queries, shape[-1], modifier.numbers, *modifier.strides]
    shared = task_count(2 * prod(sizes) * shape[-1], shape[0], threads) > 1
    return Step(_summarize(target, modifier.formula).address, job, shape[0], shared=shared)


def _distinct(modifier: Modifier, axis: int) -> int:
    strides = [mask.strides[axis] for mask in modifier.masks]
    return 1 if is_static(*strides) and not any(strides) else modifier.masks[0].shape[axis]


@generated
def _summarize(code: FunctionBuilder, formula: ScoreFormula) -> None:
    dtypes, entry, lanes = formula.mask_types, code.arguments[2], code.target.lanes
    queries, keys, numbers, *strides = job_words(code, 3 + 2 * len(dtypes))
    pitches, steps, masks = strides[::2], strides[1::2], operand_pointers(code, dtypes)
    needed = code.operand(len(dtypes), I32) + entry * keys
    ends = code.operand(len(dtypes) + 1, I32) + entry * (queries + 1)
    for first, count in ((needed, keys), (ends, queries + 1)):
        with code.loop(count) as n:
            first[n] = code.constant(I32, 0)

    with iterations(code, len(dtypes) + 1) as (*offsets, query):
        rows = [mask + offset for mask, offset in zip(masks, offsets, strict=True)]
        alive, end, varying = (Variable(code.constant(I32 * lanes, 0)) for _ in range(3))

        def visit(key: Value, width: int) -> None:
            values = []
            for bit, (row, pitch, step) in enumerate(zip(rows, pitches, steps, strict=True)):
                own, top = (Variable(at.load().splat(width)) for at in (row, row + -query * pitch))
                with code.when(step.differs(0)):
                    own.value = (row + key).load(width)
                    top.value = (row + (key - query * pitch)).load(width)
                bits = Type("u", row.element.bits)
                varying.value |= own.value.view(bits).differs(top.value.view(bits)).to(I32) << bit
                values.append(widen(own.value, dtypes[bit], F32))
            bounds = (code.constant(F32 * width, sign * _LARGEST_PRODUCT) for sign in (-1, 1))
            low, high = (formula.apply(bound, values, numbers) for bound in bounds)
            counts = ~((low < _DEAD) & (high < _DEAD))
            alive.value |= ((low > _ALIVE) & (high > _ALIVE)).to(I32)
            after = code.constant(I32 * width, range(1, width + 1)) + key.to(I32)
            end.value = end.value.maximum(counts.select(after, 0))
            needed[key] = (needed + key).load(width) | counts.to(I32)

        code.for_each_vector(keys, lanes, visit)
        ends[query] = ends[query].maximum(end.value.reduced(Value.maximum))
        ends[queries] |= varying.value.reduced(Value.__or__)
        with code.when(alive.value.reduced(Value.__or__).equals(0)):
            ends[query] = keys.to(I32)
            with code.loop(keys) as n:
                needed[n] = code.constant(I32, 1)
