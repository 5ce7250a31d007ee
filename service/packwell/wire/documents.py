"""Parses and validates the JSON of requests within limits, and writes answers as strict JSON.

pydantic does both. A tensor's long `data` is left to `json_arrays` and `elements`.
"""

import codecs
import re
import reprlib
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from packwell.errors import InvalidParameter, TooLarge
from packwell.locks import fork_safe_lock
from packwell.wire import json_arrays
from packwell.wire.json_arrays import ArrayText, Text

Reserve = Callable[[int], None]
"""Counts bytes that a reader is about to take, or raises if there is no room for them."""

# These bound the time for which the parser holds the GIL. A tensor's long `data` is not counted.
MAX_VALUES = 1 << 18
MAX_OBJECTS = 1 << 16
MAX_BYTES = 1 << 23
# The memory that a value and an object take once validated, though two bytes can write either.
_VALUE_BYTES, _OBJECT_BYTES = 128, 768

_MAX_EXPLAINED = 1 << 12  # pydantic describes either all its errors, or none.
_SHORT_TEXT = 1 << 12  # Up to this length, parsing is too cheap to count or to split.
_LONG_TEXT = 1 << 22  # From this length, parsing holds the GIL long enough to delay probes.
_parsing_long_text = fork_safe_lock()
_STRING = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)', re.DOTALL)


class Document(BaseModel):
    """The base class of every JSON schema. It casts no value, and refuses unknown fields."""

    model_config = ConfigDict(strict=True, extra="forbid")
    holds_files: ClassVar[bool] = False
    """Whether its strings may be files in base64, for which `MAX_BYTES` would be too little."""


AnyDocument = TypeVar("AnyDocument", bound=Document)


def dumps(value: object) -> bytes:
    """Write strict JSON, in which NumPy's scalars and arrays become numbers and lists."""
    try:
        return pydantic_core.to_json(value, inf_nan_mode="strings", fallback=_from_numpy)
    except pydantic_core.PydanticSerializationError as error:
        raise InvalidParameter(str(error)) from None


def uncounted(nbytes: int) -> None:
    """Reserve nothing. This is the `Reserve` for a caller that has no limit on memory."""


def loads(text: Text, schema: type[AnyDocument], reserve: Reserve = uncounted) -> AnyDocument:
    """Parse and validate `text`. An empty text counts as an empty object.

    In a long text, the `data` of each input is left as a `json_arrays.ArrayText`.
    """
    if text.startswith(codecs.BOM_UTF8):
        reserve(len(text))
        text = text.removeprefix(codecs.BOM_UTF8)
    if schema.holds_files:
        value = parse(text or b"{}", reserve, len(text))
    elif len(text) > _SHORT_TEXT and (arrays := json_arrays.find(text)):
        value = _parse_around(text, arrays, reserve)
    else:
        value = parse(text or b"{}", reserve)
    if not isinstance(value, dict):
        raise InvalidParameter(f"the body is {brief(value)}; it must be a JSON object")
    return validated(value, schema)


def parse(text: Text, reserve: Reserve = uncounted, max_bytes: int = MAX_BYTES) -> Any:
    """Parse any JSON value, after reserving the memory that the result will take."""
    if len(text) > _SHORT_TEXT:
        size = _parsed_size(text)
        if len(text) > max_bytes:
            raise TooLarge(f"besides its inputs' data, the JSON is longer than {max_bytes} bytes")
        reserve(size)
    try:
        if len(text) < _LONG_TEXT:
            return pydantic_core.from_json(_quote_infinities(text))
        return _parse_long(text)
    except ValueError as error:
        raise InvalidParameter(
            f"the body is not valid JSON in UTF-8: {error}; it starts with {bytes(text[:16])!r}"
        ) from None


