"""The method for all but depthwise filters: a GEMM of some kind for each subconvolution."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from packwell_kernels.codegen.compiler import Kernel
from packwell_kernels.conv.filters import Filter, Method, Problem, Subconvolution
from packwell_kernels.conv.indirect import IndirectGemm
from packwell_kernels.conv.karatsuba.method import KaratsubaGemm, repays
from packwell_kernels.conv.staging import staging_kernel
from packwell_kernels.conv.winograd.method import WinogradGemm
from packwell_kernels.conv.winograd.schemes import Scheme
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.epilogue import Epilogue, Stage
from packwell_kernels.geometry import Image, Window
from packwell_kernels.runtime.interleaving import interleaved, run_shares
from packwell_kernels.runtime.program import Memory, Step
from packwell_kernels.runtime.symbols import (
    both,
    maximum,
)
from packwell_kernels.targets import Target

_INTERLEAVED_BYTES = 128 * 1024


class _Choice(NamedTuple):
    """A Winograd scheme, and the channel counts at which it is faster than a plain GEMM."""

    scheme: Scheme
    fewest_inputs: int  # fewer channels do not repay the transforms
    fewest_columns: int
    most_weights: float  # inputs * columns. Wide layers have small images, and wait for weights
    merged: bool = True


# Beside each: the share of the multiplies that is left, and the growth of the weights.
_CHOICES = (
    _Choice(Scheme(3, (0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))), 8, 8, 128 * 128),  # 1/4, 4
    _Choice(Scheme(3, (1, -1)), 8, 8, math.inf),  # 4/9, 16/9
    _Choice(Scheme(2, (1, -1)), 48, 8, 128 * 128),  # 4/9, 4
    # Merged phases need a row and a column more, which is much of a small image.
    _Choice(Scheme(2, (1,)), 64, 64, 256 * 256, merged=False),  # 9/16, 9/4
)


def _winograd_for(filter_: Filter) -> _Choice | None:
    (y, x), *others = filter_.subconvolutions(merged=True)
    unstrided = filter_.transposed and y.output_step == x.output_step == 1  # promised as "igemm"
    if others or unstrided or filter_.groups > 1 or filter_.dtype.quantized:
        return None
    for choice in _CHOICES:
        columns = filter_.channels * (y.width * x.width if choice.merged else 1)
        if (
            y.window == x.window == Window(choice.scheme.taps)
            and choice.fewest_inputs <= filter_.group_in <= choice.most_weights / columns
            and columns >= choice.fewest_columns
        ):
            return choice
    return None


def _gemm_for(filter_: Filter, target: Target, subconvolution: Subconvolution) -> IndirectGemm:
    kind = KaratsubaGemm if repays(filter_, target, subconvolution) else IndirectGemm
    return kind(filter_, target, subconvolution)


class Dense(Method):
    def __init__(self, filter_: Filter, target: Target) -> None:
        self._filter, self._target = filter_, target
        self._products: Sequence[IndirectGemm | WinogradGemm]
        if choice := _winograd_for(filter_):
            scheme, subconvolutions = choice.scheme, filter_.subconvolutions(merged=choice.merged)
            self._products = [
                WinogradGemm(filter_, target, each, scheme) for each in subconvolutions
            ]
            self.name = "winograd"
            self.layout = f"winograd1-{scheme.inputs}-{target.base.name}"
        else:
            subconvolutions = filter_.subconvolutions(merged=True)
            self._products = products = [
                _gemm_for(filter_, target, each) for each in subconvolutions
            ]
            pointwise = all(window.size == window.stride == 1 for window in filter_.windows)
            self.name = "gemm" if pointwise else "igemm"
            narrow = "n" if any(each.is_narrow for each in products) else ""
            spread = "s" if filter_.operands(target).column_lanes > 1 else ""
            self.layout = f"gemm1{narrow}{spread}{products[0].panels.layout}-{target.base.name}"
        *self._offsets, self.nbytes = 0, *accumulate(each.nbytes for each in self._products)
        # Phases that take turns read and write a band while it is in the cache, with their weights.
        # A first pass that writes the gaps must come before them.
        has_gaps = not subconvolutions[0][0].window.size
        self._interleaves = (
            len(subconvolutions) > 1 and not has_gaps and self.nbytes <= _INTERLEAVED_BYTES
        )
        tasks = dict.fromkeys(task for product in self._products for task in product.tasks)
        self.tasks = (*tasks, run_shares) if self._interleaves else (*tasks,)

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        for product, offset in zip(self._products, self._offsets, strict=True):
            product.pack(weights, bias, packed[offset : offset + product.nbytes])

    def kernels(self, stages: Sequence[Stage]) -> list[Kernel]:
        epilogue = Epilogue.of(self._filter.dtype, stages)
        kernels = dict.fromkeys(k for product in self._products for k in product.kernels(epilogue))
        return [*kernels, staging_kernel(self._target, self._filter.operands(self._target))]

    def constants(self, stages: Sequence[Stage]) -> Array:
        return np.concatenate([product.constants(stages) for product in self._products], None)

    def steps(self, packed: Memory, problem: Problem) -> list[Step]:
        stages, _, source, result, padding, *_ = problem
        if self.name == "gemm" and source.size == result.size and padding == (0, 0):
            source, result = _as_one_row(source), _as_one_row(result)
            problem = problem._replace(source=source, result=result)
        steps = []
        for product, offset in zip(self._products, self._offsets, strict=True):
            y, x = map(self._filter.position_range, product.subconvolution, padding, result.size)
            reaches = both(y.positions > 0, x.positions > 0)
            y, x = (each._replace(positions=maximum(each.positions, 1)) for each in (y, x))
            steps.append(product.step(packed[offset:], problem, y, x).only_if(reaches))
            rest = problem.constants[product.constants(stages).nbytes :]
            problem = problem._replace(constants=rest)
        return [interleaved(steps)] if self._interleaves else steps


def _as_one_row(image: Image) -> Image:
    return image._replace(batch=1, height=1, width=image.batch * image.height * image.width)
