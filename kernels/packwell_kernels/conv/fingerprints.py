"""Names packed layouts by what their packers really write, for the cache's files.

A layout's name ends in a hash of its packer's output on fixed filters. So after a change to a
packer, old entries are packed again instead of being read wrongly, whether or not anybody has
raised a version.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from blake3 import blake3

from packwell_kernels.codegen.types import F32
from packwell_kernels.conv.filters import Filter
from packwell_kernels.conv.methods import choose_method
from packwell_kernels.datatypes import Array, DataType
from packwell_kernels.gemm.formats.low_bit import LowBit
from packwell_kernels.gemm.formats.table import WeightFormat
from packwell_kernels.geometry import Window
from packwell_kernels.runtime.program import divide_up
from packwell_kernels.targets import Target

# The first release named its files without fingerprints. Its packers had these, so a packer that
# still has one keeps the bare name, and finds those files. Never add to this set.
_UNMARKED = frozenset(
    """
    060d0122 0b9e45cd 0be3bd0b 0c64e7f2 100b4006 12505597 138fd303 21e02550 2a994da6 3241066b
    32558c39 3277f88d 3575282b 39d090e7 3b63edc9 3fcb2db8 42f7be9a 4995c12e 57368dd2 593b77dd
    5a9c757e 5cb7dfe9 60447942 61dc1309 6586ce56 680d4e3d 6a354100 6d6c8e0f 6f26132f 74a54a4f
    76101648 78ea18e9 7ef4bbff 803bcc55 859f6361 95f8824a 961f951a 98b00889 9d847e20 9f873b21
    a285fcdb a4a2633c a821985f a897bb11 acf1c713 afb51346 b1b52cc9 b216ae1d b5662cf0 ba8823cb
    bc49a687 beff955c c153ac7a c3d7da7b c6b9c48c c97e4b1d cb600ba8 d036ddd7 d41eed5f d70ffe32
    d7cdec25 d8728a12 db479e99 db47a0a8 dc6bd6e5 ddf35f42 e12f5e7d e2655995 e69ec17f e93edbac
    f025dd7e f959f1b2 fb916330 fd2ebf00
    """.split()  # noqa: SIM905
)


@cache
def layout_name(
    layout: str, dtype: DataType, target: Target, format_: WeightFormat | None = None
) -> str:
    """The name in a cache of a method's `layout`. The first call takes a few milliseconds."""
    mark = fingerprint(layout, dtype, target, format_)
    return layout if mark in _UNMARKED else f"{layout}-{mark}"


def fingerprint(layout: str, dtype: DataType, target: Target, format_: WeightFormat | None) -> str:
    digest = blake3(f"{layout} {dtype.name}".encode())
    probes = [_format_probe(dtype, format_)] if format_ else _probes(dtype, target)
    methods = ((probe, choose_method(probe, target)) for probe in probes)
    alike = [(probe, method) for probe, method in methods if method.layout == layout]
    assert alike, f"no probe has the layout {layout}"
    for probe, method in alike:
        packed = np.zeros(method.nbytes, np.uint8)
        method.pack(_weights(probe), np.arange(probe.channels).astype(dtype.bias), packed)
        digest.update(packed.data)
    return digest.hexdigest(4)


def _probes(dtype: DataType, target: Target) -> Iterator[Filter]:
    """Small filters that between them take every method, and each branch of its packer."""
    shapes = [
        # transposed, groups, inputs, outputs, window
        (False, 1, 5, 83, Window(1)),
        (False, 2, 3, 5, Window(3, 2)),
        (False, 1, 3, 19, Window(2, 1, 2)),
        (True, 1, 3, 3, Window(3, 2)),
        (True, 1, 2, 21, Window(2, 3)),
        (False, 1, 9, 19, Window(3)),  # Winograd, in each of its schemes
        (False, 1, 2049, 8, Window(3)),
        (True, 1, 48, 3, Window(4, 2)),
        (True, 1, 65, 64, Window(4, 2)),
        *((False, groups, 1, 1, Window(3)) for groups in (3, 5, 9, 17)),  # depthwise
        *((True, groups, 1, 2, Window(3, 2)) for groups in (3, 5, 9, 17)),
    ]
    few_outputs = (8, 16, 32) if dtype.quantized else (12, 24, 32)
    shapes += [(False, 1, inputs, 1, Window(3)) for inputs in few_outputs]
    shapes += [(False, 16, 2, 2, Window(3))]  # small groups
    if not dtype.quantized:
        shapes += [(False, 1, 16, 1, Window(1)), (False, 1, 18, 2, Window(1))]  # lanes to a column
    if dtype.stored == F32 and target.deepest_wide_panel < 4096:
        shapes += [(False, 1, 4096, 33, Window(1))]  # narrow panels
    for number, (transposed, groups, inputs, outputs, window) in enumerate(shapes):
        zero_points = (3, (number % 2 * 5,)) if dtype.quantized else (0, (0,))
        yield Filter(dtype, transposed, groups, inputs, outputs, (window, window), *zero_points)


def _format_probe(dtype: DataType, format_: WeightFormat) -> Filter:
    return Filter(dtype, False, 1, 70, 83, (Window(1), Window(1)), weight_format=format_)


def _weights(probe: Filter) -> Array:
    """One weight for each pair of channels. No transform then sums, so every CPU rounds alike."""
    if isinstance(low_bit := probe.weight_format, LowBit):
        words = divide_up(probe.group_in, low_bit.block) * low_bit.block_words
        return np.arange(probe.channels * words, dtype=np.uint32).reshape(-1, 1, 1, words)
    height, width = (window.size for window in probe.windows)
    pairs = np.arange(probe.channels * probe.group_in).reshape(-1, 1, probe.group_in)
    is_set = (pairs + pairs // 7) % (height * width) == np.arange(height * width)[:, None]
    weights: Array = (is_set * (1 + pairs % 113)).astype(probe.dtype.numpy)
    return weights.reshape(-1, height, width, probe.group_in)