def validated(value: object, schema: type[AnyDocument]) -> AnyDocument:
    """Return the parsed JSON as an instance of `schema`, or raise with its first few faults."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        if (faults := error.error_count()) > _MAX_EXPLAINED:
            raise InvalidParameter(
                f"the JSON has {faults} unknown, missing or wrong fields"
            ) from None
        raise InvalidParameter(
            explain(error.errors(include_url=False, include_context=False))
        ) from None


def _parse_around(text: Text, arrays: Sequence[ArrayText], reserve: Reserve) -> Any:
    """Parse the text, but leave unparsed those of `arrays` that are an input's `data`."""
    try:
        value = parse(json_arrays.with_placeholders(text, arrays, reserve), reserve)
    except InvalidParameter:
        # The whole text gives the fault's true place, or shows that an array was cut wrongly.
        with suppress(TooLarge):
            return parse(text, reserve)
        raise
    input_arrays = json_arrays.replace_placeholders(value, arrays)
    if len(input_arrays) < len(arrays):
        value = parse(json_arrays.with_placeholders(text, input_arrays, reserve), reserve)
        json_arrays.replace_placeholders(value, input_arrays)
    return value


def _parsed_size(text: Text) -> int:
    """Return a bound on the memory that parsing takes, or raise if the text is past a limit."""
    commas, arrays, objects, keys = (
        json_arrays.count(text, mark, 0, len(text)) for mark in (b",", b"[", b"{", b":")
    )
    if commas + arrays > MAX_VALUES or max(objects, keys) > MAX_OBJECTS:
        raise TooLarge(
            f"besides its inputs' data, the JSON holds more than {MAX_VALUES} values, or "
            f"{MAX_OBJECTS} objects or keys"
        )
    # Decoding a string from base64 copies it twice. One wide character widens all the others.
    is_narrow = text.isascii() and b"\\" not in text
    string_bytes = len(text) * (3 if is_narrow else 7)
    return string_bytes + (commas + arrays + keys) * _VALUE_BYTES + objects * _OBJECT_BYTES


def _parse_long(text: Text) -> Any:
    """Parse a text that is mostly strings, such as files in base64. Bare NaN is refused here.

    The parser holds the GIL throughout. So such texts take turns, with a pause between them in
    which the event loop answers probes.
    """
    with _parsing_long_text:
        try:
            return pydantic_core.from_json(text, allow_inf_nan=False)
        finally:
            time.sleep(len(text) * 1e-9)


def _quote_infinities(text: Text) -> Text:
    """Put quotes around each bare Infinity, so that a parsed infinity always means an overflow."""
    if b"Infinity" not in text or text.count(b"Infinity") == text.count(b'Infinity"'):
        return text
    parts = _STRING.split(bytes(text), 2 * MAX_OBJECTS)
    if b'"' in parts[-1]:
        raise TooLarge(f"beside a bare Infinity, the JSON may hold {2 * MAX_OBJECTS} strings")
    parts[::2] = (
        part.replace(b"Infinity", b'"Infinity"').replace(b'-"Infinity"', b'"-Infinity"')
        for part in parts[::2]
    )
    return b"".join(parts)


def brief(value: object) -> str:
    """Abbreviate `value` for a message. A request may hold megabytes where a number belongs."""
    return reprlib.repr(value)


def _from_numpy(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{value!r} is not a number, a string or a list of them")


def explain(errors: Sequence[Mapping[str, Any]]) -> str:
    """Describe the first few of pydantic's errors, each by its place, its value and its rule."""
    problems = []
    for problem in errors[:3]:
        steps = (f"[{s}]" if isinstance(s, int) else f".{s[:40]}" for s in problem["loc"])
        place = "".join(steps).removeprefix(".")
        if problem["type"] == "missing":
            problems.append(f"{place} is missing")
        elif problem["type"] == "extra_forbidden":
            problems.append(f"{place} is not a known field")
        else:
            rule = (
                problem["msg"].replace("Input should", "it must", 1).removeprefix("Value error, ")
            )
            problems.append(f"{place} is {brief(problem['input'])}: {rule}")
    return "; ".join(problems)
