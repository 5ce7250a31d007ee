"""Lowers the operations on ragged tokens: sequences that lie end to end along the first axis."""

from math import prod

from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.actions import Access
from packwell.graph.lowering.recorder import ADAPTER_TABLE, Recorder
from packwell.graph.lowering.views import View
from packwell_kernels.attention.ragged import UNLIMITED, Sequences, ragged_attention_step
from packwell_kernels.attention.scores import Modifier
from packwell_kernels.gemm.adapter_shift import adapter_shift_step
from packwell_kernels.rows.segments import segments_step


def ragged_attention(
    b: Recorder,
    q: View,
    k: View,
    v: View,
    offsets: View,
    positions: View,
    bias: View | None = None,
    *,
    scale: float,
    before: int = UNLIMITED,
    after: int = UNLIMITED,
    bias_by_token: bool = False,
    one_query: bool = False,
) -> View:
    """Lower RaggedAttention: softmax(scale * q @ k + bias) @ v, within each sequence.

    `q`, `k` and `v` are [token, head, depth], and consecutive heads of `q` may share one of the
    others. `offsets` has each sequence's first token, and then the end. Only the length of
    `positions` counts: it is that of the longest sequence. A query sees at most so many keys
    `before` and `after` itself. `bias` is [head, query, key] by their positions in the sequence,
    except that with `bias_by_token` the queries are all the tokens. With `one_query`, `q` and the
    result have one row for each sequence, which sees all its keys and takes no bias.
    """
    _check([q, k, v], 3, "float32")
    _check([offsets, positions], 1, "int64")
    (queries, heads, depth), (tokens, key_heads, value_depth) = q.shape, v.shape
    (longest,), count = positions.shape, offsets.shape[0] - 1
    if k.shape != (tokens, key_heads, depth) or queries != (count if one_query else tokens):
        raise InvalidParameter(f"queries of shape {list(q.shape)} do not fit their keys and values")
    if min(tokens, count, longest, key_heads, depth, value_depth) < 1 or heads % key_heads:
        raise InvalidParameter("attention needs a token, and whole groups of heads")
    if not 0 <= min(before, after) <= max(before, after) <= UNLIMITED or longest > UNLIMITED:
        raise InvalidParameter("the window and the longest sequence must be 0 to 2^31 - 1 tokens")
    if one_query and (bias or min(before, after) < UNLIMITED):
        raise InvalidParameter("a sequence's one query has no position for a bias or a window")
    group = heads // key_heads

    def by_sequence(x: View, is_shared: bool = False) -> View:
        """Describe [token, head, depth] as [sequence, key head, group, position, depth]."""
        pitch, head, step = x.strides
        strides = (0, head, 0) if is_shared else (0, head * group, head)
        if one_query and not is_shared:
            shape = (count, key_heads, group, 1, x.shape[-1])
            return x._replace(shape=shape, strides=(pitch, *strides[1:], 0, step))
        shape = (count, key_heads, group, longest, x.shape[-1])
        return x._replace(shape=shape, strides=(*strides, pitch, step))

    masks, mask_pitch = [], 0
    modifier = Modifier.of([["mul", 0, 1]], [scale])
    if bias:
        _check([bias], 3, "float32")
        masks = [bias.broadcast((heads, tokens if bias_by_token else longest, longest))]
        modifier = Modifier.of([["affine", 0, 1, 2]], [scale, by_sequence(masks[0].moved(0, 1))])
        mask_pitch = masks[0].strides[1] if bias_by_token else 0
    result = b.new((queries, heads, value_depth), FLOAT32)
    described = [by_sequence(q), by_sequence(k, True), by_sequence(v, True), by_sequence(result)]
    sequences = Sequences(tokens, before, after, mask_pitch)
    b.meter.charge(0, (q.size + result.size + 16 * queries * heads) * longest)
    b.add_steps(
        [q, k, v, result, *[b.arranged(offsets)] * 3, *masks],
        lambda: [ragged_attention_step(b.target, described, modifier, sequences, b.threads)],
        Access([result]),
    )
    return result


def reduce_segments(b: Recorder, x: View, starts: View, ends: View, *, function: str) -> View:
    """Lower ReduceSegments: the "add" or "max" of a matrix's rows from each start to its end."""
    _check([x], 2, "float32")
    _check([starts, ends], 1, "int64")
    if starts.shape != ends.shape:
        raise InvalidParameter(f"there are {starts.size} starts and {ends.size} ends")
    (rows, width), (segments,) = x.shape, starts.shape
    result = b.new((segments, width), FLOAT32)
    b.meter.charge(0, x.size)
    b.add_steps(
        [*map(b.arranged, (x, starts, ends)), result],
        lambda: [segments_step(b.target, function, rows, width, segments, b.threads)],
        Access([result]),
    )
    return result


def adapter_shift(b: Recorder, x: View, *, adapter_slot: int) -> View:
    """Lower AdapterShift: add to each row what its adapter has at a slot, which may be nothing."""
    if not b.options.shifts_norms:
        return x
    _check([x], x.rank, "float32")
    result, rows, width = b.new(x.shape, FLOAT32), prod(x.shape[:-1]), x.shape[-1]
    b.meter.charge(0, x.size)
    b.add_steps(
        [b.arranged(x), result, ADAPTER_TABLE],
        lambda: [adapter_shift_step(b.target, adapter_slot, rows, width)],
        Access([result]),
    )
    return result


def _check(tensors: list[View], rank: int, dtype: str) -> None:
    for x in tensors:
        if x.rank != rank or x.dtype != dtype:
            raise InvalidParameter(
                f"a tensor of {x.dtype} has shape {list(x.shape)}, and must be {rank}-D {dtype}"
            )
