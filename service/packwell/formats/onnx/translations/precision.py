"""Keeps the intermediate values of an f16 operator in f32.

A translation is often several nodes, and f16 ends at 65,504. A score, a sum or a norm between two
of them may overflow there although the operator's own result does not.
"""

from typing import Any

import numpy as np

from packwell.formats.onnx.schemas import LAST_REVIEWED, operator_schema
from packwell.formats.onnx.translator import Translator
from packwell.graph.ir import FLOAT32, Value


def working_dtype(x: Value) -> np.dtype:
    """Return the type for values that are computed from `x` on the way to a result."""
    return FLOAT32 if x.dtype == np.float16 else x.dtype


def check_inputs(op: str, *inputs: Value | None) -> None:
    """Check that an ONNX operator takes these types together, before widening hides them."""
    operator_schema(op, LAST_REVIEWED).check_inputs(inputs)


def widened(t: Translator, x: Value) -> Value:
    """Return `x` in its working type."""
    return t.Cast(x, to=working_dtype(x))


def widened_sum(t: Translator, first: Value, *others: Value | None) -> Value:
    """Add up the terms that are present, in the working type of the first."""
    total = first
    for term in filter(None, others):
        check_inputs("Add", first, term)
        total = t.compute(["add", total, term], working_dtype(first))
    return total


def widened_factors(t: Translator, a: Value, b: Value) -> tuple[Value, Value]:
    """Return the factors of a matrix product that its operator goes on to scale or shift."""
    check_inputs("MatMul", a, b)
    return widened(t, a), widened(t, b)


def is_weight_matrix(b: Value) -> bool:
    """Return whether a product by `b` is a layer, whose epilogue scales and shifts in f32."""
    return b.is_constant and b.rank == 2


def is_model_input(w: Value) -> bool:
    """Return whether weights surely arrive with the run, so that no layer is made of them.

    A value that other nodes compute has no rank yet, and may still fold into a constant. It must
    keep its type, since a layer with widened weights would have another cache key.
    """
    return not w.is_constant and w.rank is not None


def widened_unless_layer(
    t: Translator, op: str, x: Value, w: Value, *rest: Value | None
) -> list[Any]:
    """Return the inputs of a product or a convolution, widened if its weights are an input."""
    check_inputs(op, x, w, *rest)
    if not is_model_input(w):
        return [x, w, *rest]
    return [value and widened(t, value) for value in (x, w, *rest)]
