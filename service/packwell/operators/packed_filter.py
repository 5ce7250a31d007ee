"""Joins the cache to the kernels: it makes a filter's key, packs on a miss, and plans steps."""

import copy
import json
import time
from collections.abc import Mapping, Sequence

import numpy as np
from blake3 import blake3

from packwell.cache import EntrySource, WeightsCache
from packwell.errors import InvalidParameter
from packwell.operators.parameters import axis_length, invalid_value
from packwell.operators.process import seconds_spent
from packwell.operators.quantization import Quantization
from packwell.operators.source import Source
from packwell.operators.windows import windows_of
from packwell_kernels.conv.filters import Filter, Problem
from packwell_kernels.conv.fingerprints import layout_name
from packwell_kernels.conv.methods import choose_method
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.epilogue import Epilogue, Stage
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Step
from packwell_kernels.targets import Target

_AXES = {
    4: ("output channel count", "kernel height", "kernel width", "input channel count"),
    2: ("output channel count", "input channel count"),
}


class PackedFilter:
    """A filter of an operator or of a model's layer. Creating one is exactly one look-up.

    `kind` is "convolution2d", "deconvolution2d" or "fully_connected". The output goes through
    `stages`, and is then clamped to `bounds`. An 8-bit filter has either a `quantization`, or
    `weights_zero_points` and stages that take the input's parameters from the run.
    """

    def __init__(
        self,
        kind: str,
        weights: Array | Source,
        bias: Array | Source | None,
        *,
        dtype: DataType,
        target: Target,
        cache: EntrySource | None = None,
        stride: Pair = (1, 1),
        dilation: Pair = (1, 1),
        groups: int = 1,
        quantization: Quantization | None = None,
        stages: Sequence[Stage] = (),
        bounds: tuple[float, float] | None = None,
        weights_zero_points: tuple[int, ...] = (0,),
    ) -> None:
        assert bool(quantization) == (dtype.quantized and not stages)
        sources = filter_sources(dtype, {"weights": weights, "bias": bias})
        outputs, height, width, inputs = filter_shape(kind, sources, groups)
        zero_points = quantization.weights_zero_points if quantization else weights_zero_points
        self.filter = Filter(
            dtype,
            kind == "deconvolution2d",
            groups,
            inputs,
            outputs // groups,
            windows_of((height, width), stride, dilation),
            quantization.input_zero_point if quantization else 0,
            zero_points[:1] if len(set(zero_points)) == 1 else zero_points,
        )
        stages = list(stages)
        if quantization:
            stages = quantization.stages(*(bounds or dtype.limits))
        elif bounds and bounds != dtype.limits:
            stages.append(Stage("clamp", bounds))
        self._target, self._method = target, (method := choose_method(self.filter, target))
        self.method = method.name
        self._compile(stages)

        def pack(packed: Array) -> None:
            values = sources["weights"].load().reshape(outputs, height, width, inputs)
            offsets = sources["bias"].load() if "bias" in sources else np.zeros(outputs, dtype.bias)
            started = time.perf_counter()
            method.pack(values, offsets, packed)
            seconds_spent["pack"] += time.perf_counter() - started

        cache = WeightsCache() if cache is None else cache
        self.entry = cache.acquire(
            _key(kind, self.filter, sources),
            layout_name(method.layout, dtype, target),
            method.nbytes,
            pack,
        )

    def with_stages(self, stages: Sequence[Stage]) -> "PackedFilter":
        """The same entry with another epilogue. It makes no look-up."""
        other = copy.copy(self)
        other._compile(stages)
        return other

    def _compile(self, stages: Sequence[Stage]) -> None:
        self._stages, self.kernels = stages, self._method.kernels(stages)
        self.result = Epilogue.of(self.filter.dtype, stages).result.numpy
        if self._target.runs_here:
            # Asking for an address compiles the code: now, so that no setup has to.
            _ = [k.address for k in self.kernels], [task.address for task in self._method.tasks]

    def steps(
        self, source: Image, result: Image, padding: Pair, threads: int, is_listed: bool = False
    ) -> list[Step]:
        """Plan steps on (source, result), and then the residual if a stage adds one.

        `padding` is the top and left padding. Any value is safe, as is any size of result.
        """
        assert source.channels == self.filter.groups * self.filter.group_in
        assert (result.batch, result.channels) == (source.batch, self.filter.channels)
        return self._method.steps(
            self.entry.data, Problem(self._stages, source, result, padding, threads, is_listed)
        )


def filter_sources(
    dtype: DataType, tensors: Mapping[str, Array | Source | None]
) -> dict[str, Source]:
    """Check the weights and the bias, and convert them to the types that are hashed and packed."""
    if tensors.get("weights") is None:
        raise InvalidParameter("the tensor weights is missing: it is required")
    wanted = {"weights": dtype.numpy, "bias": dtype.bias}
    sources = {}
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        given = tensor if isinstance(tensor, Source) else np.asarray(tensor)
        accepted = ["float16", "float32"] if dtype.name == "f16" else [wanted[name].name]
        if given.dtype.name not in accepted:
            raise InvalidParameter(
                f"{name} has dtype {given.dtype.name}: with dtype={dtype.name!r} "
                f"it must be {' or '.join(accepted)}"
            )
        if given.dtype.name != wanted[name].name:
            given = _converted(
                name, given.load() if isinstance(given, Source) else given, wanted[name]
            )
        sources[name] = given if isinstance(given, Source) else Source.of(given)
    return sources


def _converted(name: str, array: Array, dtype: np.dtype[np.generic]) -> Array:
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(dtype)
    except FloatingPointError:
        largest = float(np.abs(array[np.isfinite(array)]).max())
        raise invalid_value(
            f"a value of {name}", largest, "within the range of dtype f16"
        ) from None


def filter_shape(
    kind: str, sources: Mapping[str, Source], groups: int
) -> tuple[int, int, int, int]:
    """Check the tensors' shapes. Return the outputs, the height, the width and a group's inputs."""
    shape, axes = sources["weights"].shape, _AXES[2 if kind == "fully_connected" else 4]
    if len(shape) != len(axes):
        raise invalid_value("the shape of weights", shape, f"[{', '.join(axes)}]")
    outputs, *window, inputs = (
        axis_length(f"the {axis}", n) for axis, n in zip(axes, shape, strict=True)
    )
    if outputs % groups:
        raise invalid_value("groups", groups, f"a divisor of the {outputs} output channels")
    if "bias" in sources and sources["bias"].shape != (outputs,):
        raise invalid_value(
            "the shape of bias", sources["bias"].shape, f"({outputs},), as the outputs"
        )
    height, width = window or (1, 1)
    return outputs, height, width, inputs


def _key(kind: str, filter_: Filter, sources: Mapping[str, Source]) -> str:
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
    return blake3(json.dumps(fields, separators=(",", ":")).encode()).hexdigest()
