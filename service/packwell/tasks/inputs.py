"""Checks the inputs of a call, and brings their many forms to one."""

import reprlib
from collections.abc import Iterable, Mapping, Set
from itertools import islice
from os import PathLike
from typing import NamedTuple

from PIL import Image

from packwell.errors import InvalidParameter, TooLarge
from packwell.tasks.limits import Limits
from packwell.wire.results import is_single

Input = str | tuple[str, str] | Mapping[str, str] | PathLike[str] | bytes | Image.Image


class Text(NamedTuple):
    """Holds a text, or a pair of them."""

    first: str
    second: str | None = None


def listed(inputs: object, limits: Limits) -> list[object]:
    """Return the inputs as a list. No more of an iterator is read than the limit allows."""
    if is_single(inputs):
        return [inputs]
    if isinstance(inputs, Set) or getattr(inputs, "ndim", 1) != 1:
        raise InvalidParameter(f"the inputs are {reprlib.repr(inputs)}, and must be a list")
    assert isinstance(inputs, Iterable)
    items = list(islice(inputs, limits.max_inputs + 1))
    if len(items) > limits.max_inputs:
        raise TooLarge(
            f"the call has more than {limits.max_inputs} inputs: split it, or raise max_inputs"
        )
    return items


def as_text(item: object, place: str, limits: Limits) -> Text:
    """Check a string, two strings, or a mapping with `text` and perhaps `text_pair`."""
    parts: list[object] = [item]
    if isinstance(item, tuple | list) and len(item) == 2:
        parts = list(item)
    elif isinstance(item, Mapping) and {"text"} <= item.keys() <= {"text", "text_pair"}:
        parts = [item["text"]]
        if item.get("text_pair") is not None:
            parts.append(item["text_pair"])
    strings = [part for part in parts if isinstance(part, str)]
    if len(strings) < len(parts):
        raise InvalidParameter(
            f"{place} is {reprlib.repr(item)}, and this model takes a string or a pair of strings"
        )
    return Text(*(checked_string(string, place, limits) for string in strings))


def checked_string(item: object, place: str, limits: Limits) -> str:
    if not isinstance(item, str):
        raise InvalidParameter(f"{place} is {reprlib.repr(item)}, and must be a string")
    if len(item) > limits.max_characters:
        raise TooLarge(
            f"{place} has {len(item)} characters, past the limit of {limits.max_characters}: "
            "shorten it, or raise max_characters"
        )
    return item
