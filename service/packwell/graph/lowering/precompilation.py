"""Compiles at load every kernel that a node can need, by lowering it on a made-up input.

No kernel's code depends on a size, so one input does for all shapes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from packwell.errors import Error
from packwell.graph.ir import Node, Value
from packwell.graph.lowering.builder import FLOAT32, MAX_RANK
from packwell.graph.lowering.filters import add_residual
from packwell.graph.lowering.operations import lower, planned_inputs
from packwell.graph.lowering.recorder import NativeAction, Recorder
from packwell.graph.lowering.views import Shape, View
from packwell.graph.lowering.windows import Windows
from packwell.operators.budget import Budget, Meter
from packwell_kernels.elementwise import copy_kernel, gather_kernel
from packwell_kernels.runtime.symbols import Trace
from packwell_kernels.runtime.thread_pool import ThreadPool
from packwell_kernels.targets import Target

_GATHERS = ("Gather", "Pad", "Resize", "Tile")
_ONLY_MOVE = """Concat Conv ConvTranspose DepthToSpace Expand Flatten Gather Pad Range Reshape Shape
    Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze"""


def precompile(nodes: Iterable[Node], target: Target, pool: ThreadPool) -> None:
    """For a target that this CPU lacks, the code only goes to the code cache."""
    seen, kernels = set(), {copy_kernel(target, FLOAT32)}
    for node in nodes:
        kernels |= {copy_kernel(target, value.dtype) for value in (*node.operands, *node.outputs)}
        if node.op in _GATHERS:
            kernels |= {gather_kernel(target, node.output.dtype), gather_kernel(target, FLOAT32)}
        if node.op == "Layer":
            kernels.update(node.attributes["layer"].kernels)
        if node.op not in _ONLY_MOVE.split() and (kind := _kind(node)) not in seen:
            seen.add(kind)
            with Trace([1]) as trace:
                _compile(Recorder(Meter(Budget()), target, pool), node, trace.inputs[0])
    for kernel in kernels:
        _ = kernel.address


def _kind(node: Node) -> str:
    """Nodes of one kind need the same kernels."""
    attributes: Any = node.attributes
    if node.op == "Layer":
        stages = attributes["layer"].stages if node.input(1) else ()
        attributes = [(name, [np.size(each) for each in constants]) for name, constants in stages]
    return repr((node.op, attributes, [v and (v.dtype, _is_number(v)) for v in node.inputs]))


def _compile(b: Recorder, node: Node, free: Any) -> None:
    if node.op != "Layer":
        # The examples have their own axes.
        kept = {name: each for name, each in node.attributes.items() if not name.endswith("axes")}
        node = replace(node, attributes=kept)
        for inputs in _examples(node, free):
            with suppress(Error):  # Then no input can run it, and the run will say why.
                lower(b, node, inputs)
    elif node.input(1):
        layer, given = node.attributes["layer"], [_example(value, ()) for value in node.operands]
        add_residual(b, layer, *given)
    for action in b.finish():
        if isinstance(action, NativeAction):
            action.steps()


def _examples(node: Node, free: int) -> Iterator[Sequence[View | None]]:
    """Inputs that between them need every kernel. `free` stands for any number of channels."""
    x, *others = node.operands
    if node.op in ("AveragePool", "MaxPool"):
        names = node.attributes.keys() & Windows.__dataclass_fields__
        windows = Windows(**{name: node.attributes[name] for name in names})
        yield [_example(x, (1, free, *(window.extent for window in windows.axes)))]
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


def _example(value: Value, shape: Shape) -> View:
    if value.data is not None and _is_number(value):
        return View.of_constant(value.data)
    return View.dense(shape, value.dtype)


def _is_number(value: Value) -> bool:
    return value.data is not None and value.data.size == 1
