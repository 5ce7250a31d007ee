"""Compiles at load every kernel that a node can need, by lowering it on example inputs.

No kernel's code depends on a size, so a few examples do for all shapes.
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
from packwell.graph.lowering.views import Shape, View, constant_view
from packwell.graph.operations.properties import planned_inputs
from packwell.graph.operations.windows import Windows
from packwell.operators.budget import Budget, Meter
from packwell_kernels.elementwise import copy_kernel, gather_kernel
from packwell_kernels.rows.selection import selection_kernel
from packwell_kernels.runtime.symbols import Trace
from packwell_kernels.runtime.thread_pool import ThreadPool
from packwell_kernels.targets import Target

_GATHERS = ("AveragePool", "Col2Im", "MaxPool", "Pad", "PadMask", "Resize", "Tile")
# These need no kernel but a copy or a gather, or compile their own when they run.
_NO_EXAMPLE = """Col2Im Concat Conv ConvInteger ConvTranspose DFT DepthToSpace Expand Flatten Frames
    If MelWeightMatrix MergeHeads MoveAxis Pad PadMask Random Range RepeatHeads Reshape Scan Shape
    Slice SpaceToDepth Split SplitHeads Squeeze Tile Transpose Unsqueeze"""
_EXAMPLE_SHAPES: dict[str, Sequence[Shape]] = {
    "Einsum": [(1, 1)] * 2,
    "GatherElements": [(1,)] * 2,
    "GatherND": [(1,)] * 2,
    "GridSample": [(1,) * 3] * 2,
    "GroupNormalization": [(1, 1), (1,), (1,)],
    "MatMulInteger": [(1, 1)] * 4,
    "RaggedAttention": [*[(1, 1, 1)] * 3, (2,), (1,), (1, 1, 1)],
    "ReduceSegments": [(1, 1), (1,), (1,)],
    "ScatterElements": [(1,)] * 3,
    "ScatterND": [(1,), (1,), ()],
}
_LONG_ROW = 64
# These attributes must fit the examples' shapes, and choose no kernel.
_EXAMPLE_ATTRIBUTES = {
    "axis": 0,
    "batch_dims": 0,
    "block_size": 0,
    "num_groups": 1,
    "offset_group": 1,
}


def precompile(nodes: Iterable[Node], target: Target, pool: ThreadPool) -> None:
    """Compile the kernels of these nodes. For a target that this CPU lacks, only cache the code."""
    seen = set()
    kernels = {copy_kernel(target, FLOAT32)}
    for node in nodes:
        kernels |= {copy_kernel(target, value.dtype) for value in (*node.operands, *node.outputs)}
        if _gathers(node):
            kernels |= {
                gather_kernel(target, t) for t in (FLOAT32, *(v.dtype for v in node.operands))
            }
        if node.op == "Attention":
            kernels.add(selection_kernel(target))
        if node.op == "Layer":
            kernels.update(node.attributes["layer"].kernels())
        if node.op not in _NO_EXAMPLE.split() and (key := _kernel_key(node)) not in seen:
            seen.add(key)
            with Trace([1]) as trace:
                _compile(Recorder(Meter(Budget()), target, pool), node, trace.inputs[0])
    for kernel in kernels:
        _ = kernel.address  # Asking for it compiles the kernel.


def _gathers(node: Node) -> bool:
    """Return whether a node may need the gather kernel."""
    windows = node.attributes["layer"].windows if node.op == "Layer" else None
    is_deep = windows and len(windows.kernel_shape) == 3
    return bool(node.op in _GATHERS or is_deep or node.attributes.get("block_size"))


def _kernel_key(node: Node) -> str:
    """Return a text that is equal for nodes that need the same kernels."""
    attributes: Any = node.attributes
    if node.op == "Layer":
        stages = attributes["layer"].stages if node.input(1) else ()
        attributes = [name for name, _ in stages]
    elif "tables" in attributes:
        attributes = attributes | {"tables": [position for position, _ in attributes["tables"]]}
    return repr((node.op, attributes, [v and (v.dtype, v.is_one_number) for v in node.inputs]))


def _compile(b: Recorder, node: Node, free: Any) -> None:
    """Lower a node on its examples and plan the steps, which compiles their kernels."""
    if node.op != "Layer":
        example_node = replace(node, attributes=_example_attributes(node))
        with suppress(Error):  # Then no input can run it, and the run will say why.
            for inputs in _examples(example_node, free):
                lower(b, example_node, inputs)
    elif node.input(1):  # A residual that broadcasts the layer's output needs a Map.
        residual = _example(node.operands[1], ())
        add_residual(b, node.attributes["layer"], View.dense((), node.output.dtype), residual)
    for action in b.actions:
        if isinstance(action, NativeAction):
            action.steps()
    b.finish()


def _example_attributes(node: Node) -> dict[str, Any]:
    """Return the node's attributes, changed where they would not fit its examples' shapes."""
    attributes = {
        name: _EXAMPLE_ATTRIBUTES.get(name, value)
        for name, value in node.attributes.items()
        if not name.endswith("axes")
    }
    if node.op in ("Attention", "RowMap"):
        attributes["axis"] = -1
    if node.op == "Einsum":
        attributes["equation"] = "ab,bc->c"
    return attributes


def _examples(node: Node, free: int) -> Iterator[Sequence[View | None]]:
    """Yield inputs that between them need every kernel. `free` is a symbol for the channels."""
    x, *others = node.operands
    if node.op in _EXAMPLE_SHAPES:
        inputs = [x, x] if node.op == "Einsum" else node.inputs
        yield _examples_of(inputs, _EXAMPLE_SHAPES[node.op])
    elif node.op == "RowMap":  # long rows for the row kernel, and short ones for separate steps
        tables = [position for position, _ in node.attributes.get("tables", ())]
        count = len(node.inputs) - len(tables)
        for length in (_LONG_ROW, 2):
            shapes = [(2, length) if n in tables else (length,) for n in range(count)]
            indices = [View.dense((2,), value.dtype) for value in node.operands[count:]]
            yield [*_examples_of(node.inputs, shapes), *indices]
    elif node.op == "Attention":  # A vector of values, or no keys, takes separate steps.
        planned = planned_inputs(node)
        for values_shape in ((2, 1), (2,), (0, 1)):
            keys = values_shape[0]
            scores_shape = View.of(np.array([1, keys]))
            masks = [scores_shape if v in planned else _example(v, (1,)) for v in node.operands[3:]]
            yield [*_examples_of(node.inputs, [(1, 1), (1, keys), values_shape]), *masks]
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
    """Return a tensor of this shape to stand for a value. A constant number stays one."""
    if value.data is not None and value.is_one_number:
        return constant_view(value.data.reshape([1] * len(shape)))
    return View.dense(shape, value.dtype)
