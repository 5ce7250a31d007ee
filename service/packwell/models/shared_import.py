"""An imported model, from which those with other weights or an adapter follow without an import."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType

import numpy as np

from packwell.formats.peft.adapter import AdapterSource
from packwell.graph.conversions import CONVERSIONS
from packwell.graph.ir import TABLE_BYTES
from packwell.graph.magnitudes import is_moderate
from packwell.graph.origins import InitializerRecord
from packwell.graph.serialization import SerializedGraph
from packwell.lru_cache import LruCache
from packwell.models.adapters.adaptation import Adaptation
from packwell.models.checkpoint import Checkpoint, Constant
from packwell.operators import Source, ThreadPool
from packwell_kernels.targets import Target

_KEPT_ADAPTATIONS = 16  # shapes of adapters


class SharedImport:
    """An initializer goes by the offset of its bytes, which is the same in all their files."""

    def __init__(self, blueprint: SerializedGraph, target: Target, pool: ThreadPool) -> None:
        self.blueprint, self._target, self._pool = blueprint, target, pool
        self._defaults = blueprint.defaults
        self._adaptations: LruCache[Adaptation] = LruCache(_KEPT_ADAPTATIONS)

    def checkpoint(
        self,
        tensors: Mapping[int, Source] = MappingProxyType({}),
        adapter: AdapterSource | None = None,
    ) -> Checkpoint:
        """Return the model with other `tensors`, each from `tensor`, and with an adapter."""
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
        """Return the weight that an initializer with other bytes would become.

        Return None if that takes a full import. With the `digest` from an earlier call, nothing is
        read now.
        """
        if not (record := self._initializers.get(offset)):
            return None

        def values() -> np.ndarray:
            return read().view(record["dtype"]).reshape(record["shape"])

        if not digest and record["must_be_moderate"] and not is_moderate(values()):
            return None
        if record["role"] == "constant":
            nbytes = math.prod(record["shape"]) * np.dtype(record["dtype"]).itemsize
            made = Source((nbytes,), np.dtype(np.uint8), digest, read)
        else:
            conversion = CONVERSIONS[record["role"]](*record["conversion"])
            made = replace(record["converted"], load=lambda: conversion.convert(values()))
        return replace(made, digest=digest or Source.of(made.load()).digest)

    def offsets_of(self, digest: str) -> list[int]:
        """Return the initializers that were converted into the tensor with this digest."""
        return [
            offset
            for offset, record in self._initializers.items()
            if "converted" in record and record["converted"].digest == digest
        ]

    @cached_property
    def _plain(self) -> Checkpoint:
        return Checkpoint.of(self.blueprint.unpacked(), self._target, self._pool)

    @cached_property
    def _initializers(self) -> dict[int, InitializerRecord[int]]:
        return {record["offset"]: record for record in self.blueprint.origins["initializers"]}

    def _replaced(self, base: Checkpoint, tensors: Mapping[int, Source]) -> Checkpoint:
        constants, layers = dict[int, Constant](), defaultdict[int, dict[str, Source]](dict)
        for offset, source in tensors.items():
            record = self._initializers[offset]
            if record["role"] != "constant":
                layers[record["value"]][record["role"]] = source
            elif source.shape[0] >= TABLE_BYTES:
                constants[record["value"]] = source
            else:
                constants[record["value"]] = source.load()
        return base.replaced(constants, layers) if tensors else base
