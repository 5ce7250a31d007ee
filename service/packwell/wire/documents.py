"""The JSON of requests and answers: strict on the way out, and validated on the way in."""

import codecs
import gc
import re
import reprlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from packwell.errors import InvalidParameter, TooLarge
from packwell.locks import fork_safe_lock
from packwell.wire import json_arrays

# Parsed, an array takes about 70 bytes and an object 200, though each may be written in three.
# These caps keep the worst document near the cost of a flat list of floats of the same length.
MAX_ARRAYS = 1 << 22
MAX_OBJECTS = 1 << 16
_MOST = {b"[": MAX_ARRAYS, b"{": MAX_OBJECTS, b":": MAX_OBJECTS}

_SHORT_TEXT, _LONG_TEXT = 1 << 12, 1 << 22
_parsing_long_text = fork_safe_lock()
_STRING = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)', re.DOTALL)


class Document(BaseModel):
    """The base of every schema."""

    model_config = ConfigDict(strict=True, extra="forbid")


AnyDocument = TypeVar("AnyDocument", bound=Document)


def dumps(value: object) -> bytes:
    """Write strict JSON, in which NumPy's scalars and arrays become numbers and lists."""
    try:
        return pydantic_core.to_json(value, inf_nan_mode="strings", fallback=_plain)
    except pydantic_core.PydanticSerializationError as error:
        raise InvalidParameter(str(error)) from None


def loads(text: bytes, schema: type[AnyDocument]) -> AnyDocument:
    """Parse and validate `text`. An empty text counts as an empty object."""
    counts = {mark: _count(text, mark) for mark in _MOST} if len(text) > _SHORT_TEXT else {}
    if any(count > _MOST[mark] for mark, count in counts.items()):
        raise TooLarge(
            f"the JSON holds more than {MAX_ARRAYS} arrays, or {MAX_OBJECTS} objects or keys; "
            "send the data flat, or in binary"
        )
    text = text.removeprefix(codecs.BOM_UTF8) or b"{}"
    has_few_fields = counts and counts[b":"] <= 2 * json_arrays.MOST_OBJECTS
    try:
        with _turn_for(text):
            value = has_few_fields and json_arrays.parse(text, counts[b"["])
            value = value or pydantic_core.from_json(_quote_infinities(text))
    except ValueError as error:
        raise InvalidParameter(
            f"the body is not valid JSON in UTF-8: {error}; it starts with {text[:16]!r}"
        ) from None
    if not isinstance(value, dict):
        raise InvalidParameter(f"the body is {brief(value)}; it must be a JSON object")
    return validated(value, schema)


def validated(value: object, schema: type[AnyDocument]) -> AnyDocument:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise InvalidParameter(
            explain(error.errors(include_url=False, include_context=False))
        ) from None


def _count(text: bytes, mark: bytes) -> int:
    """For a rare byte, searching is ten times as fast as `count`."""
    start = 0
    for found in range(64):
        if not (start := text.find(mark, start) + 1):
            return found
    return 64 + text.count(mark, start)


def _turn_for(text: bytes) -> AbstractContextManager[None]:
    return nullcontext() if len(text) < _LONG_TEXT else _parsing_alone(len(text))


@contextmanager
def _parsing_alone(length: int) -> Iterator[None]:
    # The parser holds the GIL throughout. So long texts take turns, with a pause between them in
    # which the event loop answers probes, and without the collector, which would triple their time.
    with _parsing_long_text:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()
            time.sleep(length * 1e-9)


def _quote_infinities(text: bytes) -> bytes:
    """Make strings of bare tokens, so that an infinite float can only be a number too large."""
    if b"Infinity" not in text or text.count(b"Infinity") == text.count(b'Infinity"'):
        return text
    parts = _STRING.split(text, 2 * MAX_OBJECTS)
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


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{value!r} is not a number, a string or a list of them")


def explain(errors: Sequence[Mapping[str, Any]]) -> str:
    """The first few of pydantic's errors, each as a place, a value and a rule."""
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
