"""The base class of the operators: parameters, pixel strides, setup and calling."""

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
from packwell.operators.variants import Variants
from packwell.operators.windows import OutputAxis
from packwell_kernels.datatypes import Array
from packwell_kernels.geometry import Image
from packwell_kernels.runtime import direct_call
from packwell_kernels.runtime.program import Location, Step
from packwell_kernels.runtime.reshape import BoundStep, Frame, Reshaper, Template
from packwell_kernels.runtime.symbols import Trace

__all__ = ["Operator", "Outline", "TensorSpec"]


@dataclass(frozen=True)
class Outline:
    """The shapes and the cost of a run, which are checked before its steps are planned."""

    source: Image
    result: Image
    path: str
    taps: int  # multiply-adds for each output value
    axes: Sequence[OutputAxis] = ()  # if it has windows


class Operator(ABC):
    """An immutable operator. A subclass reads its parameters, and has `_outline` and `_steps`."""

    type: ClassVar[str]
    weighted: ClassVar[bool] = False
    option_readers: ClassVar[Mapping[str, Callable[[str, Any], Any]]] = {}

    entry: Entry | None = None
    _check_values: Callable[..., None] | None = None
    _last: tuple[object, Plan] | None = None
    _frozen = False

    @contextmanager
    def _reading(self, target: str | None, /, **given: object) -> Iterator[Parameters]:
        """Wrap a constructor's body: read the common parameters, then refuse unknown ones."""
        parameters = Parameters(given)
        with error_context(type(self).__name__):
            self._target = find_target(target)
            self._dtype = read_dtype(parameters)
            for name, read in self.option_readers.items():
                parameters.optional(name, read)
            yield parameters
            parameters.refuse_unknown()
        direct_call.prepare()
        self._variants: Variants[None] = Variants()
        self._parameters = MappingProxyType(parameters.accepted)
        self._frozen = True

    def _read_channels(self, given: Parameters, channels: tuple[int, int] | None = None) -> None:
        """Read the pixel strides. Only an operator with weights passes `channels`, in and out."""
        if channels is None and (count := given.optional("channels", axis_length)):
            channels = count, count
        self._channels = channels
        self._input_stride = given.optional("input_pixel_stride", axis_length)
        self._output_stride = given.optional("output_pixel_stride", axis_length)
        if channels:
            self._pixel_strides(channels)

    def _pixel_strides(self, channels: tuple[int, int]) -> tuple[int, int]:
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
        """`entry`, if there is one, in the form that a model has."""
        return (self.entry,) if self.entry else ()

    @property
    def setup_options(self) -> tuple[str, ...]:
        return tuple(self.option_readers)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._input_specs(self._free_image(0, self._input_stride))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._output_specs(self._free_image(1, self._output_stride))

    def _free_image(self, end: int, stride: int | None) -> Image:
        channels = self._channels[end] if self._channels else self._input_stride or -1
        return Image(-1, -1, -1, channels, stride or channels)

    def _shape(self, image: Image) -> Shape:
        return image.batch, image.height, image.width, image.pixel_stride

    def _input_specs(self, source: Image) -> tuple[TensorSpec, ...]:
        return (TensorSpec("input", self._dtype.numpy, self._shape(source)),)

    def _output_specs(self, result: Image) -> tuple[TensorSpec, ...]:
        return (TensorSpec("output", self._dtype.numpy, self._shape(result)),)

    def _source(self, shape: Shape, axes: str = "NHWC") -> Image:
        if len(shape) != len(axes):
            raise invalid_value("the input shape", shape, f"of {len(axes)} axes, {axes}")
        batch, height, width, stride = (shape[axes.index(axis)] for axis in "NHWC")
        size = axis_length("the input height", height), axis_length("the input width", width)
        return Image(batch, *size, self._input_channels(stride), stride)

    def _input_channels(self, axis: int) -> int:
        expected = self._free_image(0, self._input_stride)
        if expected.pixel_stride not in (-1, axis_length("the input's channel count", axis)):
            what = "input_pixel_stride" if self._input_stride else "the operator's channel count"
            raise invalid_value(
                "the input's channel axis", axis, f"{what}, {expected.pixel_stride}"
            )
        return self._channels[0] if self._channels else axis

    def _result(self, source: Image, sizes: Iterable[int]) -> Image:
        height, width = sizes
        channels = self._channels or (source.channels, source.channels)
        size = axis_length("the output height", height), axis_length("the output width", width)
        return Image(source.batch, *size, channels[1], self._pixel_strides(channels)[1])

    @abstractmethod
    def _outline(self, shape: Shape, **options: Any) -> Outline: ...

    def _signature(self, shape: Shape, outline: Outline) -> Signature:
        inputs, outputs = self._input_specs(outline.source), self._output_specs(outline.result)
        sparse = outline.result.pixel_stride > outline.result.channels
        return Signature(type(self).__name__, inputs, outputs, sparse, self._check_values)

    @abstractmethod
    def _steps(self, outline: Outline, threads: int) -> Sequence[Step]:
        """Plan the steps, once for all shapes: the outline's sizes are symbols."""

    def _bound_steps(self, outline: Outline, operands: int, threads: int) -> Iterable[BoundStep]:
        places = [Location(slot) for slot in range(operands)]
        return ((step, places) for step in self._steps(outline, threads))

    def _reshape(self, outline: Outline, operands: int, threads: int, meter: Meter) -> Frame:
        source, result = outline.source, outline.result

        def plan(trace: Trace) -> tuple[Reshaper, None]:
            planned_runs["planned"] += 1
            sizes: list[Any] = trace.inputs
            images = map(
                Image._make, ([*sizes[:3], *source[3:]], [sizes[0], *sizes[3:5], *result[3:]])
            )
            axes = [OutputAxis(*sizes[n : n + 3]) for n in range(5, len(sizes), 3)]
            symbolic = replace(outline, source=next(images), result=next(images), axes=axes)
            (template := Template(trace)).add_program(
                self._bound_steps(symbolic, operands, threads)
            )
            return Reshaper(template), None

        sizes = [*source[:3], *result.size, *(n for axis in outline.axes for n in axis)]
        return self._variants.reshape((threads, source[3:]), sizes, plan, meter)[1]

    def _options(self, given: Mapping[str, object]) -> dict[str, Any]:
        options = Parameters(given)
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
            if not isinstance(pool := pool or default_pool(), ThreadPool):
                raise invalid_value("pool", pool, "a ThreadPool")
            lengths = tuple(whole_number("an axis of the input", n, 0) for n in items(shape))
            outline = self._outline(lengths, **self._options(options))
            signature, result = self._signature(lengths, outline), outline.result
            values = result.batch * result.height * result.width * result.channels
            Budget().check(nbytes(signature.inputs[0]))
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
        """Set up for this input, unless the last call did, and run."""
        shape = x.shape if isinstance(x, np.ndarray) else np.shape(x)
        wanted, last = (shape, pool, budget, options and repr(options)), self._last
        if last is None or last[0] != wanted:
            last = self._last = wanted, self.setup(shape, pool=pool, budget=budget, **options)
        return last[1].run(x, *others, out=out, budget=budget)
