"""Turns a model's texts into token ids, with its prompts and within its length."""

import reprlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from packwell.errors import Error, InvalidParameter, TooLarge
from packwell.formats.huggingface.folder import Folder
from packwell.tasks.inputs import Text
from packwell.tasks.text.classes import CLASSES
from packwell.tasks.text.config import read_call_config
from packwell.tasks.text.loading import class_name, load_tokenizer
from packwell.tasks.text.sentence_config import SentenceConfig, read_sentence_config
from packwell.tasks.text.truncation import Window, share_room


@dataclass(frozen=True)
class Tokens:
    """Holds the sequence that a model reads for one input."""

    ids: np.ndarray
    types: np.ndarray
    truncated: bool
    first: int
    """Gives the index of the text's first token, after the special tokens that lead."""
    spans: Sequence[tuple[int, int]]
    """Gives the characters of each of the text's own tokens, if they were asked for."""


class TextTokenizer:
    """Tokenizes for one model, which has positions for `max_tokens`. Threads may share it.

    With `is_plain`, the prompts and the other settings of sentence-transformers do not apply.
    """

    def __init__(self, folder: Folder, max_tokens: int, is_plain: bool = False) -> None:
        config = read_call_config(folder)
        sentence = SentenceConfig() if is_plain else read_sentence_config(folder)
        name = class_name(config, folder.settings("config.json"))
        self.shared = load_tokenizer(folder, name, sentence.do_lower_case)
        stated = sentence.max_seq_length or config.model_max_length or config.max_len
        self.max_tokens = int(min(stated or max_tokens, max_tokens))
        self.truncate_dim = sentence.truncate_dim
        self._prompts, self._default_prompt = sentence.prompts, sentence.default_prompt_name
        side, names = config.truncation_side, config.model_input_names
        self._cuts_left = self.shared.cuts_left if side is None else side == "left"
        self._gives_types = "token_type_ids" in names if names else CLASSES[name].gives_token_types
        if self.max_tokens <= self.shared.pair.special_tokens:
            raise InvalidParameter(
                f"the model takes {self.max_tokens} tokens, which leaves no room for a text: "
                "raise its max_seq_length or model_max_length"
            )

    @property
    def key(self) -> Hashable:
        """Equal for two tokenizers that give every text the same tokens."""
        return self.shared, self.max_tokens, self._cuts_left, self._gives_types

    def prompt(self, name: str | None) -> str:
        """Return the prompt of that name, or for None the default one, which may be empty."""
        if name is None and (name := self._default_prompt) is None:
            return ""
        if not isinstance(name, str) or name not in self._prompts:
            raise InvalidParameter(
                f"the model has no prompt {reprlib.repr(name)}: it has {list(self._prompts)}"
            )
        return self._prompts[name] or ""

    def prompt_tokens(self, prompt: str) -> int:
        """Count a prompt's tokens, with the special token before it and without the one after."""
        if not prompt:
            return 0
        (tokens,) = self.encode([Text(prompt)])
        return len(tokens.ids) - int(tokens.ids[-1] in self.shared.special_ids)

    def encode(
        self, texts: Sequence[Text], prompt: str = "", truncate: bool = True, spans: bool = False
    ) -> list[Tokens]:
        """Tokenize each text after the prompt. Without `truncate`, a long one is refused."""

        @lru_cache(maxsize=1)  # All pairs of a ranking start with its query.
        def read_first(text: str, room: int) -> Window:
            return self._window(prompt + text, room)

        encoded = []
        for index, text in enumerate(texts):
            try:
                template = self.shared.single if text.second is None else self.shared.pair
                room = self.max_tokens - template.special_tokens
                windows = [read_first(text.first, room)]
                if text.second is not None:
                    windows.append(self._window(text.second, room))
                encoded.append(self._joined(windows, room, truncate, spans))
            except Error as error:
                raise type(error)(f"input {index}: {error}") from error
        return encoded

    def _window(self, text: str, room: int) -> Window:
        return Window(self.shared.backend, text, room, self._cuts_left)

    def _joined(self, windows: list[Window], room: int, truncate: bool, spans: bool) -> Tokens:
        truncated = sum(window.tokens for window in windows) > room
        if truncated and not truncate:
            raise TooLarge(
                f"it is past the model's limit of {self.max_tokens} tokens: shorten it, or let it "
                "be cut with truncate=True"
            )
        counts: Sequence[int]
        if len(windows) == 1:
            template, counts = self.shared.single, [min(windows[0].tokens, room)]
        else:
            template, counts = self.shared.pair, share_room(windows[0], windows[1], room)
        ids, types = template.fill([w.ids(n) for w, n in zip(windows, counts, strict=True)])
        if not ids:
            raise InvalidParameter("it has no tokens, and this model adds none: give it some text")
        return Tokens(
            np.array(ids, np.int64),
            np.array(types, np.int64) if self._gives_types else np.zeros(len(ids), np.int64),
            truncated,
            template.leading_tokens,
            windows[0].spans(counts[0]) if spans else (),
        )
