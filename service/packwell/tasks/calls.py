"""The calls that take texts or pictures: what each needs of a model, and makes of its outputs."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.huggingface.task import Task
from packwell.tasks.folder_model import Reader
from packwell.tasks.inputs import Text, checked_string, listed
from packwell.tasks.limits import Limits, check_count
from packwell.tasks.scores import group_entities, probabilities, sigmoid, unit_vectors
from packwell.tasks.text.tokenizer import TextTokenizer, Tokens
from packwell.wire.results import Classification, Embeddings, Rank, Ranking, Tagging, is_single

Rows = Sequence[np.ndarray]
"""Each input's rows of a model's output: one, or for a tagger one for each token."""


@dataclass(frozen=True)
class Call:
    """What all calls have. With `truncate`, a long text is cut, and otherwise refused."""

    inputs: Any
    truncate: bool = True
    prompt_name: str | None = None

    def check(self, task: Task) -> None:
        """Refuse a model that is for something else, and a wrong option."""
        if not isinstance(self.truncate, bool | np.bool_):
            raise InvalidParameter(f"truncate is {reprlib.repr(self.truncate)}, and must be a bool")

    def listed_inputs(self, limits: Limits) -> Sequence[object]:
        return listed(self.inputs, limits)

    def result(self, task: Task, reader: Reader, rows: Rows, tokens: Sequence[Tokens]) -> Any:
        """Return the answer, given the output for each input and the tokens that were read."""
        raise NotImplementedError


@dataclass(frozen=True)
class Embed(Call):
    """Asks for a vector of each input. `dimensions` keeps so many values, scaled to length 1."""

    dimensions: int | None = None

    def check(self, task: Task) -> None:
        _require("embed", task)
        super().check(task)
        if self.dimensions is not None:
            check_count("dimensions", self.dimensions)

    def result(self, task: Task, reader: Reader, rows: Rows, tokens: Sequence[Tokens]) -> Any:
        vectors = np.concatenate(rows)
        if isinstance(reader, TextTokenizer):
            vectors = vectors[:, : reader.truncate_dim]
        if self.dimensions is not None:
            if self.dimensions > (width := vectors.shape[1]):
                raise InvalidParameter(
                    f"dimensions is {self.dimensions}, and the model has {width}"
                )
            vectors = unit_vectors(vectors[:, : self.dimensions])
        return Embeddings(
            np.ascontiguousarray(vectors),
            tuple(len(each.ids) for each in tokens),
            tuple(each.truncated for each in tokens),
        )


@dataclass(frozen=True)
class Outputs(Embed):
    """Asks for the embeddings or the logits of the inputs, as one tensor."""

    def check(self, task: Task) -> None:
        asks_for_vectors = self.prompt_name or self.dimensions or task.kind == "embedding"
        (Embed if asks_for_vectors else Call).check(self, task)

    def result(self, task: Task, reader: Reader, rows: Rows, tokens: Sequence[Tokens]) -> Any:
        if task.kind == "embedding":
            return super().result(task, reader, rows, tokens).vectors
        return task.output_tensor(rows)


@dataclass(frozen=True)
class Classify(Call):
    """Asks for the labels or the entities of each input."""

    raw_scores: bool = False

    def check(self, task: Task) -> None:
        _require("classify", task)
        super().check(task)

    def result(self, task: Task, reader: Reader, rows: Rows, tokens: Sequence[Tokens]) -> Any:
        label = _tagging if task.is_tagger else self._classification
        return [label(task, logits, own) for logits, own in zip(rows, tokens, strict=True)]

    def _classification(self, task: Task, rows: np.ndarray, tokens: Tokens) -> Classification:
        logits = rows[0]
        scores = logits if self.raw_scores else probabilities(logits, task.problem_type)
        label, probs = task.labels[logits.argmax()], tuple(scores.tolist())
        return Classification(label, task.labels, probs, len(tokens.ids), tokens.truncated)


@dataclass(frozen=True)
class Rerank(Call):
    """Asks for the order of the inputs, by how well each answers a query."""

    query: str = ""
    raw_scores: bool = False
    top_n: int | None = None

    def check(self, task: Task) -> None:
        _require("rerank", task)
        super().check(task)
        if self.top_n is not None:
            check_count("top_n", self.top_n)

    def listed_inputs(self, limits: Limits) -> Sequence[object]:
        checked_string(self.query, "the query", limits)
        if is_single(self.inputs):
            raise InvalidParameter(f"the documents are {reprlib.repr(self.inputs)}, and not a list")
        return [
            Text(self.query, checked_string(document, f"document {index}", limits))
            for index, document in enumerate(listed(self.inputs, limits))
        ]

    def result(self, task: Task, reader: Reader, rows: Rows, tokens: Sequence[Tokens]) -> Any:
        logits = np.array([own[0, 0] for own in rows])
        scores = logits if self.raw_scores else sigmoid(logits)
        best = np.argsort(-logits, kind="stable")[: self.top_n].tolist()
        return Ranking(
            tuple(Rank(index, float(scores[index]), tokens[index].truncated) for index in best),
            sum(len(each.ids) for each in tokens),
        )


def _tagging(task: Task, logits: np.ndarray, tokens: Tokens) -> Tagging:
    own = logits[tokens.first :][: len(tokens.spans)]
    return Tagging(
        group_entities(own, tokens.spans, task.labels), len(tokens.ids), tokens.truncated
    )


def _require(call: str, task: Task) -> None:
    calls = ["embed"] if task.kind == "embedding" else ["classify"]
    if task.kind == "sequence_classification" and len(task.labels) == 1:
        calls.append("rerank")
    if call not in calls:
        rule = ". A reranker is a classifier with one label" if call == "rerank" else ""
        raise InvalidParameter(
            f"this model is for {task.kind.replace('_', ' ')}, so it cannot {call}: call "
            f"{' or '.join(calls)}{rule}"
        )
