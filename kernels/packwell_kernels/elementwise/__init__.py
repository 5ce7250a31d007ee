"""Kernels over strided tensors of any rank: what a model needs between its layers."""

from packwell_kernels.elementwise.copying import copy_kernel, copy_step
from packwell_kernels.elementwise.formulas import VECTOR_FUNCTIONS, Formula, computed_type, evaluate
from packwell_kernels.elementwise.gather import (
    MAX_TABLES,
    Positions,
    gather_kernel,
    gather_step,
)
from packwell_kernels.elementwise.indexing import STATUS_WORDS, IndexedAxis, indexing_step
from packwell_kernels.elementwise.loop_nest import Strided
from packwell_kernels.elementwise.mapping import map_step
from packwell_kernels.elementwise.matmul import matmul_step
from packwell_kernels.elementwise.quantization import quantization_steps, range_parts
from packwell_kernels.elementwise.reduction import chunk_length, reduce_step

__all__ = [
    "MAX_TABLES",
    "STATUS_WORDS",
    "VECTOR_FUNCTIONS",
    "Formula",
    "IndexedAxis",
    "Positions",
    "Strided",
    "chunk_length",
    "computed_type",
    "copy_kernel",
    "copy_step",
    "evaluate",
    "gather_kernel",
    "gather_step",
    "indexing_step",
    "map_step",
    "matmul_step",
    "quantization_steps",
    "range_parts",
    "reduce_step",
]
