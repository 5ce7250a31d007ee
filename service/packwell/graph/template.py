"""An imported model, from which those with other weights or an adapter follow without an import."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from packwell.graph.adaptation import Adaptation
from packwell.graph.adapter import AdapterSource
from packwell.graph.checkpoint import Checkpoint, Constant
from packwell.graph.ir import TABLE_BYTES, Node
from packwell.graph.lowering.layer import arranged
from packwell.graph.magnitudes import is_moderate
from packwell.graph.serialization import Blueprint
from packwell.operators import Source, ThreadPool
from packwell.operators.plan_cache import PlanCache
from packwell_kernels.targets import Target

_KEPT_ADAPTATIONS = 16  # shapes of adapters


class Template:
    """An initializer goes by the offset of its bytes, which is the same in all their files."""

    def __init__(self, blueprint: Blueprint, target: Target, pool: ThreadPool) -> None:
        self.blueprint, self._target, self._pool = blueprint, target, pool
        self._defaults = blueprint.defaults
        self._adaptations: PlanCache[Adaptation] = PlanCache(_KEPT_ADAPTATIONS)

    def checkpoint(
        self,
        tensors: Mapping[int, Source] = MappingProxyType({}),
        adapter: AdapterSource | None = None,
    ) -> Checkpoint:
        """The model with other `tensors`, each from `tensor`, and with an adapter."""
        if adapter:
            adaptation = self._adaptations.get(
                self,
                adapter.digests.get("shape") or adapter.read().shape,
                lambda: Adaptation(self.blueprint, adapter.read(), self._target, self._pool),
            )
            found = adaptation.apply(self._replaced(adaptation.base, tensors), adapter)
        else:
            found = self._replaced(self._plain, tensors)
        return replace(found, defaults=self._defaults, onnx_file=self.blueprint.onnx_file)

    def tensor(
        self, offset: int, read: Callable[[], np.ndarray], digest: str = ""
    ) -> Source | None:
        """What an import makes of an initializer with other bytes, or None if only one can tell.

        With the `digest` from an earlier call, nothing is read now.
        """
        if not (record := self._initializers.get(offset)):
            return None
        role, shape, dtype = record["role"], tuple(record["shape"]), np.dtype(record["dtype"])
        if role == "constant":
            shape, dtype = (math.prod(shape) * dtype.itemsize,), np.dtype(np.uint8)

        def load() -> np.ndarray:
            values: np.ndarray = read().view(dtype).reshape(shape)
            if role != "weights":
                return values
            grouped = arranged(Node(record["op"], [], [], record["order"]), values)
            tail = grouped.shape[-1:] if record["op"] == "MatMul" else grouped.shape[2:]
            return np.require(grouped, requirements=["C", "A"]).reshape(-1, *tail)

        if not digest:
            if role != "constant" and not _fuses_as_usual(read().view(dtype), role):
                return None
            digest = Source.of(load()).digest
        return Source(shape, dtype, digest, load)

    def offsets_of(self, digest: str) -> list[int]:
        """The initializers that one of the blueprint's layers took a tensor from, as it was."""
        return [at for at, each in self._initializers.items() if each.get("digest") == digest]

    @cached_property
    def _plain(self) -> Checkpoint:
        return Checkpoint.of(self.blueprint.unpacked(), self._target, self._pool)

    @cached_property
    def _initializers(self) -> dict[int, Mapping[str, Any]]:
        return {
            each["offset"]: each for each in (self.blueprint.origins or {}).get("initializers", ())
        }

    def _replaced(self, base: Checkpoint, tensors: Mapping[int, Source]) -> Checkpoint:
        constants, layers = dict[int, Constant](), defaultdict[int, dict[str, Source]](dict)
        for offset, source in tensors.items():
            number, role = (self._initializers[offset][name] for name in ("value", "role"))
            if role != "constant":
                layers[number][role] = source
            else:
                constants[number] = source if source.shape[0] >= TABLE_BYTES else source.load()
        return base.replaced(constants, layers) if tensors else base


def _fuses_as_usual(values: np.ndarray, role: str) -> bool:
    """Whether the passes would keep these numbers: adding a bias loses a zero's sign."""
    return is_moderate(values) and not (role == "bias" and np.signbit(values[values == 0]).any())
