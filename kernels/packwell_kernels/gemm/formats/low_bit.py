"""Weights of a few bits, with a scale for each block of a column's inputs. Products are in f32.

A task dequantizes each panel into its workspace, just before it multiplies that.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from packwell_kernels.codegen.builder import FunctionBuilder
from packwell_kernels.codegen.compiler import Kernel, generated
from packwell_kernels.codegen.types import F32, I32
from packwell_kernels.codegen.values import Value
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.formats.word_panels import WordPanels
from packwell_kernels.gemm.microkernel import GemmArguments
from packwell_kernels.runtime.program import divide_up, round_up
from packwell_kernels.targets import Target


@dataclass(frozen=True)
class LowBit:
    """A weight is (code - zero point) * scale. Without zero points, that is the middle code."""

    bits: int
    block: int
    has_zero_points: bool

    @property
    def name(self) -> str:
        return f"q{self.bits}b{self.block}{'z' * self.has_zero_points}"

    @property
    def block_words(self) -> int:
        """A block has its scale and any zero point in f32, and its codes from the low bits up."""
        return 1 + self.has_zero_points + self.block * self.bits // 32

    def words(self, codes: Array, scales: Array, zero_points: Array | None) -> Array:
        """Join `codes[column, block, byte]` and the blocks' numbers into a layer's weights."""
        numbers = [scales] if zero_points is None else [scales, zero_points]
        parts = [np.stack(numbers, -1).astype(np.float32), np.ascontiguousarray(codes)]
        joined: Array = np.concatenate([part.view(np.uint32) for part in parts], -1)
        return joined.reshape(len(codes), -1)

    def panels(self, target: Target, dtype: DataType, columns: int, inputs: int) -> "LowBitPanels":
        return LowBitPanels(self, target, dtype, columns, inputs)


class LowBitPanels(WordPanels):
    layout = "lowbit"

    def __init__(
        self, format_: LowBit, target: Target, dtype: DataType, columns: int, inputs: int
    ) -> None:
        self._format = format_
        super().__init__(target, dtype, columns, inputs)

    @property
    def column_bytes(self) -> int:
        return 4 * (1 + divide_up(self.steps, self._format.block) * self._format.block_words)

    @property
    def widen(self) -> Kernel:
        return _dequantize_panel(self.target, self._format)

    def widens(self, rows: int) -> int:
        return True

    def workspace_bytes(self, rows: int) -> int:
        return 4 * self.widths[-1] * (1 + round_up(self.steps, self._format.block))

    def words(self, weights: Array) -> Array:
        return weights


@partial(generated, arity=3)
def _dequantize_panel(code: FunctionBuilder, format_: LowBit) -> None:
    """Write the panel of a `GemmArguments`, of so many columns, to its workspace in f32."""
    address, columns, _ = code.arguments
    job, lanes, bits = code.record(GemmArguments[Value], address), code.target.lanes, format_.bits
    panel, result = job.panel.pointer(F32), job.workspace.pointer(F32)
    first_code, codes_in_word = 1 + format_.has_zero_points, 32 // bits
    with code.loop(columns, step=lanes) as column:
        result[column] = (panel + column).load(lanes)
    blocks = (job.steps + (format_.block - 1)) // format_.block
    with code.loop(blocks) as block, code.loop(columns, step=lanes) as column:
        numbers = panel + ((1 + block * format_.block_words) * columns + column)
        scales = numbers.load(lanes)
        zeros = (numbers + columns).load(lanes) if format_.has_zero_points else 1 << bits - 1
        weights = result + ((1 + block * format_.block) * columns + column)
        with code.loop(format_.block // codes_in_word) as word:
            codes = (numbers + (first_code + word) * columns).view(I32).load(lanes)
            for n in range(codes_in_word):
                own = (codes >> bits * n & (1 << bits) - 1).to(F32)
                weights[(word * codes_in_word + n) * columns] = (own - zeros) * scales
