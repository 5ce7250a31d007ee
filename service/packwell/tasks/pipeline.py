"""Takes a call's texts or pictures to a model, in runs of a bounded size, and reads its outputs."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from packwell.errors import InvalidParameter, InvalidState, TooLarge
from packwell.formats.huggingface.task import Kind
from packwell.operators import Budget
from packwell.tasks.folder_model import FolderModel
from packwell.tasks.inputs import Input, Text, as_text, checked_string, listed
from packwell.tasks.limits import Limits, check_count
from packwell.tasks.pictures.decoding import Picture
from packwell.tasks.pictures.processor import ImageProcessor
from packwell.tasks.runs import picture_runs, text_runs
from packwell.tasks.scores import group_entities, probabilities, sigmoid, unit_vectors
from packwell.tasks.text.tokenizer import TextTokenizer, Tokens
from packwell.wire.results import Classification, Embeddings, Rank, Ranking, Tagging, is_single

_NO_TOKENS = Tokens(np.empty(0, np.int64), np.empty(0, np.int64), False, 0, ())


class Pipeline:
    """Embeds, classifies or ranks with one model, within `limits`. Each run has the `budget`."""

    def __init__(self, model: FolderModel, limits: Limits, budget: Budget | None = None) -> None:
        self.model, self._limits, self._budget = model, limits, budget
        self._task, self._reader = model.task_and_reader()
        self._run_tokens = limits.max_run_tokens if model.takes_batches else 0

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
        self._require("embed")
        if dimensions is not None:
            check_count("dimensions", dimensions)
        rows, tokens = self._infer(listed(texts, self._limits), prompt_name, truncate)
        vectors = np.stack(rows) if rows else self._no_vectors()
        if isinstance(self._reader, TextTokenizer):
            vectors = vectors[:, : self._reader.truncate_dim]
        if dimensions is not None:
            if dimensions > (width := vectors.shape[1]):
                raise InvalidParameter(f"dimensions is {dimensions}, and the model has {width}")
            vectors = unit_vectors(vectors[:, :dimensions])
        return Embeddings(
            np.ascontiguousarray(vectors[0] if is_single(texts) else vectors),
            tuple(len(each.ids) for each in tokens),
            tuple(each.truncated for each in tokens),
        )

    def classify(
        self, texts: Input | Iterable[Input], *, truncate: bool = True, raw_scores: bool = False
    ) -> Any:
        """Return a `Classification`, or a tagger's `Tagging`, and for a list of inputs a list.

        A tuple of two strings is one pair. With `raw_scores`, `probs` holds the logits.
        """
        self._require("classify")
        is_pair = isinstance(texts, tuple) and len(texts) == 2 and self._task.text is not None
        items = listed([texts] if is_pair else texts, self._limits)
        outputs = zip(*self._infer(items, None, truncate), strict=True)
        results = [self._labelled(logits, tokens, raw_scores) for logits, tokens in outputs]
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
        self._require("rerank")
        if top_n is not None:
            check_count("top_n", top_n)
        checked_string(query, "the query", self._limits)
        if is_single(documents):
            raise InvalidParameter(f"the documents are {reprlib.repr(documents)}, and not a list")
        pairs = [
            Text(query, checked_string(document, f"document {index}", self._limits))
            for index, document in enumerate(listed(documents, self._limits))
        ]
        rows, tokens = self._infer(pairs, None, truncate)
        logits = np.array([row[0] for row in rows])
        scores = logits if raw_scores else sigmoid(logits)
        best = np.argsort(-logits, kind="stable")[:top_n].tolist()
        return Ranking(
            tuple(Rank(index, float(scores[index]), tokens[index].truncated) for index in best),
            sum(len(each.ids) for each in tokens),
        )

    def logits(self, texts: Iterable[Input], *, truncate: bool = True) -> np.ndarray:
        """Return a classifier's logits for some inputs. A tagger's are padded with zeros."""
        rows, _ = self._infer(listed(texts, self._limits), None, truncate)
        padded = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), np.float32)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
        return padded

    def _require(self, call: str) -> None:
        calls = ["embed"] if self.task == "embedding" else ["classify"]
        if self.task == "sequence_classification" and len(self.labels) == 1:
            calls.append("rerank")
        if call not in calls:
            rule = ". A reranker is a classifier with one label" if call == "rerank" else ""
            raise InvalidParameter(
                f"this model is for {self.task.replace('_', ' ')}, so it cannot {call}: call "
                f"{' or '.join(calls)}{rule}"
            )

    def _infer(
        self, items: Sequence[object], prompt_name: str | None, truncate: bool
    ) -> tuple[list[np.ndarray], list[Tokens]]:
        """Return the model's output for each input, and the tokens that it read."""
        if not isinstance(truncate, bool | np.bool_):
            raise InvalidParameter(f"truncate is {reprlib.repr(truncate)}, and must be a bool")
        if isinstance(self._reader, TextTokenizer):
            return self._infer_texts(self._reader, items, prompt_name, truncate)
        if prompt_name is not None:
            raise InvalidParameter("this model takes pictures, and has no prompts")
        return self._infer_pictures(self._reader, items), [_NO_TOKENS] * len(items)

    def _infer_texts(
        self,
        tokenizer: TextTokenizer,
        items: Sequence[object],
        prompt_name: str | None,
        truncate: bool,
    ) -> tuple[list[np.ndarray], list[Tokens]]:
        texts = [as_text(item, f"input {n}", self._limits) for n, item in enumerate(items)]
        is_tagger = self.task == "token_classification"
        if is_tagger and any(text.second is not None for text in texts):
            raise InvalidParameter("a tagger takes no pair: give it a list of strings")
        prompt = "" if is_tagger else tokenizer.prompt(prompt_name)
        tokens = tokenizer.encode(texts, prompt, truncate, spans=is_tagger)
        if (total := sum(len(each.ids) for each in tokens)) > self._limits.max_input_tokens:
            raise TooLarge(
                f"the inputs have {total} tokens, past the limit of "
                f"{self._limits.max_input_tokens}: split the call, or raise max_input_tokens"
            )
        prompt_tokens = 0 if self._task.pools_prompt else tokenizer.prompt_tokens(prompt)
        rows: dict[int, np.ndarray] = {}
        for run in text_runs([len(each.ids) for each in tokens], self._run_tokens):
            ids: list[Any] = [tokens[index].ids for index in run]
            types: list[Any] = [tokens[index].types for index in run]
            inputs = self._task.text_inputs(ids, types, prompt_tokens)
            output = self._run(inputs)
            parts = np.split(output, inputs["offsets"][1:-1]) if is_tagger else output
            rows.update(zip(run, parts, strict=True))
        return [rows[index] for index in range(len(tokens))], tokens

    def _infer_pictures(
        self, processor: ImageProcessor, items: Sequence[object]
    ) -> list[np.ndarray]:
        limit = self._limits.max_pixels
        pictures = [Picture(item, f"input {n}", limit) for n, item in enumerate(items)]
        pixels = (processor.pixel_values(picture.decode()) for picture in pictures)
        runs = picture_runs(pixels, self._run_tokens)
        return [row for run in runs for row in self._run({"pixel_values": run})]

    def _run(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        output = self.model.run_task(inputs, self._budget)
        if not np.isfinite(output).all():
            raise InvalidState(
                "the model gives NaN or infinity: check its weights, and its adapter's"
            )
        return output

    def _no_vectors(self) -> np.ndarray:
        """Return no rows, with the model's width, which only a run shows."""
        sample = "a" if self._task.text else Image.new("RGB", (224, 224))
        (row,), _ = self._infer([sample], None, truncate=True)
        return np.empty((0, len(row)), np.float32)

    def _labelled(
        self, logits: np.ndarray, tokens: Tokens, raw_scores: bool
    ) -> Classification | Tagging:
        if self.task == "token_classification":
            own = logits[tokens.first :][: len(tokens.spans)]
            entities = group_entities(own, tokens.spans, self.labels)
            return Tagging(entities, len(tokens.ids), tokens.truncated)
        scores = logits if raw_scores else probabilities(logits, self._task.problem_type)
        probs = tuple(scores.tolist())
        label = self.labels[logits.argmax()]
        return Classification(label, self.labels, probs, len(tokens.ids), tokens.truncated)
