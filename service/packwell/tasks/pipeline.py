"""Embeds, classifies or ranks with one model, on the calling thread."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from PIL import Image

from packwell.formats.huggingface.task import Kind
from packwell.operators import Budget
from packwell.tasks.calls import Call, Classify, Embed, Rerank
from packwell.tasks.folder_model import FolderModel
from packwell.tasks.inference import Inference
from packwell.tasks.inputs import Input, listed
from packwell.tasks.limits import Limits
from packwell.tasks.text.tokenizer import TextTokenizer
from packwell.wire.results import Embeddings, Ranking, is_single


class Pipeline:
    """Does each call at once and by itself, within `limits`."""

    def __init__(self, model: FolderModel, limits: Limits) -> None:
        self.model, self._limits = model, limits
        self._task, self._reader = model.task_and_reader()

    @property
    def task(self) -> Kind:
        return self._task.kind

    @property
    def labels(self) -> tuple[str, ...]:
        return self._task.labels

    @property
    def max_tokens(self) -> int | None:
        """The length at which a text is cut, special tokens included, or None for pictures."""
        return self._reader.max_tokens if isinstance(self._reader, TextTokenizer) else None

    def embed(
        self,
        texts: Input | Iterable[Input],
        *,
        prompt_name: str | None = None,
        truncate: bool = True,
        dimensions: int | None = None,
    ) -> Embeddings:
        """Return a vector for each text or picture, with the named prompt before each text.

        `dimensions` keeps that many leading values, and scales them to length 1.
        """
        inputs = listed(texts, self._limits)
        # Only a run shows the width that no inputs have.
        given = inputs or ["a" if self._task.text else Image.new("RGB", (224, 224))]
        result: Embeddings = self._do(Embed(given, truncate, prompt_name, dimensions))
        if not inputs:
            return Embeddings(result.vectors[:0], (), ())
        return replace(result, vectors=result.vectors[0]) if is_single(texts) else result

    def classify(
        self, texts: Input | Iterable[Input], *, truncate: bool = True, raw_scores: bool = False
    ) -> Any:
        """Return a `Classification`, or a tagger's `Tagging`, and for a list of inputs a list.

        A tuple of two strings is one pair. With `raw_scores`, `probs` holds the logits.
        """
        is_pair = isinstance(texts, tuple) and len(texts) == 2 and self._task.text is not None
        results = self._do(Classify([texts] if is_pair else texts, truncate, raw_scores=raw_scores))
        return results[0] if is_pair or is_single(texts) else results

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        raw_scores: bool = False,
        truncate: bool = True,
    ) -> Ranking:
        """Rank documents for a query, best first. A score is the logit's sigmoid, or the logit."""
        call = Rerank(documents, truncate, query=query, raw_scores=raw_scores, top_n=top_n)
        ranking: Ranking = self._do(call)
        return ranking

    def _do(self, call: Call) -> Any:
        inference = Inference(call, self._limits, may_name_files=True)
        inference.add(self.model)
        inference.workload().run_alone(Budget())
        return inference.result(0)
