"""Runs the texts or pictures of several models together, with one pass over their common weights.

Models go on together for as long as their stages are the same, and then part into groups that do
likewise. An item that several models take is computed once, until they or their adapters differ.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from packwell.formats.huggingface.items import Item, joined
from packwell.graph.lowering.recorder import PlanOptions
from packwell.graph.plan import RunState
from packwell.graph.plan.spans import HIDDEN
from packwell.models.stages import Stages
from packwell.operators.process import planned_runs
from packwell_kernels.gemm.adapter_table import Group, adapter_table
from packwell_kernels.runtime.program import address_of

_WITHOUT_TERMS = PlanOptions(is_batch_invariant=True)


@dataclass(eq=False, slots=True)
class Member:
    """One item for one model. `rows` are what its last stage gave: one, or one for each token."""

    stages: Stages
    item: Item
    rows: np.ndarray | None = None


_Alike = list[Member]
"""Members that are one sequence of a span, since they would all compute the same."""


def run_merged(members: Sequence[Member], state: RunState, max_tokens: int) -> None:
    """Compute each member's `rows`. Pictures must have one shape.

    A span takes up to `max_tokens` at once, and at least one sequence.
    """
    try:
        groups, start = _by_stage(members, 0), 0
        if len(groups) > 1:  # Models with embeddings of their own may still share all the rest.
            for group in groups:
                _run_span(_sequences(group, 0), 0, 1, state, max_tokens)
            groups, start = _by_stage(members, 1), 1
        pending = [(group, start) for group in groups]
        while pending:
            group, start = pending.pop()
            sequences = _sequences(group, start)
            end = _common_end(group, sequences, start)
            _run_span(sequences, start, end, state, max_tokens)
            pending += ((later, end) for later in _by_stage(group, end))
    finally:
        if state.planned:
            planned_runs["planned"] += 1


def _by_stage(members: Sequence[Member], stage: int) -> list[list[Member]]:
    """Group the members that have this stage by its content."""
    groups = defaultdict(list)
    for member in members:
        if stage < len(keys := member.stages.keys):
            groups[keys[stage]].append(member)
    return list(groups.values())


def _sequences(group: Sequence[Member], stage: int) -> list[_Alike]:
    """Join the members with the same rows and terms at a stage, and sort them by adapter."""
    alike: dict[object, _Alike] = defaultdict(list)
    for member in group:
        alike[member.item, id(member.rows), member.stages.term_keys[stage]].append(member)
    return sorted(alike.values(), key=_terms_address)


def _terms_address(alike: _Alike) -> int:
    terms = alike[0].stages.terms
    return terms.address if terms else 0


def _common_end(group: Sequence[Member], sequences: Sequence[_Alike], start: int) -> int:
    """Return the stage at which the group, or the members of one of its sequences, must part."""
    models = {member.stages for member in group}
    shared = [[stages.keys[start:] for stages in models]]
    shared += ([m.stages.term_keys[start:] for m in alike] for alike in sequences if len(alike) > 1)
    end = start + min(map(_common_length, shared))
    return min([end, *(stages.head for stages in models if stages.head > start)])


def _common_length(sequences: Sequence[tuple[bytes, ...]]) -> int:
    """Count the leading keys that all share. The first and the last in order differ soonest."""
    first, last = min(sequences), max(sequences)
    return next((n for n, key in enumerate(first) if key != last[n]), len(first))


def _run_span(
    sequences: Sequence[_Alike], start: int, end: int, state: RunState, max_tokens: int
) -> None:
    """Take each sequence's rows through the stages from `start` up to `end`."""
    stages = sequences[0][0].stages
    span = stages.spans.span(start, end)
    state.weights = stages.weights.select(span.weights)
    for batch in _batches(sequences, max_tokens):
        members = [alike[0] for alike in batch]
        items = [member.item for member in members]
        arrays = [
            _hidden(members) if name == HIDDEN else joined(items, name) for name in span.input_names
        ]
        table, state.options = _adapters(members, start, end)
        state.adapter_table = 0 if table is None else address_of(table)
        (output,) = span.runner.run(arrays, state)
        row, is_by_item = 0, len(output) == len(items)
        for alike, item in zip(batch, items, strict=True):
            rows = output[row : (row := row + (1 if is_by_item else item.length))]
            for member in alike:
                member.rows = rows


def _batches(sequences: Sequence[_Alike], max_tokens: int) -> Iterator[list[_Alike]]:
    batch: list[_Alike] = []
    tokens = 0
    for alike in sequences:
        tokens += alike[0].item.tokens
        if batch and tokens > max_tokens:
            yield batch
            batch, tokens = [], alike[0].item.tokens
        batch.append(alike)
    yield batch


def _hidden(members: Sequence[Member]) -> np.ndarray:
    rows = [member.rows for member in members if member.rows is not None]
    return rows[0] if len(rows) == 1 else np.concatenate(rows)


def _adapters(
    members: Sequence[Member], start: int, end: int
) -> tuple[np.ndarray | None, PlanOptions]:
    """Return the table of the members' adapters if a span has terms, and the options for it."""
    groups, used = [], []
    tokens = sequences = 0
    for stages, own in groupby(members, lambda member: member.stages):
        terms = stages.terms if any(stages.term_keys[start:end]) else None
        groups.append(Group(tokens, sequences, terms.address if terms else 0))
        used += [terms] if terms else []
        for member in own:
            tokens, sequences = tokens + member.item.length, sequences + 1
    if not used:
        return None, _WITHOUT_TERMS
    most_rank, shifts_norms = max(t.most_rank for t in used), any(t.shifts_norms for t in used)
    options = _WITHOUT_TERMS._replace(most_rank=most_rank, shifts_norms=shifts_norms)
    return adapter_table(groups, tokens, sequences), options
