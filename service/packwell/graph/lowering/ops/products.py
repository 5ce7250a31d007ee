"""Lowers the products of two activations: MatMul, MatMulInteger and Einsum."""

from collections.abc import Callable, Collection, Sequence
from math import prod

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import INT32, INT64
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.numpy.rare_path import RarePath
from packwell.graph.lowering.ops.arithmetic import narrowed, widened
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View, broadcast_shape
from packwell.graph.operations.einsum import parse_equation
from packwell.operators.filters.integer_sums import SAFE_PRODUCTS
from packwell_kernels.runtime.symbols import holds

_Labels = list[str | int]  # of a tensor's axes. Those of an ellipsis count back from -1.


def matrix_product(
    b: Builder, x: View, y: View, *, transpose_a: int = 0, transpose_b: int = 0
) -> View:
    """Lower MatMul, by NumPy's rules for vectors and batches."""
    if not x.rank or not y.rank:
        raise InvalidParameter("a matrix product cannot take a scalar")
    left = x.unsqueezed(0) if x.rank == 1 else _transposed_if(x, transpose_a)
    right = y.unsqueezed(1) if y.rank == 1 else _transposed_if(y, transpose_b)
    rows, depth = left.shape[-2:]
    columns = right.shape[-1]
    if depth != right.shape[-2]:
        raise InvalidParameter(f"shapes {list(left.shape)} and {list(right.shape)} do not multiply")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    if not holds(right.strides[-1] == 1):
        right = b.copied(right)
    left, right = (matrix.broadcast((*batch, *matrix.shape[-2:])) for matrix in (left, right))
    result = b.new((*batch, rows, columns), x.dtype)
    b.matmul(left, right, result)
    shape = list(batch)
    if x.rank > 1:
        shape.append(rows)
    if y.rank > 1:
        shape.append(columns)
    return b.reshaped(result, shape)


def _transposed_if(x: View, wanted: int) -> View:
    return x.transposed((*range(x.rank - 2), x.rank - 1, x.rank - 2)) if wanted else x


def integer_product(
    b: Builder, x: View, y: View, x_zero: View | None = None, y_zero: View | None = None
) -> View:
    """Lower MatMulInteger. A vector of zero points goes by row for `x`, and by column for `y`."""
    if x_zero and x_zero.rank == 1 and x.rank > 1:
        x_zero = x_zero.unsqueezed(1)
    depth = x.shape[-1] if x.rank else 0
    return without_wrapping(b, matrix_product, centred(b, x, x_zero), centred(b, y, y_zero), depth)


def without_wrapping(
    b: Builder, multiply: Callable[[Builder, View, View], View], x: View, y: View, depth: int
) -> View:
    """Multiply centred 8-bit values, with `depth` products in each sum, into int32.

    Sums that could wrap are computed in int64 by NumPy, and one that int32 cannot hold is an error.
    """
    if holds(depth <= SAFE_PRODUCTS):
        return multiply(b, x, y)
    if isinstance(b, Recorder):
        b = RarePath(b)
    sums = multiply(b, b.compute(["cast", x], INT64), b.compute(["cast", y], INT64))
    return b.compute_in_numpy(_checked_sums, [sums], sums.shape, INT32)


def _checked_sums(sums: np.ndarray) -> np.ndarray:
    limits = np.iinfo(INT32)
    for total in (sums.min(), sums.max()):
        if not limits.min <= total <= limits.max:
            raise InvalidParameter(f"a sum of products is {total:,}, which int32 cannot hold")
    return sums


def centred(b: Builder, x: View, zero_point: View | None) -> View:
    """Return 8-bit values less their zero point, as int32."""
    return b.compute(["sub", x, zero_point.broadcast(x.shape) if zero_point else 0], INT32)


def einsum(b: Builder, *operands: View, equation: str) -> View:
    """Lower Einsum: multiply from left to right, and sum each label once nothing later needs it."""
    terms, output = parse_equation(equation, len(operands))
    tensors = [_diagonal(x, _labels(term, x.rank)) for x, term in zip(operands, terms, strict=True)]
    rank = len(output.replace("...", ""))
    if "..." in output:
        rank += max(sum(isinstance(label, int) for label in labels) for _, labels in tensors)
    wanted = _labels(output, rank)
    (x, labels), *rest = tensors
    for position, (y, y_labels) in enumerate(rest, 1):
        later = {*wanted, *(label for _, later_labels in rest[position:] for label in later_labels)}
        x, y = widened(b, x), widened(b, y)
        x, labels = _summed(b, x, labels, {*later, *y_labels})
        x, labels = _contracted(b, x, labels, *_summed(b, y, y_labels, {*later, *labels}), later)
    x, labels = _summed(b, x, labels, wanted)
    return narrowed(b, x, operands[0].dtype).transposed([labels.index(label) for label in wanted])


def _labels(term: str, rank: int) -> _Labels:
    """Return the label of each axis of a tensor of this rank, by its term in the equation."""
    before, ellipsis, after = term.partition("...")
    unnamed = rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        raise InvalidParameter(f"the term {term!r} does not fit a tensor of rank {rank}")
    return [*before, *range(-unnamed, 0), *after]


def _diagonal(x: View, labels: _Labels) -> tuple[View, _Labels]:
    """Merge the axes that have the same label into their diagonal."""
    sizes = dict(zip(labels, x.shape, strict=True))
    strides = dict.fromkeys(labels, 0)
    for label, size, stride in zip(labels, x.shape, x.strides, strict=True):
        if size != sizes[label]:
            raise InvalidParameter(f"the axes {label!r} of shape {list(x.shape)} must be equal")
        strides[label] += stride
    return x._replace(shape=(*sizes.values(),), strides=(*strides.values(),)), list(sizes)


def _summed(
    b: Builder, x: View, labels: _Labels, kept: Collection[str | int]
) -> tuple[View, _Labels]:
    """Sum over the axes whose labels are not `kept`, and return the result with its labels."""
    axes = [axis for axis, label in enumerate(labels) if label in kept]
    if len(axes) < x.rank:
        x = b.reduced("add", x, [n for n in range(x.rank) if n not in axes], x.dtype)
    return x.transposed(axes), [labels[axis] for axis in axes]


def _contracted(
    b: Builder, x: View, x_labels: _Labels, y: View, y_labels: _Labels, kept: Collection[str | int]
) -> tuple[View, _Labels]:
    """Multiply two tensors as batches of matrices, summing the shared labels that are not kept."""
    batch = [label for label in x_labels if label in y_labels and label in kept]
    depth = [label for label in x_labels if label in y_labels and label not in kept]
    rows, columns = (
        [n for n in x_labels if n not in y_labels],
        [n for n in y_labels if n not in x_labels],
    )
    sizes: dict[str | int, int] = {}
    for label, size in zip([*x_labels, *y_labels], [*x.shape, *y.shape], strict=True):
        (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (size,))

    def matrices(tensor: View, tensor_labels: _Labels, *groups: Sequence[str | int]) -> View:
        order = [*batch, *groups[0], *groups[1]]
        arranged = tensor.transposed([tensor_labels.index(label) for label in order])
        whole = arranged.broadcast(tuple(sizes[label] for label in order))
        sides = (prod(sizes[label] for label in group) for group in groups)
        return b.reshaped(whole, (*whole.shape[: len(batch)], *sides))

    product = matrix_product(
        b, matrices(x, x_labels, rows, depth), matrices(y, y_labels, depth, columns)
    )
    labels = [*batch, *rows, *columns]
    return b.reshaped(product, [sizes[label] for label in labels]), labels
