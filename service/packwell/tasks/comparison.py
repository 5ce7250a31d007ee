"""Measures how far one model's answers lie from another's, in the terms of their task."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators.parameters import error_context
from packwell.progress import Progress, reporting
from packwell.tasks.inputs import Input
from packwell.tasks.pipeline import Pipeline
from packwell.tasks.scores import sigmoid, unit_vectors


@dataclass(frozen=True)
class Comparison:
    """What every task reports. A share is from 0 to 1, or None where there was nothing to count."""

    inputs: int
    pairs: bool
    """Whether each input was a pair of texts."""
    truncated: int
    """The inputs that were cut to the model's length."""
    worst_line: int
    """The input with the worst cosine, or with the largest change of a score."""


@dataclass(frozen=True)
class EmbeddingComparison(Comparison):
    mean_cosine: float
    worst_cosine: float


@dataclass(frozen=True)
class LabelComparison(Comparison):
    top_labels_kept: float | None
    largest_score_change: float


@dataclass(frozen=True)
class RankComparison(Comparison):
    queries: int
    """Only those with several documents count, since a single one is always on top."""
    top_documents_kept: float | None
    mean_score_change: float
    largest_score_change: float


@dataclass(frozen=True)
class EntityComparison(Comparison):
    """An entity is kept if it has the same label, start and end. Only its score is compared."""

    entities: int
    entities_kept: float | None
    entities_added: int
    largest_score_change: float


class _Answers(NamedTuple):
    """What both models gave for each input."""

    reference: list[Any]
    other: list[Any]
    lines: Sequence[int]
    are_pairs: bool
    truncated: int

    def common_fields(self, distances: Sequence[float] | np.ndarray) -> tuple[int, bool, int, int]:
        return (
            len(self.lines),
            self.are_pairs,
            self.truncated,
            self.lines[int(np.argmax(distances))],
        )


def compare(
    reference: Pipeline,
    other: Pipeline,
    inputs: Sequence[Input],
    lines: Sequence[int] = (),
    progress: Progress | None = None,
) -> Comparison:
    """Run two models of one task on the inputs, whose numbers are `lines`, or else count from 1.

    A classifier with one label is compared as a reranker if each input is a query and a document.
    """
    if not inputs:
        raise InvalidParameter("there are no inputs on which to compare the models")
    if (reference.task, reference.labels) != (other.task, other.labels):
        raise InvalidParameter("only models with the same task and labels can be compared")
    lines = lines or range(1, len(inputs) + 1)
    pairs = [each for each in inputs if isinstance(each, tuple)]
    are_pairs = len(pairs) == len(inputs)

    def answers(call: Callable[[Pipeline, Any], tuple[Any, bool]]) -> _Answers:
        """Run one input at a time, so that a refusal can name its line."""
        firsts, seconds, truncated = [], [], 0
        numbered = list(zip(lines, inputs, strict=True))
        for line, given in reporting(numbered, progress, lambda each: f"line {each[0]}"):
            with error_context(f"line {line}"):
                (first, is_cut), (second, _) = call(reference, given), call(other, given)
            firsts.append(first)
            seconds.append(second)
            truncated += is_cut
        return _Answers(firsts, seconds, lines, are_pairs, truncated)

    if reference.task == "embedding":
        return _of_embeddings(answers(_vector))
    if reference.task == "token_classification":
        return _of_entities(answers(_entity_scores))
    if len(reference.labels) == 1 and are_pairs:
        return _of_ranks(answers(_relevance_logit), pairs)
    return _of_labels(answers(_label_scores))


def _vector(model: Pipeline, given: Input) -> tuple[np.ndarray, bool]:
    result = model.embed([given])
    return result.vectors[0].astype(np.float64), result.truncated[0]


def _label_scores(model: Pipeline, given: Input) -> tuple[tuple[float, ...], bool]:
    (result,) = model.classify([given])
    return result.probs, result.truncated


def _relevance_logit(model: Pipeline, pair: tuple[str, str]) -> tuple[float, bool]:
    (rank,) = model.rerank(pair[0], [pair[1]], raw_scores=True)
    return rank.score, rank.truncated


def _entity_scores(model: Pipeline, given: Input) -> tuple[dict[object, float], bool]:
    (result,) = model.classify([given])
    scores: dict[object, float] = {(e.label, e.start, e.end): e.score for e in result.entities}
    return scores, result.truncated


def _of_embeddings(answers: _Answers) -> EmbeddingComparison:
    before, after = (unit_vectors(np.array(each)) for each in (answers.reference, answers.other))
    cosines = 1 - np.square(before - after).sum(-1) / 2  # Equal vectors give exactly 1.
    return EmbeddingComparison(
        *answers.common_fields(-cosines), float(cosines.mean()), float(cosines.min())
    )


def _of_labels(answers: _Answers) -> LabelComparison:
    before, after = np.array(answers.reference), np.array(answers.other)
    changes = np.abs(after - before).max(-1)
    kept = (before.argmax(-1) == after.argmax(-1)).tolist() if before.shape[1] > 1 else []
    return LabelComparison(*answers.common_fields(changes), _share(kept), float(changes.max()))


def _of_ranks(answers: _Answers, pairs: Sequence[tuple[str, str]]) -> RankComparison:
    before, after = np.array(answers.reference), np.array(answers.other)
    by_query = defaultdict[str, dict[str, int]](dict)
    for place, (query, document) in enumerate(pairs):
        by_query[query].setdefault(document, place)
    groups = [list(places.values()) for places in by_query.values() if len(places) > 1]
    kept = [bool(before[group].argmax() == after[group].argmax()) for group in groups]
    changes = np.abs(sigmoid(after) - sigmoid(before))
    return RankComparison(
        *answers.common_fields(changes),
        len(groups),
        _share(kept),
        float(changes.mean()),
        float(changes.max()),
    )


def _of_entities(answers: _Answers) -> EntityComparison:
    both = list(zip(answers.reference, answers.other, strict=True))
    kept = [entity in after for before, after in both for entity in before]
    changes = [
        max((abs(after[each] - before[each]) for each in before.keys() & after.keys()), default=0.0)
        for before, after in both
    ]
    added = sum(len(after.keys() - before.keys()) for before, after in both)
    return EntityComparison(
        *answers.common_fields(changes), len(kept), _share(kept), added, max(changes)
    )


def _share(outcomes: Sequence[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None
