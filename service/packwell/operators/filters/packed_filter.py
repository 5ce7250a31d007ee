"""Joins the cache to the kernels: checks a filter's tensors, and looks up their packed form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from packwell.cache import EntrySource, WeightsCache
from packwell.errors import InvalidParameter
from packwell.operators.filters.filter_kernels import FilterKernels, cache_key
from packwell.operators.filters.integer_sums import check_int32_sums, middle_of_sums
from packwell.operators.filters.quantization import Quantization
from packwell.operators.parameters import axis_length, invalid_value
from packwell.operators.source import Source
from packwell.operators.windows import windows_of
from packwell_kernels.conv.filters import Filter
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.epilogue import Stage
from packwell_kernels.geometry import Image, Pair
from packwell_kernels.runtime.program import Step
from packwell_kernels.targets import Target

_FILTER_AXES = ("output channel count", "kernel height", "kernel width", "input channel count")
_MATRIX_AXES = ("output channel count", "input channel count")


class PackedFilter:
    """Holds a filter with its packed weights. Creating one is exactly one look-up.

    `checked_filter` describes the arguments.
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
    ) -> None:
        self.filter, stages, sources = checked_filter(
            kind,
            weights,
            bias,
            dtype,
            stride,
            dilation,
            groups,
            quantization,
            stages,
            bounds,
        )
        self._filter_kernels = filter_kernels = FilterKernels(self.filter, target, stages)
        self.method = filter_kernels.method
        self.kernels = filter_kernels.kernels
        self._constants = filter_kernels.constants(stages)
        if cache is None:
            cache = WeightsCache()
        request = filter_kernels.request(cache_key(kind, self.filter, sources), sources)
        self.entry = cache.acquire(request.key, request.layout, request.nbytes, request.pack)

    def steps(self, source: Image, result: Image, padding: Pair, threads: int) -> list[Step]:
        """Plan the steps on these weights, as `FilterKernels.steps` does."""
        return self._filter_kernels.steps(
            self.entry.data, self._constants, source, result, padding, threads
        )


class CheckedFilter(NamedTuple):
    """A filter's geometry, its whole epilogue, and its weights and bias by name."""

    filter: Filter
    stages: list[Stage]
    sources: dict[str, Source]


def checked_filter(
    kind: str,
    weights: Array | Source,
    bias: Array | Source | None,
    dtype: DataType,
    stride: Pair,
    dilation: Pair,
    groups: int,
    quantization: Quantization | None = None,
    stages: Sequence[Stage] = (),
    bounds: tuple[float, float] | None = None,
    weights_zero_points: tuple[int, ...] = (0,),
) -> CheckedFilter:
    """Check a filter's tensors and parameters, and return them in the kernels' terms.

    `kind` is "convolution2d", "deconvolution2d" or "fully_connected". The output goes through
    `stages`, and is then clamped to `bounds`. An 8-bit filter has either a `quantization`, or
    `weights_zero_points` and stages that take the input's scale and zero point from the run.
    """
    assert bool(quantization) == (dtype.quantized and not stages)
    sources = filter_sources(dtype, {"weights": weights, "bias": bias})
    outputs, height, width, inputs = filter_shape(kind, sources, groups)
    zero_points = quantization.weights_zero_points if quantization else weights_zero_points
    if len(set(zero_points)) == 1:
        zero_points = zero_points[:1]  # Equal zero points have the same cache key as a single one.
    filter_ = Filter(
        dtype,
        kind == "deconvolution2d",
        groups,
        inputs,
        outputs // groups,
        windows_of((height, width), stride, dilation),
        quantization.input_zero_point if quantization else 0,
        zero_points,
    )
    stages = list(stages)
    if quantization:
        middles = middle_of_sums(filter_, sources["weights"])
        stages = quantization.stages(*(bounds or dtype.limits), middles)
    elif dtype.quantized:
        check_int32_sums(filter_, sources["weights"])
    elif bounds and bounds != dtype.limits:
        stages.append(Stage("clamp", bounds))
    return CheckedFilter(filter_, stages, sources)


def filter_sources(
    dtype: DataType, tensors: Mapping[str, Array | Source | None]
) -> dict[str, Source]:
    """Check the weights and the bias, and convert them to the types that are hashed and packed."""
    if tensors.get("weights") is None:
        raise InvalidParameter("the tensor weights is missing: it is required")
    stored_dtypes = {"weights": dtype.numpy, "bias": dtype.bias}
    sources = {}
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Source):
            tensor = np.asarray(tensor)
        stored = stored_dtypes[name]
        accepted = ["float16", "float32"] if dtype.name == "f16" else [stored.name]
        if tensor.dtype.name not in accepted:
            raise InvalidParameter(
                f"{name} has dtype {tensor.dtype.name}: with dtype={dtype.name!r} "
                f"it must be {' or '.join(accepted)}"
            )
        if tensor.dtype.name != stored.name:
            array = tensor.load() if isinstance(tensor, Source) else tensor
            tensor = _converted(name, array, stored)
        sources[name] = tensor if isinstance(tensor, Source) else Source.of(tensor)
    return sources


def _converted(name: str, array: Array, dtype: np.dtype[np.generic]) -> Array:
    """Convert between float types, and refuse a finite value that f16 cannot hold."""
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
    shape = sources["weights"].shape
    axes = _MATRIX_AXES if kind == "fully_connected" else _FILTER_AXES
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
