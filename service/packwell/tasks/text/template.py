"""Puts a tokenizer's special tokens round the tokens of a text or a pair."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Encoding, Tokenizer

_PLACEHOLDER = 1 << 31  # This id stands for the first text, and the next one for the second.


@dataclass(frozen=True)
class Template:
    """Holds the ids and the types that a post-processor makes of placeholders.

    Joining ids here leaves the library's own truncation unused. That is a setting of the tokenizer,
    which models with different limits could then not share.
    """

    ids: tuple[int, ...]
    types: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer, texts: int) -> "Template":
        """Learn the template for one text or two."""
        first, second = Encoding(), Encoding()
        first.pad(1, pad_id=_PLACEHOLDER)
        second.pad(1, pad_id=_PLACEHOLDER + 1, pad_type_id=1)
        joined = tokenizer.post_process(first, second if texts == 2 else None)
        return cls(tuple(joined.ids), tuple(joined.type_ids))

    @property
    def special_tokens(self) -> int:
        return sum(token < _PLACEHOLDER for token in self.ids)

    @property
    def leading_tokens(self) -> int:
        return self.ids.index(_PLACEHOLDER)

    def fill(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """Return the ids and the types of the whole sequence."""
        ids: list[int] = []
        types: list[int] = []
        for token, token_type in zip(self.ids, self.types, strict=True):
            part = [token] if token < _PLACEHOLDER else texts[token - _PLACEHOLDER]
            ids += part
            types += [token_type] * len(part)
        return ids, types
