"""Turns the protocol's BYTES inputs, `text` and `text_pair` or else `image`, into a task's call."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.tasks.calls import Outputs
from packwell.wire.documents import brief

_NAMES = ({"text"}, {"text", "text_pair"}, {"image"})
_OPTIONS = ("truncate", "prompt_name", "dimensions")


def has_bytes(inputs: Mapping[str, np.ndarray]) -> bool:
    return any(array.dtype.hasobject for array in inputs.values())


def call_for(inputs: Mapping[str, np.ndarray], parameters: Mapping[str, Any]) -> Outputs:
    """Return the call for these inputs, with the options among a request's `parameters`."""
    if inputs.keys() not in _NAMES or not all(x.dtype.hasobject for x in inputs.values()):
        raise InvalidParameter(
            f"the inputs are {brief(list(inputs))}, and those of type BYTES must be the only ones: "
            "'text', with or without 'text_pair', or 'image'"
        )
    columns = {name: _elements(name, array) for name, array in inputs.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise InvalidParameter("'text' and 'text_pair' must have the same number of elements")
    items: list[Any]
    if "image" in columns:
        items = list(map(_picture, columns["image"]))
    else:
        texts = ([_text(name, each) for each in column] for name, column in columns.items())
        items = [dict(zip(columns, row, strict=True)) for row in zip(*texts, strict=True)]
    return Outputs(items, **{name: parameters[name] for name in _OPTIONS if name in parameters})


def _elements(name: str, array: np.ndarray) -> list[str | bytes]:
    if not array.size or array.shape[1:] not in ((), (1,)):
        raise InvalidParameter(
            f"the input {name!r} has the shape {list(array.shape)}, and must be [N] or [N, 1], "
            "with at least one element"
        )
    return list(array.flat)


def _text(name: str, element: str | bytes) -> str:
    try:
        return element if isinstance(element, str) else element.decode()
    except UnicodeDecodeError as error:
        raise InvalidParameter(f"the input {name!r} is not UTF-8: {error.reason}") from error


def _picture(element: str | bytes) -> object:
    """Return a file's bytes as they are, and mark anything else as a data URL."""
    is_file = isinstance(element, bytes) and not element.startswith(b"data:")
    return element if is_file else {"image": _text("image", element)}
