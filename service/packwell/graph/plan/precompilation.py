"""Compiles at load every kernel that a node can need, by lowering it on a made-up input.

No kernel's code depends on a size, so one input does for all shapes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from packwell.errors import Error
from packwell.graph.ir import FLOAT32, Node, Value
from packwell.graph.lowering.actions import NativeAction
from packwell.graph.lowering.builder import MAX_RANK
from packwell.graph.lowering.dispatch import lower
from packwell.graph.lowering.ops.images.layers import add_residual
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import Shape, View
from packwell.graph.operations.properties import planned_inputs
from packwell.graph.operations.windows import Windows
from packwell.operators.budget import Budget, Meter
from packwell_kernels.elementwise import copy_kernel, gather_kernel
from packwell_kernels.rows.selection import selection_kernel
from packwell_kernels.runtime.symbols import Trace
from packwell_kernels.runtime.thread_pool import ThreadPool
from packwell_kernels.targets import Target

_GATHERS = ("AveragePool", "Col2Im", "MaxPool", "Pad", "PadMask", "Resize", "Tile")
_NO_EXAMPLE = """Col2Im Concat Conv ConvInteger ConvTranspose DFT DepthToSpace Expand Flatten Frames
    If MelWeightMatrix MergeHeads MoveAxis Pad PadMask Random Range RepeatHeads Reshape Scan Shape
    Slice SpaceToDepth Split SplitHeads Squeeze Tile Transpose Unsqueeze"""
_SHAPES: dict[str, Sequence[Shape]] = {
    "Einsum": [(1, 1)] * 2,
    "GatherElements": [(1,)] * 2,
    "GatherND": [(1,)] * 2,
    "GridSample": [(1,) * 3] * 2,
    "GroupNormalization": [(1, 1), (1,), (1,)],
    "MatMulInteger": [(1, 1)] * 4,
    "ScatterElements": [(1,)] * 3,
    "ScatterND": [(1,), (1,), ()],
}
_LONG_ROW = 64
# The examples have their own axes.
_REPLACED = {"axis": 0, "batch_dims": 0, "block_size": 0, "num_groups": 1, "offset_group": 1}


def precompile(nodes: Iterable[Node], target: Target, pool: ThreadPool) -> None:
    """For a target that this CPU lacks, the code only goes to the code cache."""
    seen, kernels = set(), {copy_kernel(target, FLOAT32)}
    for node in nodes:
        kernels |= {copy_kernel(target, value.dtype) for value in (*node.operands, *node.outputs)}
        if _gathers(node):
            kernels |= {
                gather_kernel(target, t) for t in (FLOAT32, *(v.dtype for v in node.operands))
            }
        if node.op == "Attention":
            kernels.add(selection_kernel(target))
        if node.op == "Layer":
            kernels.update(node.attributes["layer"].kernels)
        if node.op not in _NO_EXAMPLE.split() and (kind := _kind(node)) not in seen:
            seen.add(kind)
            with Trace([1]) as trace:
                _compile(Recorder(Meter(Budget()), target, pool), node, trace.inputs[0])
    for kernel in kernels:
        _ = kernel.address


def _gathers(node: Node) -> bool:
    windows = node.attributes["layer"].windows if node.op == "Layer" else None
    is_deep = windows and len(windows.kernel_shape) == 3
    return bool(node.op in _GATHERS or is_deep or node.attributes.get("block_size"))


def _kind(node: Node) -> str:
    """Nodes of one kind need the same kernels."""
    attributes: Any = node.attributes
    if node.op == "Layer":
        stages = attributes["layer"].stages if node.input(1) else ()
        attributes = [name for name, _ in stages]
    elif "tables" in attributes:
        attributes = attributes | {"tables": [position for position, _ in attributes["tables"]]}
    return repr((node.op, attributes, [v and (v.dtype, _is_number(v)) for v in node.inputs]))


def _compile(b: Recorder, node: Node, free: Any) -> None:
    if node.op != "Layer":
        kept = (each for each in node.attributes.items() if not each[0].endswith("axes"))
        node = replace(node, attributes={name: _REPLACED.get(name, each) for name, each in kept})
        if node.op in ("Attention", "RowMap"):
            node.attributes["axis"] = -1
        if node.op == "Einsum":
            node.attributes["equation"] = "ab,bc->c"
        with suppress(Error):  # Then no input can run it, and the run will say why.
            for inputs in _examples(node, free):
                lower(b, node, inputs)
    elif node.input(1):
        layer, given = node.attributes["layer"], _example(node.operands[1], ())
        add_residual(b, layer, View.dense((), node.output.dtype), given)
    for action in b.actions:
        if isinstance(action, NativeAction):
            action.steps()
    b.finish()


def _examples(node: Node, free: int) -> Iterator[Sequence[View | None]]:
    """Inputs that between them need every kernel. `free` stands for any number of channels."""
    x, *others = node.operands
    if node.op in _SHAPES:
        inputs = [x, x] if node.op == "Einsum" else node.inputs
        yield _examples_of(inputs, _SHAPES[node.op])
    elif node.op == "RowMap":  # long rows for the kernel, and short ones for the passes
        tables = [position for position, _ in node.attributes.get("tables", ())]
        for length in (_LONG_ROW, 2):
            shapes = [
                (2, length) if n in tables else (length,)
                for n in range(len(node.inputs) - len(tables))
            ]
            yield _examples_of(node.inputs, shapes) + [
                View.dense((2,), v.dtype) for v in node.operands[len(shapes) :]
            ]
    elif node.op == "Attention":  # the kernel, and for a vector of values or no keys the passes
        planned = planned_inputs(node)
        for values in ((2, 1), (2,), (0, 1)):
            shapes = [(1, 1), (1, keys := values[0]), values]
            level = View.of(np.array([1, keys]))
            yield _examples_of(node.inputs, shapes) + [
                level if v in planned else _example(v, (1,)) for v in node.operands[3:]
            ]
    elif node.op == "KeyMask":
        heads = [View.dense((1,) * 4, FLOAT32)] * 2
        yield from ([View.dense(shape, x.dtype), *heads] for shape in [(1,), (1, 1)])
    elif node.op == "Gather":
        yield [_example(x, (2,)), View.dense((2,), others[0].dtype)]
    elif node.op in ("AveragePool", "DeformableTaps", "MaxPool"):
        names = node.attributes.keys() & Windows.__dataclass_fields__
        windows = Windows(**{name: node.attributes[name] for name in names})
        shape = (1, free, *(window.extent for window in windows.axes))
        sizes = [out.size for out in windows.output_axes(shape)] if others else []
        offsets = (1, prod(windows.kernel_shape) * len(sizes), *sizes)
        yield _examples_of(node.inputs, [shape, offsets, ()])
    elif node.op == "MaxUnpool":
        side = 1 + sum(node.attributes.get("pads", ()))
        shape = (1, 1, *[side] * len(node.attributes["kernel_shape"]))
        yield [_example(x, shape), _example(others[0], shape)]
    elif node.op == "Resize":
        for scales in ([1, 1, 2, 2], [2, 2, 1, 1]):
            yield [_example(x, (1, free, 1, 1)), View.of(np.array(scales, FLOAT32))]
    else:
        planned = planned_inputs(node)
        rest = [_example(v, (1,)) if v and v not in planned else None for v in node.inputs[1:]]
        yield [_example(x, (1,) * MAX_RANK), *rest]


def _examples_of(values: Sequence[Value | None], shapes: Sequence[Shape]) -> list[View | None]:
    return [_example(v, shape) if v else None for v, shape in zip(values, shapes, strict=False)]


def _example(value: Value, shape: Shape) -> View:
    if value.data is not None and _is_number(value):
        return View.of_constant(value.data.reshape([1] * len(shape)))
    return View.dense(shape, value.dtype)


def _is_number(value: Value) -> bool:
    return value.is_one_number
