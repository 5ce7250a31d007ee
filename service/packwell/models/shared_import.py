"""Makes the checkpoints of fine-tunes and adapters from the import of one model like them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

import numpy as np

from packwell.formats.peft.adapter import AdapterSource
from packwell.graph.conversions import CONVERSIONS
from packwell.graph.ir import FLOAT32, TABLE_BYTES
from packwell.graph.magnitudes import is_moderate
from packwell.graph.origins import TensorRecord
from packwell.graph.serialization import SerializedGraph
from packwell.lru_cache import LruCache
from packwell.models.adapters.adaptation import Adaptation
from packwell.models.checkpoint import Checkpoint, Constant
from packwell.models.precision import Precision
from packwell.operators import Source, ThreadPool
from packwell_kernels.targets import Target

_KEPT_ADAPTATIONS = 16  # shapes of adapters


class SharedImport:
    """One import, from which all models follow that differ only in tensors that it never read."""

    def __init__(
        self,
        graph: SerializedGraph,
        target: Target,
        pool: ThreadPool,
        precision: Precision | None = None,
    ) -> None:
        self.graph, self._target, self._pool = graph, target, pool
        self._precision = precision
        self._defaults = graph.defaults
        self._adaptations: LruCache[Adaptation] = LruCache(_KEPT_ADAPTATIONS)

    def checkpoint(
        self,
        weights: Mapping[str, Source] = MappingProxyType({}),
        adapter: AdapterSource | None = None,
    ) -> Checkpoint:
        """Return the model with an adapter, and with `weights` in place of the named tensors.

        Each of `weights` comes from `weight_from`.
        """
        if adapter:
            adaptation = self._adaptations.get(
                self,
                adapter.digests.get("shape") or adapter.read().shape,
                lambda: Adaptation(
                    self.graph, adapter.read(), self._target, self._pool, self._precision
                ),
            )
            checkpoint = adaptation.apply(self._replaced(adaptation.base, weights), adapter)
        else:
            checkpoint = self._replaced(self._plain, weights)
        return replace(checkpoint, defaults=self._defaults, reimport=self.graph.reimport)

    def weight_from(
        self, name: str, read: Callable[[], np.ndarray], digest: str = ""
    ) -> Source | None:
        """Return the weight that a tensor would become, or None if that takes a full import.

        `read` gives the tensor's bytes. With the weight's `digest`, which an earlier call found,
        nothing is read now.
        """
        if not (record := self._records.get(name)):
            return None

        dtype = FLOAT32 if record.get("is_widened") else np.dtype(record["dtype"])

        def values() -> np.ndarray:
            stored = read().view(record["dtype"]).reshape(record["shape"])
            return stored.astype(dtype, copy=False)

        if not digest and record["must_be_moderate"] and not is_moderate(values()):
            return None
        if record["role"] == "constant":
            nbytes = math.prod(record["shape"]) * dtype.itemsize
            weight = Source(
                (nbytes,), np.dtype(np.uint8), digest, lambda: values().ravel().view(np.uint8)
            )
        else:
            conversion = CONVERSIONS[record["role"]](*record["conversion"])
            weight = replace(record["converted"], load=lambda: conversion.convert(values()))
        return replace(weight, digest=digest or Source.of(weight.load()).digest)

    def tensors_behind(self, digest: str) -> list[str]:
        """Name the tensors that the import converted into the weight with this digest."""
        return [
            name
            for name, record in self._records.items()
            if "converted" in record and record["converted"].digest == digest
        ]

    @cached_property
    def _plain(self) -> Checkpoint:
        return Checkpoint.of(self.graph.graph(), self._target, self._pool, self._precision)

    @cached_property
    def _records(self) -> dict[str, TensorRecord[int]]:
        return {record["name"]: record for record in self.graph.origins["tensors"]}

    def _replaced(self, base: Checkpoint, weights: Mapping[str, Source]) -> Checkpoint:
        if not weights:
            return base
        constants: dict[int, Constant] = {}
        layers: dict[int, dict[str, Source]] = defaultdict(dict)
        for name, source in weights.items():
            record = self._records[name]
            if record["role"] != "constant":
                layers[record["value"]][record["role"]] = source
            elif source.shape[0] >= TABLE_BYTES:
                constants[record["value"]] = source
            else:
                constants[record["value"]] = source.load()
        return base.replaced(constants, layers)
