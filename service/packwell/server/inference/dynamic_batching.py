"""Joins the requests of one ONNX model along their first axis, as `dynamic_batching` asks."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from packwell.errors import InvalidParameter
from packwell.models import Model
from packwell.operators import Budget
from packwell.server.logs import event
from packwell.store import Servable

# A graph's nodes cannot show every way of mixing rows, so a model's first batch is checked too.
_keeps_bits: WeakKeyDictionary[Servable, bool] = WeakKeyDictionary()


def takes_dynamic_batches(servable: Servable) -> bool:
    """Return whether a model's configuration asks for that, and its graph keeps rows apart."""
    config, runner = servable.registration.config, servable.runner
    asks = config is not None and config.max_queue_delay is not None
    if not (asks and isinstance(runner, Model)):
        return False
    return not runner.mixes_rows and _keeps_bits.get(servable, True)


class Batch:
    """One request's tensors, whose batch has `size` rows. It is its own workload and one share."""

    def __init__(
        self, servable: Servable, inputs: Mapping[str, np.ndarray], names: Sequence[str], size: int
    ) -> None:
        assert isinstance(servable.runner, Model)
        self._servable, self._model = servable, servable.runner
        self._inputs, self._names = inputs, names
        self._form = {name: array.shape[1:] for name, array in inputs.items()}
        self.size = self.rows = size
        self.capacity = servable.registration.signature.max_batch_size
        self.merge_key: Hashable = servable.registration.serial
        self.is_done = False
        self.outputs: dict[str, np.ndarray] = {}

    @classmethod
    def of(
        cls, servable: Servable, inputs: Mapping[str, np.ndarray], names: Sequence[str]
    ) -> "Batch | None":
        """Make the batch, or return None if an input or one of these outputs has no such axis."""
        signature = servable.registration.signature
        tensors = [*map(signature.inputs.get, inputs), *map(signature.outputs.get, names)]
        sizes = {len(array) if array.ndim else 0 for array in inputs.values()}
        if (
            all(tensor and tensor.has_batch for tensor in tensors)
            and len(sizes) == 1
            and all(sizes)
        ):
            return cls(servable, inputs, names, sizes.pop())
        return None

    def take(self, room: int, first: "Batch | None") -> "Batch | None":
        if first and (self.size > room or self._form != first._form):
            return None
        self.is_done = True
        return self

    def run(self, shares: Sequence["Batch"], budget: Budget) -> None:
        keeps_bits = _keeps_bits.get(self._servable)
        if len(shares) == 1 or not keeps_bits:
            for share in shares:
                share.outputs = self._compute(share._inputs, share._names, budget)
        if len(shares) == 1 or keeps_bits is False:
            return
        merged = self._merged_outputs(shares, budget)
        if keeps_bits:
            for share, outputs in zip(shares, merged, strict=True):
                share.outputs = outputs
        elif list(map(_bits, merged)) != [_bits(share.outputs) for share in shares]:
            _keeps_bits[self._servable] = False
            reason = "its answers in a batch differ from those alone"
            event(logging.WARNING, "no dynamic batching", name=self._servable.name, reason=reason)
        elif len({_bits(share._inputs) for share in shares}) > 1:  # Equal rows would show nothing.
            _keeps_bits.setdefault(self._servable, True)

    def _compute(
        self, inputs: Mapping[str, np.ndarray], names: Sequence[str], budget: Budget
    ) -> dict[str, np.ndarray]:
        return self._model.run(inputs, names, budget=budget, is_batch_invariant=True)

    def _merged_outputs(
        self, shares: Sequence["Batch"], budget: Budget
    ) -> list[dict[str, np.ndarray]]:
        """Run the shares as one batch, and return each one's rows."""
        inputs = {name: np.concatenate([s._inputs[name] for s in shares]) for name in self._inputs}
        names = list(dict.fromkeys(name for share in shares for name in share._names))
        outputs, ends = self._compute(inputs, names, budget), np.cumsum([s.size for s in shares])
        if any(array.shape[:1] != (ends[-1],) for array in outputs.values()):
            raise InvalidParameter("an output has no row for each of the batch's")
        # These are copies, so that a slow client does not keep the others' rows in memory.
        return [
            {name: outputs[name][end - share.size : end].copy() for name in share._names}
            for share, end in zip(shares, ends, strict=True)
        ]


def _bits(arrays: Mapping[str, np.ndarray]) -> frozenset[tuple[str, bytes]]:
    return frozenset((name, array.tobytes()) for name, array in arrays.items())
