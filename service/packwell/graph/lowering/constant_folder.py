"""The builder that computes with NumPy: for constant folding, and for what no kernel computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from packwell.graph.lowering.builder import FLOAT32, INT64, Builder
from packwell.graph.lowering.views import Shape, View
from packwell_kernels.elementwise import Formula, Positions, evaluate
from packwell_kernels.runtime.program import Table

_BLOCK = 1 << 15  # elements computed at once, which bounds a formula's temporaries


class ConstantFolder(Builder):
    """Runs each primitive at once, in a type that holds its operands exactly."""

    def new(self, shape: Sequence[int], dtype: np.dtype, order: Shape | None = None) -> View:
        view = super().new(shape, dtype)
        self.meter.charge(view.buffer.nbytes)
        view.buffer.data = np.empty(view.buffer.nbytes, np.uint8)
        return view

    def tabulated(self, table: Table) -> View:
        self.meter.charge_numpy(table.length)
        values = (view := self.new([table.length], table.dtype)).array()
        for start in range(0, table.length, _BLOCK):
            indices = np.arange(start, min(table.length, start + _BLOCK))
            values[start : start + _BLOCK] = table.element(indices)
        return view

    def map(self, formula: Formula, operands: Sequence[View | float], result: View) -> None:
        self.meter.charge_numpy(result.size * len(formula))
        computed = exact_type(formula, [o for o in operands if isinstance(o, View)], result.dtype)
        arrays = [o.array() if isinstance(o, View) else np.array(o) for o in operands]
        access: list[Any] = [["readonly"]] * len(arrays) + [["writeonly"]]
        blocks = np.nditer(
            [*arrays, result.array()],
            ["buffered", "external_loop", "zerosize_ok"],
            access,
            buffersize=_BLOCK,
        )
        with blocks, np.errstate(all="ignore"):
            for *given, made in blocks:
                values = [block.astype(computed, copy=False) for block in given]
                made[...] = evaluate(formula, values, ARRAY_FUNCTIONS)

    def copy(self, source: View, result: View) -> None:
        self.meter.charge_numpy(result.size)
        result.array()[...] = source.array()

    def gather(
        self, source: View, positions: Mapping[int, Positions], result: View, fill: float
    ) -> None:
        self.meter.charge_numpy((source.size + result.size) * len(positions))
        self.meter.charge_table(sum(result.shape[axis] for axis in positions))
        array = source.array()
        for axis in sorted(positions, key=lambda axis: result.shape[axis] > source.shape[axis]):
            if ((at := positions[axis](np.arange(result.shape[axis]))) < 0).any():
                border = np.full(
                    (*array.shape[:axis], 1, *array.shape[axis + 1 :]), fill, array.dtype
                )
                array = np.concatenate([array, border], axis)
            array = array.take(at, axis)
        result.array()[...] = array

    def reduce(
        self, function: str, source: View, axes: Sequence[int], result: View, divisor: int = 1
    ) -> None:
        self.meter.charge_numpy(source.size)
        combine: Any = ARRAY_FUNCTIONS[function]
        wide = np.float64 if source.dtype.kind == "f" else None
        with np.errstate(all="ignore"):
            reduced = combine.reduce(source.array(), tuple(axes), wide, keepdims=True)
            result.array()[...] = reduced if divisor == 1 else _divide(reduced, divisor)


def exact_type(formula: Formula, operands: Sequence[View], result: np.dtype) -> np.dtype:
    """The type that a formula folds in."""
    dtypes = [*(tensor.dtype for tensor in operands), result]
    if floats := [dtype for dtype in dtypes if dtype.kind == "f"]:
        is_whole_power = formula[-1][0] == "pow" and result.kind != "f"
        return np.result_type(np.float64 if is_whole_power else FLOAT32, *floats)
    return np.dtype(np.uint64) if any(x.dtype == np.uint64 for x in operands) else INT64


def _divide(x: np.ndarray, y: Any) -> Any:
    """Integers round towards zero."""
    return x / y if x.dtype.kind == "f" else x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


def _power(x: np.ndarray, y: np.ndarray) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y, dtype=np.float64).astype(x.dtype)
    return np.where(y < 0, (abs(x) == 1) * np.power(x, y & 1), np.power(x, np.maximum(y, 0)))


def _clamp(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
    """As in the kernels, a NaN passes through, and a bound that is NaN is no bound."""
    raised = np.where(low > x, low, x)
    return np.where(high < raised, high, raised)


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
    "clamp": _clamp,
    "affine": lambda x, factor, addend: x * factor + addend,
    "pow": _power,
    "pow_half": lambda x: np.where(x == -np.inf, np.inf, np.sqrt(x) + 0),
    "sqrt": np.sqrt,
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "equal": np.equal,
    "less": np.less,
    "where": np.where,
}
"""The functions that fold: those whose results have the same bits on every CPU."""
