"""Chooses a filter's method and compiles its kernels, which all weights of one geometry share."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from blake3 import blake3

from packwell.cache.records import Request
from packwell.operators.process import seconds_spent
from packwell.operators.source import Source
from packwell_kernels.conv.filters import Filter, Problem
from packwell_kernels.conv.fingerprints import layout_name
from packwell_kernels.conv.methods import choose_method
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.epilogue import Epilogue, Stage
from packwell_kernels.gemm.low_rank import LowRank
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Memory, Step
from packwell_kernels.targets import Target


class FilterKernels:
    """Packs weights and plans steps for one geometry, target and epilogue. It holds no weights.

    Of `stages` it keeps only the names and how many constants each takes, so layers that differ in
    those constants can share it.
    """

    def __init__(self, filter_: Filter, target: Target, stages: Sequence[Stage]) -> None:
        self.filter, self.target = filter_, target
        self._method = method = choose_method(filter_, target)
        self.method = method.name
        self._layout = layout_name(method.layout, filter_.dtype, target, filter_.weight_format)
        self.stages = [Stage(name, (0.0,) * len(constants)) for name, constants in stages]
        self.kernels = method.kernels(self.stages)
        self.result = Epilogue.of(filter_.dtype, stages).result.numpy
        if target.runs_here:
            # Asking for an address compiles the code: now, so that no setup has to.
            for kernel in self.kernels:
                _ = kernel.address
            for task in method.tasks:
                _ = task.address

    def request(
        self,
        key: str,
        sources: Mapping[str, Source],
        label: str = "",
        read: Callable[[Source], Array] = lambda source: source.load(),
    ) -> Request:
        """Return the request by which a cache looks these weights up, and packs them on a miss."""
        return Request(
            key, self._layout, self._method.nbytes, partial(self._pack, sources, read), label
        )

    def constants(self, stages: Sequence[Stage]) -> Array:
        """Return the constants of these stages as the bytes that `steps` takes."""
        return np.ascontiguousarray(self._method.constants(stages)).reshape(-1).view(np.uint8)

    def steps(
        self,
        packed: Memory,
        constants: Memory,
        source: Image,
        result: Image,
        padding: Pair,
        threads: int,
        is_listed: bool = False,
        low_rank: LowRank | None = None,
        is_batch_invariant: bool = False,
    ) -> list[Step]:
        """Plan the steps. Their operands are the source, the result and any residual.

        `padding` is the top and left padding. Any value is safe, as is any size of result. With
        `is_listed`, the steps compute only the rows that a list names.
        """
        assert source.channels == self.filter.groups * self.filter.group_in
        assert (result.batch, result.channels) == (source.batch, self.filter.channels)
        problem = Problem(self.stages, constants, source, result, padding, threads, is_listed)
        problem = problem._replace(low_rank=low_rank, is_batch_invariant=is_batch_invariant)
        return self._method.steps(packed, problem)

    def _pack(
        self, sources: Mapping[str, Source], read: Callable[[Source], Array], packed: Array
    ) -> None:
        filter_ = self.filter
        down, across = filter_.windows
        weights = read(sources["weights"]).reshape(filter_.channels, down.size, across.size, -1)
        if "bias" in sources:
            bias = read(sources["bias"])
        else:
            bias = np.zeros(len(weights), filter_.dtype.bias)
        started = time.perf_counter()
        self._method.pack(weights, bias, packed)
        seconds_spent["pack"] += time.perf_counter() - started


def cache_key(kind: str, filter_: Filter, sources: Mapping[str, Source]) -> str:
    """Make the cache key. Finalized caches rely on it being the same on every CPU and release."""
    fields = [
        kind,
        filter_.dtype.name,
        sources["weights"].digest,
        sources["bias"].digest if "bias" in sources else None,
        filter_.groups,
        [window.stride for window in filter_.windows],
        [window.dilation for window in filter_.windows],
        filter_.input_zero_point,
        filter_.weights_zero_points,
    ]
    if filter_.weight_format:
        fields += filter_.weight_format.name, filter_.group_in
    return blake3(json.dumps(fields, separators=(",", ":")).encode()).hexdigest()
