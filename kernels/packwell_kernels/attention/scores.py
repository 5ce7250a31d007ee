"""What both attention kernels know of the scores: the formula that modifies them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell_kernels.codegen.types import F32
from packwell_kernels.codegen.values import Value
from packwell_kernels.elementwise.formulas import (
    VECTOR_FUNCTIONS,
    Formula,
    evaluate,
    in_order,
    split_operands,
)
from packwell_kernels.elementwise.loop_nest import Strided

MOST_MASKS = 5


class ScoreFormula(NamedTuple):
    """Its first operand is the score, in which it must be monotonic. `dtypes` are the others'.

    Those that are tensors are called masks, whatever they hold. None stands for a number.
    """

    formula: Formula
    dtypes: tuple[np.dtype[Any] | None, ...]

    @property
    def mask_types(self) -> list[np.dtype[Any]]:
        return [dtype for dtype in self.dtypes if dtype is not None]

    def apply(self, score: Value, masks: Sequence[Value], numbers: Value) -> Value:
        """`numbers` is the address of the job's own."""
        count = len(self.dtypes) - len(masks)
        loaded = (score.like(numbers.pointer(F32)[n]) for n in range(count))
        operands = [score, *in_order(self.dtypes, masks, loaded)]
        return evaluate(self.formula, operands, VECTOR_FUNCTIONS)


class Modifier(NamedTuple):
    """A formula with its operands. Masks have the scores' shape, and a key stride of 0 or 1."""

    formula: ScoreFormula
    masks: Sequence[Strided]
    numbers: np.ndarray

    @classmethod
    def of(cls, formula: Formula, operands: Sequence[Strided | float]) -> "Modifier":
        masks, numbers, dtypes = split_operands(operands)
        with np.errstate(over="ignore"):
            constants = np.array(numbers, np.float32)
        return cls(ScoreFormula(tuple(map(tuple, formula)), dtypes), masks, constants)

    @property
    def strides(self) -> list[int]:
        """Each mask's strides by query and by key."""
        return [stride for mask in self.masks for stride in mask.strides[-2:]]
