"""Dense 3 x 3 convolution by Winograd's method.

A plain GEMM already runs at the core's limit, so only fewer multiplies are faster: a quarter as
many with 4 x 4 tiles, and 4/9 with 2 x 2. The price is weights 4 and 16/9 times as large.
"""

from collections.abc import Sequence

import numpy as np

from packwell_kernels.compiler import Kernel
from packwell_kernels.datatypes import SINGLE, Array
from packwell_kernels.epilogue import Epilogue, Stage, constants_by_channel
from packwell_kernels.filters import Filter, Method
from packwell_kernels.gemm import panels
from packwell_kernels.gemm.blocks import Blocks, cut
from packwell_kernels.gemm.microkernel import MOST_ROWS
from packwell_kernels.gemm.operands import Operands
from packwell_kernels.gemm.staging import Staging, staging_kernel
from packwell_kernels.gemm.winograd_task import Job, convolve_block
from packwell_kernels.gemm.winograd_transforms import (
    FOUR_BY_FOUR,
    TWO_BY_TWO,
    transform_input,
    transform_output,
)
from packwell_kernels.geometry import Image, Pair, Window
from packwell_kernels.ir import lanes_within
from packwell_kernels.program import Field, Step, divide_up, round_up
from packwell_kernels.targets import Target

_VERSION = 1
_FEWEST_CHANNELS = 8  # below this the transforms cost more than they save
import os

# Wider layers come with small images, where fetching four times the weights costs too much.
_MOST_FOR_LARGE_TILES = int(os.environ.get("WL", 128 * 128))
_MATRIX_BYTES = int(os.environ.get("WM", 320)) * 1024
_FEWEST_TILES = int(
    os.environ.get("WT", 30)
)  # a block reads all the weights, which must not take longer than using them
_PLAIN = Epilogue(SINGLE)


def suits(filter_: Filter) -> bool:
    return (
        filter_.windows == (Window(3), Window(3))
        and not (filter_.transposed or filter_.dtype.quantized)
        and filter_.groups == 1
        and min(filter_.group_in, filter_.group_out) >= _FEWEST_CHANNELS
    )


