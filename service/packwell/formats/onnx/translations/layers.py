"""Translates convolutions and matrix products."""

import math
from functools import partial
from itertools import permutations
from typing import Any

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.translations.precision import (
    is_model_input,
    is_weight_matrix,
    widened_factors,
)
from packwell.formats.onnx.translator import Outputs, Translations, Translator, one_to_one
from packwell.graph.ir import INT32, Value
from packwell.graph.operations.einsum import parse_equation
from packwell.graph.operations.windows import Windows


def with_bias(t: Translator, x: Value, bias: Value | None) -> Value:
    """Add `bias` to `x`, if there is one."""
    return t.Add(x, bias) if bias else x


def _gemm(t: Translator, a: Value, b: Value, c: Value | None = None, **attributes: Any) -> Outputs:
    """Translate Gemm into a MatMul, a scaling and an addition, which the passes may fuse again."""
    if b.rank not in (2, None):
        raise InvalidParameter(f"B has rank {b.rank}, and must be a matrix")
    alpha, beta = attributes.get("alpha", 1), attributes.get("beta", 1)
    if a.dtype.kind != "f":  # Whole factors keep the product exact.
        alpha, beta = (int(n) if float(n).is_integer() else n for n in (alpha, beta))
    transposes = {
        "transpose_a": attributes.get("transA", 0),
        "transpose_b": attributes.get("transB", 0),
    }
    addend = c if beta else None
    # In f16, the product may overflow before it is scaled or shifted, unless it becomes a layer.
    may_overflow = alpha != 1 or (addend and (is_model_input(b) or transposes["transpose_a"]))
    is_layer = is_weight_matrix(b) and not transposes["transpose_a"]
    factors = widened_factors(t, a, b) if may_overflow and not is_layer else (a, b)
    y = t.node("MatMul", *factors, **transposes)
    if alpha != 1:
        y = t.compute(["mul", y, alpha])
    if addend:
        if beta != 1:
            addend = t.compute(["mul", addend, beta], y.dtype)
        y = t.compute(["add", y, addend])
    return t.CastLike(y, a)


def convolution(
    op: str, t: Translator, x: Value, w: Value, *others: Value | None, **attributes: Any
) -> Value:
    """Add a Conv, a ConvTranspose or a ConvInteger, as `op` says."""
    window = {name: value for name, value in attributes.items() if name != "group"}
    if w.rank is not None:
        # Making the windows checks their sizes, strides and padding against each other.
        Windows(**{"kernel_shape": [1] * (w.rank - 2), **window})
    dtype = INT32 if op == "ConvInteger" else x.dtype
    return t.add_node(op, [x, w, *others], [dtype], **attributes)[0]


def _deformable_conv(
    t: Translator,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Outputs:
    """Translate DeformConv: sample the input at each tap, and apply a pointwise convolution."""
    if w.is_constant:
        window.setdefault("kernel_shape", list(w.shape[2:]))
    kernel_shape = window.get("kernel_shape")
    if not kernel_shape:
        raise UnsupportedParameter("it needs kernel_shape, or weights that are an initializer")
    pointwise = t.Reshape(w, [0, -1, *[1] * len(kernel_shape)])
    taps = t.node("DeformableTaps", x, offsets, mask, **window)
    return t.Conv(taps, pointwise, bias, group=group)


def _einsum(t: Translator, *operands: Value, equation: str) -> Outputs:
    terms, output = parse_equation(equation, len(operands))
    if len(terms) == 2:
        for (x, x_labels), (w, w_labels) in permutations(zip(operands, terms, strict=True)):
            if _is_product_with_weights(x_labels, w, w_labels, output):
                return _einsum_layer(t, x, x_labels, w, w_labels, output)
    return t.node("Einsum", *operands, equation=equation)


def _is_product_with_weights(x_labels: str, w: Value, w_labels: str, output: str) -> bool:
    """Return whether `w` is a constant whose every axis is either summed with x's, or is output."""
    if not w.is_constant:
        return False
    has_distinct_labels = len(w.shape) == len(w_labels) == len(set(w_labels) - {"."})
    return (
        has_distinct_labels
        and any(label in x_labels for label in w_labels)
        and all((label in x_labels) != (label in output) for label in w_labels)
    )


def _einsum_layer(
    t: Translator, x: Value, x_labels: str, w: Value, w_labels: str, output: str
) -> Outputs:
    """Write an Einsum with weights as a MatMul between transpositions, which becomes a layer."""
    depth = "".join(label for label in w_labels if label in x_labels)
    columns = "".join(label for label in w_labels if label not in x_labels)
    rows = "".join(label for label in output if label not in columns)
    sizes = dict(zip(w_labels, w.shape, strict=True))
    length = math.prod(sizes[label] for label in depth)
    widths = [sizes[label] for label in columns]
    matrix = t.Transpose(w, perm=[w_labels.index(label) for label in depth + columns])
    x = t.node("Einsum", x, equation=f"{x_labels}->{rows}{depth}")
    outer = t.Shape(x, end=-len(depth))
    x = t.Expand(x, [sizes[label] for label in depth])
    flat = t.Reshape(x, t.Concat(outer, [length], axis=0), allowzero=1)
    y = t.MatMul(flat, t.Reshape(matrix, [length, math.prod(widths)], allowzero=1))
    if len(widths) != 1:
        y = t.Reshape(y, t.Concat(outer, widths, axis=0), allowzero=1)
    if rows + columns != output:
        y = t.node("Einsum", y, equation=f"{rows}{columns}->{output}")
    return y


TRANSLATIONS: Translations = {
    "Conv": partial(convolution, "Conv"),
    "ConvTranspose": partial(convolution, "ConvTranspose"),
    "DeformConv": _deformable_conv,
    "Det": one_to_one("Det"),
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": one_to_one("MatMul"),
}
