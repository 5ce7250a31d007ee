"""A layer with weights: one look-up in the cache, and the kernels that read the entry."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np

from packwell.cache import Entry, EntrySource
from packwell.graph.lowering.windows import DATATYPE_OF, Windows
from packwell.operators import PackedFilter, Quantization, Source
from packwell_kernels.gemm.epilogue import RESIDUAL, Stage
from packwell_kernels.runtime.program import aligned_empty
from packwell_kernels.targets import Target


class Layer:
    """Takes the attributes of a Layer node, and keeps none of its unpacked weights."""

    def __init__(
        self,
        cache: EntrySource,
        target: Target,
        *,
        kind: str,
        weights: Source,
        bias: Source | None,
        groups: int,
        window: Mapping[str, Any],
        stages: Sequence[Sequence[Any]] = (),
        quantization: Mapping[str, Any] | None = None,
    ) -> None:
        self.kind = kind
        self.windows = Windows(**window) if window else None
        self.stages = [Stage(name, tuple(constants)) for name, *constants in stages]
        rows, columns = (self.windows or Windows([1])).pair
        create: Callable[..., PackedFilter] = partial(
            PackedFilter,
            kind,
            dtype=DATATYPE_OF[weights.dtype],
            target=target,
            stride=(rows.stride, columns.stride),
            dilation=(rows.dilation, columns.dilation),
            groups=groups,
            **(_quantization(**quantization) if quantization else {}),
        )
        self.packed = create(weights, bias, cache=cache, stages=self.stages)
        weights, bias = replace(weights, load=_never), bias and replace(bias, load=_never)
        self._create_again = partial(create, weights, bias, cache=Unshared(self.packed.entry))

    @cached_property
    def before_residual(self) -> tuple[PackedFilter, list[Stage]]:
        """The filter up to its residual, and the stages left, for a sum that broadcasts."""
        cut = [stage.name for stage in self.stages].index(RESIDUAL)
        return self._create_again(stages=self.stages[:cut]), self.stages[cut + 1 :]


@dataclass(frozen=True)
class Unshared:
    """An entry source that is no cache. It gives `entry`, or else packs into plain memory."""

    entry: Entry | None = None

    def acquire(
        self, key: str, layout: str, nbytes: int, pack: Callable[[np.ndarray], None]
    ) -> Entry:
        if self.entry:
            return self.entry
        data = aligned_empty([nbytes], np.dtype(np.uint8))
        data[:] = 0
        pack(data)
        return Entry(key, False, data, lambda: None)

    @contextmanager
    def transaction(self) -> Iterator["Unshared"]:
        yield self


def _quantization(
    *,
    weights_scale: np.ndarray,
    weights_zero_point: np.ndarray,
    output_min: int,
    output_max: int,
    **rest: Any,
) -> dict[str, Any]:
    scales, zero_points = tuple(weights_scale.tolist()), tuple(weights_zero_point.tolist())
    quantization = Quantization(weights_scales=scales, weights_zero_points=zero_points, **rest)
    return {"quantization": quantization, "bounds": (output_min, output_max)}


def _never() -> NoReturn:
    raise AssertionError("these weights are already packed")