class Winograd(Method):
    name = "winograd"
    tasks = (convolve_block,)

    def __init__(self, filter_: Filter, target: Target) -> None:
        self._filter, self._target = filter_, target
        narrow = filter_.group_in * filter_.group_out <= _MOST_FOR_LARGE_TILES
        self._scheme = FOUR_BY_FOUR if narrow else TWO_BY_TWO
        self._points = self._scheme.inputs**2
        self._columns = round_up(filter_.channels, target.lanes)
        self._panels = panels.Panels(
            target, Operands(filter_.dtype), self._points, self._columns, 1, filter_.group_in
        )
        self.layout = f"winograd{_VERSION}.{panels.VERSION}-{self._scheme.outputs}-{target.name}"
        self.nbytes = self._panels.nbytes + 2 * 4 * filter_.channels  # then the scales and biases

    def pack(self, weights: Array, bias: Array, packed: Array) -> None:
        filter_ = self._filter
        # Each channel is scaled by a power of two into the middle of f16's narrow range.
        exponents = np.frexp(np.abs(weights).max(axis=(1, 2, 3)).astype(np.float32))[1]
        scales = np.ldexp(np.float32(1), np.clip(exponents - 8, -100, 100))
        taps = weights.transpose(2, 1, 0, 3) / scales[:, None]
        matrix = self._scheme.weights_matrix.astype(np.float32)
        with np.errstate(all="ignore"):
            halfway = np.einsum("qy,xyoi->xqoi", matrix, np.ascontiguousarray(taps))
            transformed = np.einsum("px,xqoi->pqoi", matrix, halfway).astype(filter_.dtype.numpy)
        order = np.minimum(np.arange(self._columns), filter_.channels - 1)
        zeros = np.zeros((self._points, filter_.channels), np.int32)
        matrices, rest = np.split(packed, [self._panels.nbytes])
        shape = self._points, filter_.channels, 1, filter_.group_in
        self._panels.pack(transformed.reshape(shape), order, zeros, zeros, matrices)
        rest.view(np.float32)[:] = np.concatenate([scales, bias])

    def _transforms(self, stages: Sequence[Stage]) -> list[Kernel]:
        filter_, target = self._filter, self._target
        inputs, outputs = (
            lanes_within(n, target.lanes) for n in (filter_.group_in, filter_.channels)
        )
        return [
            transform_input(target, self._scheme, inputs),
            transform_output(target, self._scheme, outputs, Epilogue.of(filter_.dtype, stages)),
        ]

    def kernels(self, stages: Sequence[Stage]) -> list[Kernel]:
        staging = staging_kernel(self._target, Operands(self._filter.dtype))
        return [*self._panels.kernels(_PLAIN).values(), *self._transforms(stages), staging]

    def steps(
        self,
        packed: Array,
        stages: Sequence[Stage],
        source: Image,
        result: Image,
        padding: Pair,
        threads: int,
    ) -> list[Step]:
        if not result.batch:
            return []
        filter_, scheme, lanes = self._filter, self._scheme, self._target.lanes
        blocks = self._cut(result, threads)
        window = Window(scheme.inputs, scheme.outputs)
        origins = -padding[0], -padding[1]
        staging = Staging(self._target, filter_, source, (window, window), origins, blocks.block)
        tiles = np.arange(blocks.block_height * blocks.block_width + MOST_ROWS)
        # Odd multiples of a cache line keep the matrices out of one another's cache sets.
        input_bytes, sums_bytes = (
            round_up(4 * len(tiles) * channels) | 64
            for channels in (filter_.group_in, self._columns)
        )
        columns = np.arange(self._target.panel_vectors[-1]) * lanes
        job = Job[Field](
            np.array(blocks, np.int64),
            staging.table,
            np.column_stack(
                [
                    [*self._panels.addresses(_PLAIN), 0],
                    self._panels.offsets,
                    self._panels.first_columns,
                ]
            ),
            np.column_stack([tiles * 4 * filter_.group_in, tiles * self._columns, 0 * tiles]),
            np.column_stack([columns, np.full_like(columns, lanes), columns, columns]),
            np.zeros(1, np.int64),
            packed,
            constants_by_channel(stages, filter_.channels),
            *(kernel.address for kernel in self._transforms(stages)),
            side=scheme.outputs,
            points=self._points,
            inputs=filter_.group_in,
            outputs=filter_.channels,
            columns=self._columns,
            packed_point_bytes=self._panels.group_bytes,
            patch_bytes=round_up(staging.nbytes),
            input_point_bytes=input_bytes,
            sums_point_bytes=sums_bytes,
            source_image_bytes=source.image_pitch * filter_.dtype.size,
            result_height=result.height,
            result_width=result.width,
            result_size=filter_.dtype.size,
            result_pixel_bytes=result.pixel_stride * filter_.dtype.size,
            has_residual=Epilogue.of(filter_.dtype, stages).has_residual,
        )
        scratch = round_up(staging.nbytes) + self._points * (input_bytes + sums_bytes)
        return [
            Step(convolve_block.address, job, blocks.tasks, scratch, shared=bool(blocks.shared))
        ]

    def _cut(self, result: Image, threads: int) -> Blocks:
        height, width = (divide_up(side, self._scheme.outputs) for side in result.size)
        inputs = self._filter.group_in
        most = max(_FEWEST_TILES, _MATRIX_BYTES // (4 * self._points * (inputs + self._columns)))
        vectors = result.batch * height * width * self._points * self._columns / self._target.lanes
        return cut(
            result.batch,
            (height, width),
            1,
            len(self._panels),
            fits=lambda block: block[0] * block[1] <= most,
            work=vectors * (inputs + 8),
            fewest_positions=_FEWEST_TILES,
            threads=threads,
        )
