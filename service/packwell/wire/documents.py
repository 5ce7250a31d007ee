"""The JSON of requests and answers: strict on the way out, and validated on the way in."""

import codecs
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from packwell.errors import InvalidParameter, TooLarge

# Parsed, an array takes about 70 bytes and an object 200, though each may be written in three.
# These caps keep the worst document near the cost of a flat list of floats of the same length.
MAX_ARRAYS = 1 << 22
MAX_OBJECTS = 1 << 16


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
    if text.count(b"[") > MAX_ARRAYS or text.count(b"{") > MAX_OBJECTS:
        raise TooLarge(
            f"the JSON holds more than {MAX_ARRAYS} arrays or {MAX_OBJECTS} objects; "
            "send the data flat, or in binary"
        )
    try:
        value = pydantic_core.from_json(text.removeprefix(codecs.BOM_UTF8) or b"{}")
    except ValueError as error:
        raise InvalidParameter(
            f"the body is not valid JSON in UTF-8: {error}; it starts with {text[:16]!r}"
        ) from None
    if not isinstance(value, dict):
        raise InvalidParameter(f"the body is {brief(value)}; it must be a JSON object")
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise InvalidParameter(
            explain(error.errors(include_url=False, include_context=False))
        ) from None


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
