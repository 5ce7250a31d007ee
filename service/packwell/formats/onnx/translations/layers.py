"""Convolutions and matrix products."""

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
from packwell.formats.onnx.translator import Made, Table, Translator, direct
from packwell.graph.ir import INT32, Value
from packwell.graph.operations.einsum import parse_equation
from packwell.graph.operations.windows import Windows


def _gemm(t: Translator, a: Value, b: Value, c: Value | None = None, **attributes: Any) -> Made:
    if b.rank not in (2, None):
        raise InvalidParameter(f"B has rank {b.rank}, and must be a matrix")
    alpha, beta = attributes.get("alpha", 1), attributes.get("beta", 1)
    if a.dtype.kind != "f":  # Whole factors keep the product exact.
        alpha, beta = (int(each) if float(each).is_integer() else each for each in (alpha, beta))
    flips = {"transpose_a": attributes.get("transA", 0), "transpose_b": attributes.get("transB", 0)}
    addend = c if beta else None
    needs_room = alpha != 1 or (addend and (is_model_input(b) or flips["transpose_a"]))
    is_layer = is_weight_matrix(b) and not flips["transpose_a"]
    factors = widened_factors(t, a, b) if needs_room and not is_layer else (a, b)
    y = t.node("MatMul", *factors, **flips)
    if alpha != 1:
        y = t.compute(["mul", y, alpha])
    if addend:
        if beta != 1:
            addend = t.compute(["mul", addend, beta], y.dtype)
        y = t.compute(["add", y, addend])
    return t.CastLike(y, a)


def filter_(
    op: str, t: Translator, x: Value, w: Value, *others: Value | None, **attributes: Any
) -> Value:
    window = {name: value for name, value in attributes.items() if name != "group"}
    if w.rank is not None:
        Windows(**{"kernel_shape": [1] * (w.rank - 2), **window})
    dtype = INT32 if op == "ConvInteger" else x.dtype
    return t.several(op, [x, w, *others], [dtype], **attributes)[0]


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
) -> Made:
    """Sample each tap's input, and apply the weights as a pointwise layer."""
    if not (taps := window.setdefault("kernel_shape", w.is_constant and [*w.shape[2:]])):
        raise UnsupportedParameter("it needs kernel_shape, or weights that are an initializer")
    pointwise = t.Reshape(w, [0, -1, *[1] * len(taps)])
    return t.Conv(
        t.node("DeformableTaps", x, offsets, mask, **window), pointwise, bias, group=group
    )


def _einsum(t: Translator, *operands: Value, equation: str) -> Made:
    terms, output = parse_equation(equation, len(operands))
    for (x, own), (w, labels) in (
        permutations(zip(operands, terms, strict=True), 2) if len(terms) == 2 else ()
    ):
        depth = [label for label in labels if label in own]
        is_plain = w.is_constant and len(w.shape) == len(labels) == len(set(labels) - {"."})
        if is_plain and depth and all((label in own) != (label in output) for label in labels):
            return _einsum_layer(t, x, own, w, labels, output)
    return t.node("Einsum", *operands, equation=equation)


def _einsum_layer(t: Translator, x: Value, own: str, w: Value, labels: str, output: str) -> Made:
    """A product with weights is a MatMul between transpositions, so that it becomes a layer."""
    depth, columns = (
        "".join(n for n in labels if (n in own) == shared) for shared in (True, False)
    )
    rows = "".join(label for label in output if label not in columns)
    sizes = dict(zip(labels, w.shape, strict=True))
    length, widths = math.prod(sizes[n] for n in depth), [sizes[n] for n in columns]
    matrix = t.Transpose(w, perm=[labels.index(label) for label in depth + columns])
    x = t.node("Einsum", x, equation=f"{own}->{rows}{depth}")
    outer = t.Shape(x, end=-len(depth))
    x = t.Expand(x, [sizes[label] for label in depth])
    flat = t.Reshape(x, t.Concat(outer, [length], axis=0), allowzero=1)
    y = t.MatMul(flat, t.Reshape(matrix, [length, math.prod(widths)], allowzero=1))
    y = y if len(widths) == 1 else t.Reshape(y, t.Concat(outer, widths, axis=0), allowzero=1)
    return (
        y
        if rows + columns == output
        else t.node("Einsum", y, equation=f"{rows}{columns}->{output}")
    )


TRANSLATIONS: Table = {
    "Conv": partial(filter_, "Conv"),
    "ConvTranspose": partial(filter_, "ConvTranspose"),
    "DeformConv": _deformable_conv,
    "Det": direct("Det"),
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": direct("MatMul"),
}
