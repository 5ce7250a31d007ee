"""Defines `Operator`, the base class that reads parameters, checks shapes and makes plans."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from packwell.cache import Entry
from packwell.errors import UnsupportedParameter
from packwell.operators.budget import Budget, Meter
from packwell.operators.parameters import (
    Parameters,
    axis_length,
    error_context,
    invalid_value,
    items,
    read_dtype,
    whole_number,
)
from packwell.operators.plan import Plan, Shape, Signature, TensorSpec, nbytes
from packwell.operators.process import ThreadPool, default_pool, find_target, planned_runs
from packwell.operators.variants import Variant, VariantCache
from packwell.operators.windows import OutputAxis
from packwell_kernels.datatypes import Array
from packwell_kernels.geometry import Image
from packwell_kernels.runtime import direct_call
from packwell_kernels.runtime.program import Location, Step
from packwell_kernels.runtime.reshape import BoundStep, Frame, Reshaper, Template
from packwell_kernels.runtime.symbols import Trace

_INPUT, _OUTPUT = 0, 1  # positions in a pair of channel counts


@dataclass(frozen=True)
class Outline:
    """Holds the shapes and the cost of a run, which are checked before its steps are planned."""

    source: Image
    result: Image
    path: str  # the name of the method, which `Plan.path` shows
    taps: int  # multiply-adds for each output value
    axes: Sequence[OutputAxis] = ()  # of the output, if the operator has windows


class Operator(ABC):
    """Computes one operation on arrays of any shape. It is immutable once it is constructed.

    A subclass reads its parameters within `_reading`, and implements `_outline` and `_steps`.
    """

    type: ClassVar[str]
    """The operator's name in HTTP requests and in the store."""
    weighted: ClassVar[bool] = False
    option_readers: ClassVar[Mapping[str, Callable[[str, Any], Any]]] = {}
    """The parser of each option that `setup` takes."""

    entry: Entry | None = None
    """The cache entry of the packed weights, if there are any."""
    _check_values: Callable[..., None] | None = None
    _last: tuple[object, Plan] | None = None
    _frozen = False

    @contextmanager
    def _reading(self, target: str | None, /, **arguments: object) -> Iterator[Parameters]:
        """Wrap a constructor's body: read the common parameters, then refuse unknown ones."""
        parameters = Parameters(arguments)
        with error_context(type(self).__name__):
            self._target = find_target(target)
            self._dtype = read_dtype(parameters)
            for name, read in self.option_readers.items():
                parameters.optional(name, read)
            yield parameters
            parameters.refuse_unknown()
        direct_call.prepare()
        self._variants: VariantCache[Variant] = VariantCache()
        self._parameters = MappingProxyType(parameters.accepted)
        self._frozen = True

    def _read_channels(
        self, parameters: Parameters, channels: tuple[int, int] | None = None
    ) -> None:
        """Read the pixel strides. Only an operator with weights passes `channels`, in and out."""
        if channels is None and (count := parameters.optional("channels", axis_length)):
            channels = count, count
        self._channels = channels
        self._input_stride = parameters.optional("input_pixel_stride", axis_length)
        self._output_stride = parameters.optional("output_pixel_stride", axis_length)
        if channels:
            self._pixel_strides(channels)

    def _pixel_strides(self, channels: tuple[int, int]) -> tuple[int, int]:
        """Return the input's and the output's pixel strides, which must hold these channels."""
        strides = self._input_stride or channels[0], self._output_stride or channels[1]
        for name, stride, used in zip(("input", "output"), strides, channels, strict=True):
            if stride < used:
                raise invalid_value(f"{name}_pixel_stride", stride, f"at least the {used} channels")
        return strides

    def __setattr__(self, name: str, value: object) -> None:
        if self._frozen and name != "_last":
            raise AttributeError(f"{type(self).__name__} is immutable: cannot set {name}")
        super().__setattr__(name, value)

    @property
    def parameters(self) -> dict[str, Any]:
        """The normalized parameters, which with the weights create the same operator again."""
        return dict(self._parameters)

    @property
    def entries(self) -> tuple[Entry, ...]:
        """The cache entries that it uses, as `Model.entries` lists a model's."""
        return (self.entry,) if self.entry else ()

    @property
    def setup_options(self) -> tuple[str, ...]:
        """The names of the options that `setup` takes."""
        return tuple(self.option_readers)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._input_specs(self._free_image(_INPUT, self._input_stride))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._output_specs(self._free_image(_OUTPUT, self._output_stride))

    def _free_image(self, side: int, stride: int | None) -> Image:
        """Describe the input or the output before a shape is known, with -1 for a free size."""
        channels = self._channels[side] if self._channels else self._input_stride or -1
        return Image(-1, -1, -1, channels, stride or channels)

    def _shape(self, image: Image) -> Shape:
        """Return the shape of the array that holds an image."""
        return image.batch, image.height, image.width, image.pixel_stride

    def _input_specs(self, source: Image) -> tuple[TensorSpec, ...]:
        return (TensorSpec("input", self._dtype.numpy, self._shape(source)),)

    def _output_specs(self, result: Image) -> tuple[TensorSpec, ...]:
        return (TensorSpec("output", self._dtype.numpy, self._shape(result)),)

    def _source(self, shape: Shape, axes: str = "NHWC") -> Image:
        """Check the shape of an input array, and return the image that it holds."""
        if len(shape) != len(axes):
            raise invalid_value("the input shape", shape, f"of {len(axes)} axes, {axes}")
        batch, height, width, stride = (shape[axes.index(axis)] for axis in "NHWC")
        size = axis_length("the input height", height), axis_length("the input width", width)
        return Image(batch, *size, self._input_channels(stride), stride)

    def _input_channels(self, length: int) -> int:
        """Check the length of the input's channel axis, and return how many channels are used."""
        expected = self._free_image(_INPUT, self._input_stride)
        if expected.pixel_stride not in (-1, axis_length("the input's channel count", length)):
            what = "input_pixel_stride" if self._input_stride else "the operator's channel count"
            raise invalid_value(
                "the input's channel axis", length, f"{what}, {expected.pixel_stride}"
            )
        return self._channels[0] if self._channels else length

    def _result(self, source: Image, sizes: Iterable[int]) -> Image:
        """Check the output's height and width, and return its image."""
        height, width = sizes
        channels = self._channels or (source.channels, source.channels)
        size = axis_length("the output height", height), axis_length("the output width", width)
        return Image(source.batch, *size, channels[1], self._pixel_strides(channels)[1])

    @abstractmethod
    def _outline(self, shape: Shape, **options: Any) -> Outline:
        """Check an input shape and the setup options, and describe the run that they give."""

    def _signature(self, shape: Shape, outline: Outline) -> Signature:
        """Describe the arrays that the plan takes and returns."""
        inputs, outputs = self._input_specs(outline.source), self._output_specs(outline.result)
        sparse = outline.result.pixel_stride > outline.result.channels
        return Signature(type(self).__name__, inputs, outputs, sparse, self._check_values)

    @abstractmethod
    def _steps(self, outline: Outline, threads: int) -> Sequence[Step]:
        """Plan the steps, once for all shapes: the outline's sizes are symbols."""

    def _bound_steps(self, outline: Outline, operands: int, threads: int) -> Iterable[BoundStep]:
        """Pair each step with the locations of its operands, which are the plan's arrays."""
        locations = [Location(slot) for slot in range(operands)]
        return ((step, locations) for step in self._steps(outline, threads))

    def _reshape(self, outline: Outline, operands: int, threads: int, meter: Meter) -> Frame:
        """Size a variant for this outline, and plan one first if none fits."""
        source, result = outline.source, outline.result

        def make_variant(trace: Trace) -> Variant:
            planned_runs["planned"] += 1
            symbols: list[Any] = trace.inputs
            batch, height, width, output_height, output_width, *axes = symbols
            symbolic = replace(
                outline,
                source=source._replace(batch=batch, height=height, width=width),
                result=result._replace(batch=batch, height=output_height, width=output_width),
                axes=[OutputAxis(*axes[n : n + 3]) for n in range(0, len(axes), 3)],
            )
            template = Template(trace)
            template.add_program(self._bound_steps(symbolic, operands, threads))
            return Variant(Reshaper(template))

        key = threads, source.channels, source.pixel_stride
        sizes = [
            source.batch,
            *source.size,
            *result.size,
            *(n for axis in outline.axes for n in axis),
        ]
        _, frame = self._variants.reshape(key, sizes, make_variant, meter)
        return frame

    def _options(self, arguments: Mapping[str, object]) -> dict[str, Any]:
        """Parse the options of a setup. Those given at creation are the defaults."""
        options = Parameters(arguments)
        for name, read in self.option_readers.items():
            options.optional(name, read, self._parameters.get(name))
        options.refuse_unknown()
        return options.accepted

    def setup(
        self,
        shape: Sequence[int],
        /,
        *,
        pool: ThreadPool | None = None,
        budget: Budget | None = None,
        **options: Any,
    ) -> Plan:
        """Check an input shape and plan its runs. It makes no look-up in the cache."""
        with error_context(type(self).__name__):
            if not self._target.runs_here:
                raise UnsupportedParameter(f"this CPU cannot run target {self._target.name!r}")
            pool = pool or default_pool()
            if not isinstance(pool, ThreadPool):
                raise invalid_value("pool", pool, "a ThreadPool")
            lengths = tuple(whole_number("an axis of the input", n, 0) for n in items(shape))
            outline = self._outline(lengths, **self._options(options))
            signature = self._signature(lengths, outline)
            result = outline.result
            values = result.batch * result.height * result.width * result.channels
            Budget().check(nbytes(signature.inputs[0]))  # No size may overflow.
            meter = Meter(budget or Budget())
            meter.charge(sum(map(nbytes, signature.outputs)), values * outline.taps)
            operands = len(signature.inputs) + len(signature.outputs)
            frame = self._reshape(outline, operands, pool.threads, meter)
            meter.charge(frame.table_bytes + pool.threads * frame.scratch_bytes)
            (program,), _ = frame.programs()
        return Plan(signature, outline.path, program, pool, self.entry)

    def __call__(
        self,
        x: Array,
        /,
        *others: Array,
        out: Any = None,
        pool: ThreadPool | None = None,
        budget: Budget | None = None,
        **options: Any,
    ) -> Any:
        """Run on these inputs. The last call's plan is used again if it had the same arguments."""
        shape = x.shape if isinstance(x, np.ndarray) else np.shape(x)
        key = shape, pool, budget, options and repr(options)
        last = self._last
        if last is None or last[0] != key:
            last = self._last = key, self.setup(shape, pool=pool, budget=budget, **options)
        return last[1].run(x, *others, out=out, budget=budget)
