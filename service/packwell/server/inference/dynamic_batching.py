"""Joins the requests of one ONNX model along their first axis, as `dynamic_batching` asks."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from packwell.errors import InvalidParameter
from packwell.models import Model
from packwell.operators import Budget
from packwell.store import Servable


def takes_dynamic_batches(servable: Servable) -> bool:
    """Return whether a model's configuration asks for that, and its graph keeps rows apart."""
    config, runner = servable.registration.config, servable.runner
    asks = config is not None and config.max_queue_delay is not None
    return asks and isinstance(runner, Model) and not runner.mixes_rows


class Batch:
    """One request's tensors, whose batch has `size` rows. It is its own workload and one share."""

    def __init__(
        self, servable: Servable, inputs: Mapping[str, np.ndarray], names: Sequence[str], size: int
    ) -> None:
        assert isinstance(servable.runner, Model)
        self._model, self._inputs, self._names = servable.runner, inputs, names
        self._form = {name: array.shape[1:] for name, array in inputs.items()}
        self.size, self.capacity = size, servable.registration.signature.max_batch_size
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
        inputs = shares[0]._inputs
        if len(shares) > 1:
            inputs = {name: np.concatenate([s._inputs[name] for s in shares]) for name in inputs}
        names = list(dict.fromkeys(name for share in shares for name in share._names))
        outputs = self._model.run(inputs, names, budget=budget, is_batch_invariant=True)
        if len(shares) == 1:
            shares[0].outputs = outputs
            return
        if any(x.shape[:1] != (sum(share.size for share in shares),) for x in outputs.values()):
            raise InvalidParameter("an output has no row for each of the batch's")
        start = 0
        for share in shares:
            # These are copies, so that a slow client does not keep the others' rows in memory.
            rows = slice(start, start := start + share.size)
            share.outputs = {name: outputs[name][rows].copy() for name in share._names}
