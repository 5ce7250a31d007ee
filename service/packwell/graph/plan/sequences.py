"""Computes the operations on sequences of tensors, which live only between a model's regions."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.views import checked_axis, one_value
from packwell.graph.plan.run_state import ARRAY_OVERHEAD_BYTES
from packwell.operators.budget import Meter


class TensorSequence(tuple[np.ndarray, ...]):
    """Holds the tensors of a sequence, and gives their memory as an array gives its own."""

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes + ARRAY_OVERHEAD_BYTES for tensor in self)


def _construct(meter: Meter, *tensors: np.ndarray) -> list[TensorSequence]:
    meter.charge_numpy(16 * len(tensors))
    return [TensorSequence(tensors)]


def _checked_index(position: np.ndarray | None, length: int, last: int) -> int:
    """Return a position, which may count from the end, as an index up to `last`, its default."""
    index = last if position is None else one_value(position, "the position")
    if not -length <= index <= last or last < 0:
        raise InvalidParameter(f"position {index} is outside a sequence of {length} tensors")
    return int(index + length if index < 0 else index)


def _at(meter: Meter, items: TensorSequence, position: np.ndarray) -> list[np.ndarray]:
    return [items[_checked_index(position, len(items), len(items) - 1)]]


def _insert(meter: Meter, items: TensorSequence, x: np.ndarray, position: Any = None) -> Any:
    index = _checked_index(position, len(items), len(items))
    return _construct(meter, *items[:index], x, *items[index:])


def _erase(meter: Meter, items: TensorSequence, position: Any = None) -> Any:
    index = _checked_index(position, len(items), len(items) - 1)
    return _construct(meter, *items[:index], *items[index + 1 :])


def _split(meter: Meter, x: np.ndarray, split: Any = None, axis: int = 0, keepdims: int = 1) -> Any:
    """Cut a tensor along an axis: into the sizes in `split`, or into parts of that one size."""
    axis = checked_axis(axis, x.ndim)
    length = x.shape[axis]
    sizes = np.array(1) if split is None else split
    is_one_size = sizes.ndim == 0 and sizes >= 1
    is_partition = sizes.ndim == 1 and (sizes >= 0).all() and sizes.sum() == length
    if not (is_one_size or is_partition):
        raise InvalidParameter(f"split must be a size, or sizes that sum to {length}")
    count = len(sizes) if sizes.ndim else -(-length // sizes.item())
    meter.charge(x.nbytes + ARRAY_OVERHEAD_BYTES * count)
    meter.charge_numpy(x.size + 100 * count)
    parts = np.split(x, np.broadcast_to(sizes, count).cumsum()[:-1], axis)[:count]
    if split is None and not keepdims:
        parts = [part.squeeze(axis) for part in parts]
    return _construct(meter, *(np.array(part, order="C") for part in parts))


def _concat(meter: Meter, items: TensorSequence, axis: int, new_axis: int = 0) -> Any:
    meter.charge(items.nbytes)
    meter.charge_numpy(items.nbytes // 4)
    try:
        return [(np.stack if new_axis else np.concatenate)(items, axis)]
    except ValueError as error:
        raise InvalidParameter(f"its tensors cannot be joined: {error}") from error


SEQUENCES: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": _at,
    "SequenceConstruct": _construct,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda meter, items: [np.int64(len(items))],
    "SplitToSequence": _split,
}
