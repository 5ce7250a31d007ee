"""Parses a long request's tensors straight into arrays, with no Python object for each element.

It takes only what is plainly right. The rest is left to `documents`, which says what is wrong.
"""

import json
from itertools import chain
from typing import Any

import numpy as np
import simdjson

MOST_OBJECTS = 64  # With as few arrays outside the data, the rest is small and shallow.
_MOST_ROWS = 1 << 16


def parse(text: bytes, arrays: int) -> dict[str, Any] | None:
    """Each input's `data` becomes an array, nested as it was. `arrays` counts the text's "["."""
    if arrays > _MOST_ROWS:
        return None
    try:
        root = _fields(simdjson.Parser().parse(text))
        root["inputs"] = inputs = list(map(_fields, root["inputs"]))
        for tensor in inputs:
            tensor["data"], rows = _array(tensor["data"], tensor["datatype"].startswith("FP"))
            arrays -= rows
        for fields in (*inputs, root) if arrays <= MOST_OBJECTS else ():
            for name, value in fields.items():
                if own := getattr(value, "mini", b""):  # An array or an object has that.
                    fields[name], arrays = json.loads(own), arrays - own.count(b"[")
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
    # One is the list of inputs. Any more would be lists among the numbers.
    return root if arrays == 1 else None


def _fields(parsed: Any) -> dict[str, Any]:
    if len(fields := {name: parsed[name] for name in parsed}) != len(parsed):
        raise ValueError("a key is repeated")
    return fields


def _array(data: Any, is_float: bool) -> tuple[np.ndarray, int]:
    """Also count its lists."""
    level, nesting, rows = [data], [len(data)], 1
    while isinstance(level[0][0], simdjson.Array):
        if len(level) * nesting[-1] > _MOST_ROWS:
            raise ValueError("it has too many rows")
        level = list(chain.from_iterable(level))
        (length,) = set(map(len, level))
        nesting, rows = [*nesting, length], rows + len(level)
    kind, dtype = ("d", np.float64) if is_float else ("i", np.int64)
    return np.frombuffer(data.as_buffer(of_type=kind), dtype).reshape(nesting), rows
