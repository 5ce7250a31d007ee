"""Sequences of tensors. They live between regions, and never leave a model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.lowering.views import checked_axis, one_value
from packwell.operators.budget import Meter

_ARRAY_BYTES = 256  # what NumPy takes for an array beside its elements


class TensorSequence(tuple[np.ndarray, ...]):
    @cached_property
    def nbytes(self) -> int:
        return sum(each.nbytes + _ARRAY_BYTES for each in self)


def _made(meter: Meter, *tensors: np.ndarray) -> list[TensorSequence]:
    meter.charge_numpy(16 * len(tensors))
    return [TensorSequence(tensors)]


def _place(position: np.ndarray | None, length: int, last: int) -> int:
    place = last if position is None else one_value(position, "the position")
    if not -length <= place <= last or last < 0:
        raise InvalidParameter(f"position {place} is outside a sequence of {length} tensors")
    return int(place + length * (place < 0))


def _at(meter: Meter, items: TensorSequence, position: np.ndarray) -> list[np.ndarray]:
    return [items[_place(position, len(items), len(items) - 1)]]


def _insert(meter: Meter, items: TensorSequence, x: np.ndarray, position: Any = None) -> Any:
    place = _place(position, len(items), len(items))
    return _made(meter, *items[:place], x, *items[place:])


def _erase(meter: Meter, items: TensorSequence, position: Any = None) -> Any:
    place = _place(position, len(items), len(items) - 1)
    return _made(meter, *items[:place], *items[place + 1 :])


def _split(meter: Meter, x: np.ndarray, split: Any = None, axis: int = 0, keepdims: int = 1) -> Any:
    length = x.shape[axis := checked_axis(axis, x.ndim)]
    sizes = np.array(1) if split is None else split
    if sizes.ndim > 1 or (sizes < (not sizes.ndim)).any() or (sizes.ndim and sizes.sum() != length):
        raise InvalidParameter(f"split must be a size, or sizes that sum to {length}")
    count = len(sizes) if sizes.ndim else -(-length // sizes.item())
    meter.charge(x.nbytes + _ARRAY_BYTES * count)
    meter.charge_numpy(x.size + 100 * count)
    parts = np.split(x, np.broadcast_to(sizes, count).cumsum()[:-1], axis)[:count]
    keeps = keepdims or split is not None
    return _made(
        meter, *(np.array(each if keeps else each.squeeze(axis), order="C") for each in parts)
    )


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
    "SequenceConstruct": _made,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda meter, items: [np.int64(len(items))],
    "SplitToSequence": _split,
}
