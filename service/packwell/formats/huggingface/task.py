"""What a folder's graph is for, and how texts become its inputs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.huggingface.items import Item

Kind = Literal[
    "embedding", "sequence_classification", "token_classification", "image_classification"
]


@dataclass(frozen=True)
class TextLimits:
    """Says which token ids a text graph takes, and how it numbers their positions."""

    max_tokens: int
    """The longest sequence that it has positions for."""
    has_token_types: bool
    padding_id: int | None = None
    """If given, positions start after this id and skip tokens that have it, as in RoBERTa."""
    vocab_size: int = sys.maxsize
    """The number of token ids that it has embeddings for."""

    def check_ids(self, ids: np.ndarray) -> None:
        """Refuse a token that has no embedding."""
        if (highest := ids.max()) >= self.vocab_size:
            raise InvalidParameter(
                f"the token id {highest} is past the model's {self.vocab_size} embeddings. If "
                "tokens were added to its tokenizer, save it with the embeddings that were resized"
            )


@dataclass(frozen=True)
class Task:
    """Describes a graph that takes texts, or without `text` the tensor `pixel_values`.

    An embedding gives `embedding`, as [item, width]. The others give `logits`, as [item, label],
    or for tokens as [token, label].
    """

    kind: Kind
    text: TextLimits | None
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    pooling: tuple[str, ...] = ()
    """How an embedding of a text is made of its tokens, where that is known."""
    pools_prompt: bool = True
    """Whether the tokens of a prompt count in the pooling, as they do in attention."""

    @property
    def output(self) -> str:
        return "embedding" if self.kind == "embedding" else "logits"

    @property
    def is_tagger(self) -> bool:
        return self.kind == "token_classification"

    def output_tensor(self, rows: Sequence[np.ndarray], length: int = 0) -> np.ndarray:
        """Join each item's rows of the output. A tagger's get zeros, up to at least `length`."""
        if not self.is_tagger:
            return np.concatenate(rows)
        padded = np.zeros((len(rows), max(length, *map(len, rows)), len(self.labels)), np.float32)
        for place, own in zip(padded, rows, strict=True):
            place[: len(own)] = own
        return padded

    def text_item(
        self, ids: np.ndarray, types: np.ndarray | None = None, prompt_tokens: int = 0
    ) -> Item:
        """Return the graph's inputs for one sequence of int64 ids, with at least one token.

        It starts with `prompt_tokens` that a prompt takes, its leading special token included.
        """
        assert self.text
        self.text.check_ids(ids)
        inputs = {"input_ids": ids, "position_ids": np.arange(len(ids))}
        if (padding_id := self.text.padding_id) is not None:
            counts = ids != padding_id
            inputs["position_rows"] = padding_id + np.where(counts, np.cumsum(counts), 0)
        if self.text.has_token_types:
            inputs["token_type_ids"] = np.zeros_like(ids) if types is None else types
        if not self.pools_prompt:
            inputs["prompt_tokens"] = np.array([min(prompt_tokens, len(ids))], np.int64)
        return Item(inputs, len(ids), len(ids))
