"""Tokenizes only as much of a long text as decides which of its tokens are kept."""

from tokenizers import Tokenizer

from packwell.errors import InvalidParameter, TooLarge
from packwell.tasks.text.loading import refusing

# Prose has 4 or 5 characters a token, so the first window nearly always holds enough.
_CHARACTERS_PER_TOKEN = 6
# A cut changes the tokens near it, as when it falls within "[MASK]". Those are not trusted.
_MARGIN = 256
# The widest window takes about a tenth of a second. It is wider for models that take more tokens.
_WIDEST_WINDOW = 1 << 18
_MOST_CHARACTERS_PER_TOKEN = 64
# Only the library's call for batches releases the GIL, but it also starts a pool of threads. So it
# is kept for windows that take longer than Python's switch interval.
_WIDEST_UNDER_GIL = 1 << 14


class Window:
    """Holds the tokens at the kept end of a text, and reads more of it on demand."""

    def __init__(self, tokenizer: Tokenizer, text: str, room: int, cuts_left: bool) -> None:
        self._tokenizer, self._text, self._cuts_left = tokenizer, text, cuts_left
        self._widest = max(_WIDEST_WINDOW, room * _MOST_CHARACTERS_PER_TOKEN)
        self._read(room * _CHARACTERS_PER_TOKEN + 2 * _MARGIN)
        while not self.is_whole and self.tokens <= room:
            self.widen()

    def widen(self) -> None:
        if self._width >= self._widest:
            raise TooLarge(
                f"the {self._widest} characters that are read of a text do not settle which of its "
                "tokens to keep: shorten it, or remove its long runs of blanks or of letters"
            )
        self._read(min(4 * self._width, self._widest))

    def ids(self, count: int) -> list[int]:
        return self._ids[self._kept(count)]

    def spans(self, count: int) -> list[tuple[int, int]]:
        """Return where in the text each of the kept tokens starts and ends."""
        offsets = self._encoding.offsets[self._kept(count)]
        return [(self._start + start, self._start + end) for start, end in offsets]

    def _kept(self, count: int) -> slice:
        return slice(len(self._ids) - count, None) if self._cuts_left else slice(count)

    def _read(self, width: int) -> None:
        self._width, self.is_whole = width, len(self._text) <= width
        self._start = max(len(self._text) - width, 0) if self._cuts_left else 0
        part = self._text[self._start : self._start + width]
        try:
            part.encode()
        except UnicodeEncodeError as error:
            place = self._start + error.start
            raise InvalidParameter(f"character {place} is half of a surrogate pair") from error
        with refusing("the tokenizer failed"):
            if len(part) <= _WIDEST_UNDER_GIL:
                self._encoding = self._tokenizer.encode(part, add_special_tokens=False)
            else:
                (self._encoding,) = self._tokenizer.encode_batch([part], add_special_tokens=False)
        self._ids: list[int] = self._encoding.ids
        self.tokens = len(self._ids) if self.is_whole else self._settled_tokens()

    def _settled_tokens(self) -> int:
        """Count the tokens that the rest of the text cannot change: those of whole words."""
        offsets, words = self._encoding.offsets, self._encoding.word_ids
        if self._cuts_left:
            words = words[::-1]
            count = sum(start >= _MARGIN for start, _ in offsets)
        else:
            count = sum(end <= self._width - _MARGIN for _, end in offsets)
        if self._width >= self._widest:  # A word that fills even this window is split as it stands.
            return count
        return words.index(words[min(count, len(words) - 1)]) if words else 0


def share_room(first: Window, second: Window, room: int) -> tuple[int, int]:
    """Return how many tokens each text of a pair keeps, when the longer one is cut first."""
    if first.tokens + second.tokens <= room:
        return first.tokens, second.tokens
    half = room // 2
    if min(first.tokens, second.tokens) <= half:
        shorter = min(first.tokens, second.tokens)
        return (shorter, room - shorter) if first.tokens == shorter else (room - shorter, shorter)
    if room % 2 and _is_longer(first, second):
        return room - half, half
    return half, room - half


def _is_longer(first: Window, second: Window) -> bool:
    """Say whether the first text has more tokens, reading little more than the shorter one."""
    while True:
        behind = second if first.tokens > second.tokens else first
        if behind.is_whole:
            return behind is second
        behind.widen()
