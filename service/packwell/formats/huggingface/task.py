"""What a folder's graph is for, and how texts become its inputs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from packwell.errors import InvalidParameter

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

    def text_inputs(
        self,
        ids: Sequence[Sequence[int]],
        types: Sequence[Sequence[int]] | None = None,
        prompt_tokens: int = 0,
    ) -> dict[str, np.ndarray]:
        """Return the graph's inputs for sequences of at least one token, which lie end to end.

        Each sequence starts with `prompt_tokens` that a prompt takes, its leading special token
        included.
        """
        assert self.text
        lengths = np.array([len(sequence) for sequence in ids], np.int64)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        starts = offsets[:-1]
        tokens = np.concatenate(ids, dtype=np.int64)
        self.text.check_ids(tokens)
        inputs = {
            "input_ids": tokens,
            "position_ids": np.arange(len(tokens)) - np.repeat(starts, lengths),
            "offsets": offsets,
            "positions": np.arange(lengths.max()),
        }
        if (padding_id := self.text.padding_id) is not None:
            counts = np.concatenate([[0], np.cumsum(tokens != padding_id)])
            counted = counts[1:] - np.repeat(counts[starts], lengths)
            inputs["position_rows"] = padding_id + np.where(tokens != padding_id, counted, 0)
        if self.text.has_token_types:
            given = np.concatenate(types, dtype=np.int64) if types else np.zeros_like(tokens)
            inputs["token_type_ids"] = given
        if not self.pools_prompt:
            inputs["pooled_starts"] = starts + np.minimum(prompt_tokens, lengths)
        return inputs
