"""Turns logits into probabilities and entities, as the pipelines of transformers do."""

from collections.abc import Sequence

import numpy as np

from packwell.wire.results import Entity


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def probabilities(logits: np.ndarray, problem_type: str | None) -> np.ndarray:
    """Return what the problem calls for along the last axis. A regression keeps its values."""
    if problem_type == "regression":
        return logits
    if problem_type == "multi_label_classification" or logits.shape[-1] == 1:
        return sigmoid(logits)
    return softmax(logits)


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale the last axis to length 1. A vector of zeros stays so."""
    lengths = np.sqrt(np.square(vectors).sum(-1, keepdims=True))
    return np.asarray(vectors / np.maximum(lengths, 1e-12))


def group_entities(
    logits: np.ndarray, spans: Sequence[tuple[int, int]], labels: Sequence[str]
) -> tuple[Entity, ...]:
    """Join neighbouring tokens of one tag, as the "simple" aggregation does, and drop "O".

    A label that starts with "B-" begins a new entity, even within a word.
    """
    scores = softmax(logits)
    names = [labels[best] for best in scores.argmax(-1)]
    tags = [name[2:] if name.startswith(("B-", "I-")) else name for name in names]
    starts = [
        n
        for n, name in enumerate(names)
        if not n or name.startswith("B-") or tags[n] != tags[n - 1]
    ]
    entities = []
    for start, stop in zip(starts, [*starts[1:], len(names)], strict=False):
        if (label := names[start].split("-", 1)[-1]) != "O":
            score = float(scores[start:stop].max(-1).mean())
            entities.append(Entity(label, score, spans[start][0], spans[stop - 1][1]))
    return tuple(entities)
