"""Finds the tensors in an ONNX file without parsing it, so that it can be cut into parts."""

from collections import Counter

import numpy as np

from packwell.formats.parts import LARGE_BYTES, cut
from packwell.wire import protobuf

MOST_TENSORS = 200_000
LIMITS = {
    "field": 4_000_000,
    "message": 1_000_000,
    "node": 200_000,
    "declared tensor": 250_000,
    "tensor": MOST_TENSORS,
    "initializer": MOST_TENSORS,
    "weight list": MOST_TENSORS,
    "constant list": MOST_TENSORS,
}
"""The most that an ONNX file may hold, whatever its size: a few bytes of gzip can hold millions."""

# Field numbers from onnx.proto, for the ways down from a model to the values of a tensor.
_VALUES = (4, 5, 7, 9, 10, 11)
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "initializer"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "initializer": dict.fromkeys(_VALUES, "weight list"),
    "tensor": dict.fromkeys(_VALUES, "constant list"),
}
TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "initializer"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""The ways down to every tensor that an import can read."""
_TO_EXTERNAL_DATA = TO_TENSORS | {
    "initializer": {13: "entry"},
    "tensor": {13: "entry"},
    "entry": {1: "key", 2: "value"},
}
_TO_INITIALIZERS = {"model": {7: "graph"}, "graph": {5: "initializer"}}
_NAME, _RAW_DATA = 8, 9
_LONGEST_PATH = 4096


def split(content: bytes | memoryview, limited: bool = True) -> list[np.ndarray]:
    """Cut any bytes into parts. If `limited`, refuse a file that is plainly past the `LIMITS`."""
    view = memoryview(content)
    extents = [
        (start, end - start)
        for kind, start, end in protobuf.leaves(view, _FIELDS, "model", LIMITS if limited else {})
        if (kind == "weight list" and end > start)
        or (kind == "constant list" and end - start >= LARGE_BYTES)
    ]
    return cut(content, extents)


def tensor_names(content: memoryview) -> dict[int, str]:
    """Name the raw values of the main graph's initializers, by their offsets in the file.

    Only the frame's bytes are read. An ambiguous name, which no sound file has, is left out.
    """
    names = {}
    for kind, start, end in protobuf.leaves(content, _TO_INITIALIZERS, "model", {}):
        if kind == "initializer":
            fields = {
                field.number: field for field in protobuf.delimited_fields(content, start, end)
            }
            if (name := fields.get(_NAME)) and (values := fields.get(_RAW_DATA)):
                names[values.start] = str(content[name.start : name.end], "utf-8", "replace")
    counts = Counter(names.values())
    return {offset: name for offset, name in names.items() if counts[name] == 1}


def external_files(content: bytes | memoryview) -> list[str]:
    """Return the locations of the model's external data, as the file writes them."""
    locations = set()
    key = b""
    for kind, start, end in protobuf.leaves(
        memoryview(content), _TO_EXTERNAL_DATA, "model", LIMITS
    ):
        text = bytes(content[start : min(end, start + _LONGEST_PATH)])
        if kind == "key":
            key = text
        elif kind == "value" and key == b"location":
            locations.add(text.decode(errors="replace"))
    return sorted(locations)
