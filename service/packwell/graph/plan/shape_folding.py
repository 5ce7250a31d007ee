"""Folds a plan's shape arithmetic: small tensors whose elements are symbols."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from packwell.graph.ir import FLOAT32, Node
from packwell.graph.lowering.dispatch import lower
from packwell.graph.lowering.numpy.constant_folder import ConstantFolder
from packwell.graph.lowering.views import View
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

MOST_SYMBOLS = 64

_MOVES = """Concat Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze"""


def has_symbolic_form(node: Node) -> bool:
    """Whether `fold_symbols` can usually compute it, so that its values need no guards."""
    if {each.dtype.name for each in (*node.operands, *node.outputs)} & {"float16", "uint64"}:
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
    given = [view for view in inputs if view]
    if not has_symbolic_form(node) or any(view.size > MOST_SYMBOLS for view in given):
        return None
    if node.op == "Map":
        return _map(node.attributes["formula"], given, node.output.dtype)
    moved = len(given) if node.op == "Concat" else 1
    if not all(view.known for view in given[moved:]):
        return None
    return _reduce(node, given) if node.op == "Reduce" else _move(folder, node, inputs, moved)


def _move(
    folder: ConstantFolder, node: Node, inputs: Sequence[View | None], moved: int
) -> list[View] | None:
    """Move the positions of the first inputs' elements, and then look those up."""
    elements: list[Any] = []
    positions = []
    for view in filter(None, inputs[:moved]):
        positions.append(View.of(np.arange(view.size).reshape(view.shape) + len(elements)))
        elements += view.values()
    made = lower(folder, node, [*positions, *inputs[moved:]])
    if any(view.size > MOST_SYMBOLS for view in made):
        return None
    dtype = node.output.dtype
    return [View.of_symbols([elements[n] for n in v.values()], v.shape, dtype) for v in made]


def _reduce(node: Node, given: Sequence[View]) -> list[View] | None:
    x, function = given[0], _FUNCTIONS[node.attributes["function"]]
    axes = given[1].values() if given[1:] else []
    is_whole = axes in ([0], [-1]) or not (axes or node.attributes.get("noop_with_empty_axes"))
    if not (is_whole and x.rank == 1 and x.size):
        return None
    total = _as_type(reduce(function, x.values()), x.dtype)
    shape = (1,) * node.attributes.get("keepdims", 1)
    return None if total is None else [View.of_symbols([total], shape, x.dtype)]


def _map(formula: Formula, operands: Sequence[View], dtype: np.dtype) -> list[View] | None:
    try:
        shape = tuple(np.broadcast_shapes(*(view.shape for view in operands)))
    except ValueError:
        return None
    if prod(shape) > MOST_SYMBOLS:
        return None
    computed = exact_type(formula, [view.dtype for view in operands], dtype)
    rounded = single if computed == FLOAT32 else to_float if computed.kind == "f" else _unchanged

    def rounding(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: rounded(function(*arguments))

    functions = {name: rounding(_FUNCTIONS[name]) for name, *_ in formula}
    elements = zip(*(view.broadcast(shape).values() for view in operands), strict=True)
    made = [_as_type(evaluate(formula, map(rounded, each), functions), dtype) for each in elements]
    return None if any(n is None for n in made) else [View.of_symbols(made, shape, dtype)]


def _as_type(number: Any, dtype: np.dtype) -> Any:
    """Convert a number, or give None if it does not fit."""
    if dtype.kind in "bf":
        return number != 0 if dtype.kind == "b" else single(number) if dtype == FLOAT32 else number
    if isinstance(hint(number), float):
        return _as_type(to_integer(number), dtype) if abs(number) < 2.0**62 else None
    if dtype == np.int64 and not is_static(number):
        return number
    return number if int(np.iinfo(dtype).min) <= number <= int(np.iinfo(dtype).max) else None


def _unchanged(number: Any) -> Any:
    return number


def _divide(x: Any, y: Any) -> Any:
    if isinstance(hint(x), float):
        return apply(Op.FLOAT_DIVIDE, x, y)
    if holds(both(x >= 0, y > 0)):
        return x // y
    return apply(Op.DIVIDE, abs(x), abs(y)) * select((x < 0) == (y < 0), 1, -1)


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    """A NaN wins, on either side."""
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
