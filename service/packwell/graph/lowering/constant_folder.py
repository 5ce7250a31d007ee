"""The builder that computes with NumPy: for constant folding, and for a plan's shape arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from packwell.graph.lowering.builder import FLOAT32, INT64, Builder
from packwell.graph.lowering.views import Shape, View
from packwell_kernels.elementwise import Formula, evaluate


class ConstantFolder(Builder):
    """Runs each primitive at once. `limit` bounds the bytes of all that it allocates."""

    def new(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        view = super().new(shape, dtype)
        self.limit -= view.buffer.nbytes
        view.buffer.data = np.empty(view.buffer.nbytes, np.uint8)
        return view

    def map(self, formula: Formula, operands: Sequence[View | float], result: View) -> None:
        arrays = [o.array() if isinstance(o, View) else o for o in operands]
        floats = [
            t.dtype for t in (*operands, result) if isinstance(t, View) and t.dtype.kind == "f"
        ]
        computed = np.result_type(FLOAT32, *floats) if floats else INT64
        with np.errstate(all="ignore"):
            values = [np.asarray(array).astype(computed, copy=False) for array in arrays]
            result.array()[...] = evaluate(formula, values, ARRAY_FUNCTIONS)

    def copy(self, source: View, result: View) -> None:
        result.array()[...] = source.array()

    def gather(
        self, source: View, positions: Mapping[int, np.ndarray], result: View, fill: np.ndarray
    ) -> None:
        array = source.array()
        for axis in sorted(positions, key=lambda axis: result.shape[axis] > source.shape[axis]):
            if (positions[axis] < 0).any():
                border = np.full((*array.shape[:axis], 1, *array.shape[axis + 1 :]), fill)
                array = np.concatenate([array, border], axis, dtype=array.dtype, casting="unsafe")
            array = array.take(positions[axis], axis)
        result.array()[...] = array

    def reduce(
        self, function: str, source: View, axes: Sequence[int], result: View, divisor: float = 1
    ) -> None:
        combine: Any = ARRAY_FUNCTIONS[function]
        wide = np.float64 if source.dtype.kind == "f" else None
        reduced = combine.reduce(source.array(), tuple(axes), wide, keepdims=True)
        result.array()[...] = reduced if divisor == 1 else reduced / divisor


def _divide(x: np.ndarray, y: np.ndarray) -> Any:
    return x / y if x.dtype.kind == "f" else np.sign(x) * np.sign(y) * (abs(x) // abs(y))


ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "affine": lambda x, factor, addend: x * factor + addend,
    "pow": lambda x, y: np.power(x, y, dtype=np.float64).astype(x.dtype),
    "sqrt": np.sqrt,
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "equal": np.equal,
    "less": np.less,
    "where": np.where,
}
"""The functions that fold: those whose results have the same bits on every CPU."""
