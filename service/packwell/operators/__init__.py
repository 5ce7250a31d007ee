"""Implements the single operators, such as `Convolution2D`. Models' layers use the same parts.

Each operator validates its parameters, looks up its weights in the cache, and plans kernels for an
input shape.
"""

from packwell.operators.base import Operator
from packwell.operators.budget import Budget
from packwell.operators.cancellation import Cancellation
from packwell.operators.filters.convolution import Convolution2D
from packwell.operators.filters.deconvolution import Deconvolution2D
from packwell.operators.filters.fully_connected import FullyConnected
from packwell.operators.filters.packed_filter import PackedFilter
from packwell.operators.filters.quantization import Quantization
from packwell.operators.plan import Plan, TensorSpec
from packwell.operators.pooling import ArgmaxPooling2D, AveragePooling2D, MaxPooling2D
from packwell.operators.process import (
    ThreadPool,
    default_pool,
    find_target,
    target_name,
    work_seconds,
)
from packwell.operators.registry import OPERATORS, create, sources_of
from packwell.operators.resize import ResizeBilinear2D
from packwell.operators.source import Source
from packwell.operators.unpooling import Unpooling2D
from packwell_kernels.runtime.thread_pool import cpu_quota

__all__ = [
    "OPERATORS",
    "ArgmaxPooling2D",
    "AveragePooling2D",
    "Budget",
    "Cancellation",
    "Convolution2D",
    "Deconvolution2D",
    "FullyConnected",
    "MaxPooling2D",
    "Operator",
    "PackedFilter",
    "Plan",
    "Quantization",
    "ResizeBilinear2D",
    "Source",
    "TensorSpec",
    "ThreadPool",
    "Unpooling2D",
    "cpu_quota",
    "create",
    "default_pool",
    "find_target",
    "sources_of",
    "target_name",
    "work_seconds",
]
