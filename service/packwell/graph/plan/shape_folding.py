"""Folds a plan's shape arithmetic, which works on small tensors whose elements are symbols."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from packwell.graph.ir import FLOAT32, Node
from packwell.graph.lowering.dispatch import lower
from packwell.graph.lowering.numpy.constant_folder import ConstantFolder
from packwell.graph.lowering.views import View, symbolic_view
from packwell.graph.operations.array_functions import exact_type
from packwell_kernels.elementwise import Formula, evaluate
from packwell_kernels.runtime.symbols import (
    Op,
    apply,
    both,
    ceil,
    clip,
    floor,
    hint,
    holds,
    is_static,
    maximum,
    minimum,
    select,
    single,
    square_root,
    to_float,
    to_integer,
)

MAX_SYMBOLS = 64  # in one tensor

_MOVES = """Concat Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze"""


def has_symbolic_form(node: Node) -> bool:
    """Return whether `fold_symbols` can usually compute a node, with no guard on its values."""
    dtypes = {value.dtype.name for value in (*node.operands, *node.outputs)}
    if dtypes & {"bfloat16", "float16", "uint64"}:
        return False
    if node.op == "Map":
        return all(name in _FUNCTIONS for name, *_ in node.attributes["formula"])
    if node.op == "Reduce":
        return node.attributes["function"] in _FUNCTIONS and node.output.dtype == np.int64
    return node.op in _MOVES.split()


def fold_symbols(
    folder: ConstantFolder, node: Node, inputs: Sequence[View | None]
) -> Sequence[View] | None:
    """Compute a node whose inputs are all determined. Return None if symbols cannot express it."""
    operands = [view for view in inputs if view]
    if not has_symbolic_form(node) or any(view.size > MAX_SYMBOLS for view in operands):
        return None
    if node.op == "Map":
        return _map(node.attributes["formula"], operands, node.output.dtype)
    # The first inputs hold the elements. The others are axes or indices, and must be numbers.
    moved = len(operands) if node.op == "Concat" else 1
    if not all(view.is_known for view in operands[moved:]):
        return None
    return _reduce(node, operands) if node.op == "Reduce" else _move(folder, node, inputs, moved)


def _move(
    folder: ConstantFolder, node: Node, inputs: Sequence[View | None], moved: int
) -> list[View] | None:
    """Fold a node that only moves elements: run it on their positions, and then look those up."""
    elements: list[Any] = []
    positions = []
    for view in filter(None, inputs[:moved]):
        positions.append(View.of(np.arange(view.size).reshape(view.shape) + len(elements)))
        elements += view.values()
    outputs = lower(folder, node, [*positions, *inputs[moved:]])
    if any(view.size > MAX_SYMBOLS for view in outputs):
        return None
    dtype = node.output.dtype
    return [symbolic_view([elements[n] for n in v.values()], v.shape, dtype) for v in outputs]


def _reduce(node: Node, operands: Sequence[View]) -> list[View] | None:
    """Fold the reduction of a whole vector, or return None for any other."""
    x = operands[0]
    function = _FUNCTIONS[node.attributes["function"]]
    axes = operands[1].values() if operands[1:] else []
    is_whole = axes in ([0], [-1]) or not (axes or node.attributes.get("noop_with_empty_axes"))
    if not (is_whole and x.rank == 1 and x.size):
        return None
    total = _as_type(reduce(function, x.values()), x.dtype)
    shape = (1,) * node.attributes.get("keepdims", 1)
    return None if total is None else [symbolic_view([total], shape, x.dtype)]


def _map(formula: Formula, operands: Sequence[View], dtype: np.dtype) -> list[View] | None:
    """Fold a formula element by element, rounding each term as NumPy would, or return None."""
    try:
        shape = tuple(np.broadcast_shapes(*(view.shape for view in operands)))
    except ValueError:
        return None
    if prod(shape) > MAX_SYMBOLS:
        return None
    compute_type = exact_type(formula, [view.dtype for view in operands], dtype)
    rounded: Callable[[Any], Any] = _unchanged
    if compute_type.kind == "f":
        rounded = single if compute_type == FLOAT32 else to_float

    def rounding(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: rounded(function(*arguments))

    functions = {name: rounding(_FUNCTIONS[name]) for name, *_ in formula}
    elements = zip(*(view.broadcast(shape).values() for view in operands), strict=True)
    results = [
        _as_type(evaluate(formula, map(rounded, arguments), functions), dtype)
        for arguments in elements
    ]
    return None if any(n is None for n in results) else [symbolic_view(results, shape, dtype)]


def _as_type(number: Any, dtype: np.dtype) -> Any:
    """Convert a number or a symbol to a type, or return None if it does not fit."""
    if dtype.kind == "b":
        return number != 0
    if dtype.kind == "f":
        return single(number) if dtype == FLOAT32 else number
    if isinstance(hint(number), float):
        return _as_type(to_integer(number), dtype) if abs(number) < 2.0**62 else None
    if dtype == np.int64 and not is_static(number):
        return number
    return number if int(np.iinfo(dtype).min) <= number <= int(np.iinfo(dtype).max) else None


def _unchanged(number: Any) -> Any:
    return number


def _divide(x: Any, y: Any) -> Any:
    """Return x / y. A quotient of integers is rounded towards zero."""
    if isinstance(hint(x), float):
        return apply(Op.FLOAT_DIVIDE, x, y)
    if holds(both(x >= 0, y > 0)):
        return x // y
    return apply(Op.DIVIDE, abs(x), abs(y)) * select((x < 0) == (y < 0), 1, -1)


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `minimum` or `maximum` so that a NaN on either side wins."""
    return lambda x, y: select(y != y, y, function(x, y))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cast": _unchanged,
    "neg": lambda x: -x,
    "abs": abs,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": _divide,
    "min": _extreme(minimum),
    "max": _extreme(maximum),
    "relu": lambda x: maximum(x, 0),
    "clamp": clip,
    "sqrt": square_root,
    "floor": floor,
    "ceil": ceil,
    "equal": lambda x, y: x == y,
    "less": lambda x, y: x < y,
    "where": lambda condition, x, y: select(condition != 0, x, y),
}
