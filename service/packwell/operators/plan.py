"""Defines an operator's plan for one input shape, which checks arrays and runs a program on them.

A model's region has a plan class of its own, which borrows an arena and may call Python between
programs. This one has a single program, so that native code can check the arrays and run it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators.budget import Budget
from packwell_kernels.datatypes import Array
from packwell_kernels.runtime.direct_call import DirectCall
from packwell_kernels.runtime.program import Program, address_of, aligned_empty
from packwell_kernels.runtime.scheduler import NO_STOP_FLAG
from packwell_kernels.runtime.thread_pool import ThreadPool

Shape = tuple[int, ...]

_WORTH_ALIGNING = 1 << 16  # bytes; for less, finding a cache line takes longer than it saves
_NO_LIMIT = Budget()


class TensorSpec(NamedTuple):
    """Describes an input or an output. An axis of -1 may have any length."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape


@dataclass(frozen=True)
class Signature:
    """Describes the arrays of a plan. The program's slots are the inputs, and then the outputs."""

    operator: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    sparse_output: bool  # the pixels of the first output have channels that are not written
    check_values: Callable[..., None] | None  # raises if the inputs' values are invalid


class Plan:
    """Runs an operator at the shape given to `Operator.setup`, on any number of threads at once."""

    def __init__(
        self, signature: Signature, path: str, program: Program, pool: ThreadPool, entry: object
    ) -> None:
        self.inputs, self.outputs = tuple(signature.inputs), tuple(signature.outputs)
        self.output_shape = self.outputs[0].shape
        self.path = path
        self._signature = signature
        self._program = program
        self._pool = pool
        self._entry = entry  # A plan counts as a user of the weights, even without its operator.
        self._allocators = [
            _allocator(spec, zeroed=signature.sparse_output and position == 0)
            for position, spec in enumerate(self.outputs)
        ]
        self._direct = None
        if len(self.inputs) == len(self.outputs) == 1:
            source = self.inputs[0]
            self._direct = DirectCall(pool, program, source.dtype, source.shape, self.output_shape)

    def run(
        self, x: Array, /, *others: Array, out: Any = None, budget: Budget | None = None
    ) -> Any:
        """Return the output, or a tuple of them. If `out` is given, it is written and returned.

        Of `budget` only the cancellation counts here, because `setup` has checked the costs.
        """
        direct = self._direct
        if direct is not None and not others:
            if out is None:
                out = self._allocators[0]()
            stop_flag = NO_STOP_FLAG if budget is None else budget.stop_flag
            # Native code declines any array that needs a closer look, and a cancelled run.
            if not direct.run(direct.address, id(x), id(out), stop_flag):
                return out
        return self._run_checked((x, *others), out, budget or _NO_LIMIT)

    def _run_checked(self, arrays: Sequence[Array], out: Any, budget: Budget) -> Any:
        """Check the arrays in Python, copy those that the kernels cannot use, and run."""
        self._check_count("input", arrays, self.inputs)
        inputs = [
            np.asarray(self._checked(spec.name, np.asarray(x), spec), spec.dtype, order="C")
            for x, spec in zip(arrays, self.inputs, strict=True)
        ]
        if self._signature.check_values:
            self._signature.check_values(*inputs)
        outputs = self._outputs(out)
        buffers: list[Array] = []
        for output, spec in zip(outputs, self.outputs, strict=True):
            usable = output.flags.c_contiguous and output.dtype.isnative
            if usable and not any(np.may_share_memory(output, x) for x in inputs + buffers):
                buffers.append(output)
            else:
                buffers.append(np.array(output, spec.dtype, order="C"))
        self._pool.run(self._program, list(map(address_of, inputs + buffers)), budget.stop_flag)
        budget.check_cancelled()
        for output, buffer in zip(outputs, buffers, strict=True):
            if buffer is not output:
                output[...] = buffer
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _outputs(self, out: Any) -> list[Array]:
        """Return the arrays of `out` once they are checked, or new ones if it is None."""
        if out is None:
            return [allocate() for allocate in self._allocators]
        outputs = list(out) if isinstance(out, tuple) else [out]
        self._check_count("`out` array", outputs, self.outputs)
        for output, spec in zip(outputs, self.outputs, strict=True):
            if not (isinstance(output, np.ndarray) and output.flags.writeable):
                kind = "read-only" if isinstance(output, np.ndarray) else type(output).__name__
                raise self._refusal(f"out is {kind}: it must be a writable numpy array")
            self._checked("out", output, spec)
        return outputs

    def _check_count(self, kind: str, arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> None:
        if len(arrays) != len(specs):
            names = ", ".join(spec.name for spec in specs)
            raise self._refusal(f"got {len(arrays)} {kind}(s): it takes {len(specs)} ({names})")

    def _checked(self, name: str, array: Array, spec: TensorSpec) -> Array:
        if array.dtype.name != spec.dtype.name:
            raise self._refusal(f"{name} has dtype {array.dtype.name}: it must be {spec.dtype}")
        if array.shape != spec.shape:
            raise self._refusal(f"{name} has shape {array.shape}: this plan needs {spec.shape}")
        return array

    def _refusal(self, message: str) -> InvalidParameter:
        return InvalidParameter(f"{self._signature.operator}: {message}")


def nbytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def _allocator(spec: TensorSpec, zeroed: bool) -> Callable[[], Array]:
    if zeroed:
        return partial(np.zeros, spec.shape, spec.dtype)
    empty = aligned_empty if nbytes(spec) > _WORTH_ALIGNING else np.empty
    return partial(empty, spec.shape, spec.dtype)
