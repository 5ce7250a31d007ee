"""Lowers the operations that lay out the heads and masks of attention, which depends on ranks."""

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import BOOL, INT64
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.views import View, with_size
from packwell_kernels.runtime.program import Table
from packwell_kernels.runtime.symbols import holds, select


def split_heads(b: Builder, x: View, *, heads: int) -> View:
    """View [batch, token, heads * depth] as [batch, head, token, depth], unless it is 4-D."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise InvalidParameter(f"shape {list(x.shape)} does not divide into {heads} heads")
    return b.reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)).transposed((0, 2, 1, 3))


def merge_heads(b: Builder, x: View, like: View) -> View:
    """Undo `split_heads`, unless `like`, the tensor that was split, already had four axes."""
    if like.rank == 4:
        return x
    batch, heads, tokens, depth = x.shape
    return b.reshaped(x.transposed((0, 2, 1, 3)), (batch, tokens, heads * depth))


def repeat_heads(b: Builder, x: View, like: View) -> View:
    """Give each head of `like` the head of `x` that its group shares."""
    batch, shared, *rest = x.shape
    heads = like.shape[1]
    if holds(shared == heads):
        return x
    if not shared or heads % shared:
        raise InvalidParameter(f"{heads} heads of queries cannot share {shared} of keys and values")
    repeated = x.unsqueezed(2).broadcast((batch, shared, heads // shared, *rest))
    return b.reshaped(repeated, (batch, heads, *rest))


def pad_mask(b: Builder, mask: View, keys: View) -> View:
    """Mask the keys that lie beyond the mask's own end."""
    if not mask.rank or (length := mask.shape[-1]) >= keys.shape[2]:
        return mask
    padded = b.new(with_size(mask.shape, mask.rank - 1, keys.shape[2]), mask.dtype)
    positions = {mask.rank - 1: lambda index: select(index < length, index, -1)}
    b.gather(mask, positions, padded, 0 if mask.dtype == BOOL else -np.inf)
    return padded


def key_mask(b: Builder, mask: View, q: View, k: View, *, dtype: str) -> View:
    """Lower KeyMask: turn a mask into truth values that broadcast to each query and key.

    The mask may have any form that ONNX Runtime's attention takes: numbers for each key or for each
    query and key, or where each sequence ends and starts.
    """
    batch, _, queries, _ = q.shape
    keys = k.shape[2]
    if mask.rank == 4 and mask.shape[2] >= keys <= mask.shape[3] and keys >= queries:
        mask = mask.sliced(2, keys - queries, queries).sliced(3, 0, keys)
    elif mask.rank in (2, 3):
        mask = mask.unsqueezed(1) if mask.rank == 3 else mask.unsqueezed(1).unsqueezed(1)
    elif mask.rank == 1 and mask.size in (batch, 2 * batch, 3 * batch + 2):
        # The ends come first. The longest form adds offsets, which only packed batches need.
        ends = b.reshaped(mask.sliced(0, 0, batch), (batch, 1, 1, 1))
        starts = View.of(np.zeros((), mask.dtype))
        if mask.size != batch and mask.size == 2 * batch:
            starts = b.reshaped(mask.sliced(0, batch, batch), ends.shape)
        position = b.tabulated(Table(keys, INT64, lambda index: index))
        return b.compute(["where", ["less", position, starts], 0, ["less", position, ends]], BOOL)
    else:
        raise InvalidParameter(
            f"a mask of shape {list(mask.shape)} does not fit a batch of {batch}"
        )
    return b.compute(["less", 0, mask], BOOL)
