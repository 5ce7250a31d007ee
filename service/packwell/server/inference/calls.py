"""Defines the calls that take texts or pictures, whichever route brought them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packwell.tasks.pipeline import Pipeline
from packwell.wire.results import Classification, Embeddings, Ranking, Tagging


@dataclass(frozen=True)
class Embed:
    """Asks for a vector of each input."""

    inputs: Sequence[Any]
    truncate: bool
    prompt_name: str | None = None
    dimensions: int | None = None

    def run(self, pipeline: Pipeline) -> Embeddings:
        return pipeline.embed(
            _without_paths(self.inputs, pipeline),
            prompt_name=self.prompt_name,
            truncate=self.truncate,
            dimensions=self.dimensions,
        )


@dataclass(frozen=True)
class Classify:
    """Asks for the labels or the entities of each input."""

    inputs: Sequence[Any]
    truncate: bool
    raw_scores: bool = False

    def run(self, pipeline: Pipeline) -> list[Classification | Tagging]:
        inputs = _without_paths(self.inputs, pipeline)
        return list(pipeline.classify(inputs, truncate=self.truncate, raw_scores=self.raw_scores))


@dataclass(frozen=True)
class Rerank:
    """Asks for the order of the inputs, by how well each answers a query."""

    inputs: Sequence[str]
    truncate: bool
    query: str
    raw_scores: bool = False
    top_n: int | None = None

    def run(self, pipeline: Pipeline) -> Ranking:
        return pipeline.rerank(
            self.query,
            self.inputs,
            top_n=self.top_n,
            raw_scores=self.raw_scores,
            truncate=self.truncate,
        )


@dataclass(frozen=True)
class Outputs:
    """Asks for the embeddings or the logits of the inputs, as one tensor."""

    inputs: Sequence[Any]
    truncate: bool = True
    prompt_name: str | None = None
    dimensions: int | None = None

    def run(self, pipeline: Pipeline) -> np.ndarray:
        if pipeline.task == "embedding" or self.prompt_name or self.dimensions:
            return Embed(**vars(self)).run(pipeline).vectors
        return pipeline.logits(self.inputs, truncate=self.truncate)


TaskCall = Embed | Classify | Rerank | Outputs


def _without_paths(inputs: Sequence[Any], pipeline: Pipeline) -> list[Any]:
    """Mark strings as data URLs for a model of pictures, which would take them for files."""
    takes_pictures = pipeline.max_tokens is None
    return [{"image": x} if takes_pictures and isinstance(x, str) else x for x in inputs]
