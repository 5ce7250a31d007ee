"""The outputs that a request asks for, in the form that it asks for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.server.http import response_schemas as views
from packwell.server.http.inputs import Inputs, place
from packwell.server.http.response import Answer
from packwell.store import Registration
from packwell.wire import npy, tensors
from packwell.wire.documents import brief

# What one element may take as JSON text, and one class as a Python string.
_FLOAT_TEXT_BYTES = 24
_CLASS_BYTES = 128


class OutputOptions(NamedTuple):
    binary: bool
    classes: int


def wishes(inputs: Inputs, record: Registration, only: str | None) -> dict[str, OutputOptions]:
    """What is wanted, by output name. `only` names the one output of a .npy answer."""
    names = [spec.name for spec in record.outputs]
    binary = _flag(inputs.parameters, "binary_data_output", inputs.is_npy)
    asked = [(o.name, o.parameters or {}) for o in inputs.outputs]
    wanted = {}
    for name, parameters in asked or [(name, {}) for name in ([only] if only else names)]:
        if name not in names or name in wanted:
            raise InvalidParameter(
                f"{place(record)}: the output {brief(name)} is unknown or asked for twice; "
                f"there are {', '.join(map(repr, names))}"
            )
        if "shared_memory_region" in parameters:
            raise UnsupportedParameter(f"output {name!r}: shared memory is not supported")
        classes = parameters.get("classification", 0)
        if type(classes) is not int or classes < 0:
            raise InvalidParameter(
                f"output {name!r}: classification is {brief(classes)}; it must be a count"
            )
        wanted[name] = OutputOptions(_flag(parameters, "binary_data", binary), classes)
    if inputs.is_npy and len(wanted) != 1:
        raise InvalidParameter(
            f"{place(record)} gives {', '.join(map(repr, names))}, and a .npy file holds one "
            "array; choose with ?output=NAME"
        )
    return wanted


def as_npy(array: np.ndarray) -> Answer:
    return Answer(npy.encode(array), {"content-type": npy.MEDIA_TYPE})


def as_document(
    fields: Mapping[str, object],
    arrays: Mapping[str, np.ndarray],
    wanted: Mapping[str, OutputOptions],
    record: Registration,
    max_bytes: int,
) -> Answer:
    chosen, text_bytes = {}, 0
    for name, options in wanted.items():
        array = arrays[name]
        if options.classes:
            rows = array.shape[:1] if views.is_batched(record) else ()
            array = array.reshape(*rows, int(np.prod(array.shape[len(rows) :])))
            text_bytes += array[..., : min(options.classes, array.size)].size * _CLASS_BYTES
        elif not options.binary:
            width = _FLOAT_TEXT_BYTES if array.dtype.kind == "f" else 2 + 3 * array.itemsize
            text_bytes += array.size * width
        if text_bytes > max_bytes:
            raise TooLarge(
                f"{place(record)}: as text, the outputs would pass the limit of {max_bytes} "
                "bytes; set the parameter binary_data_output"
            )
        chosen[name] = _classify(array, options.classes) if options.classes else array
    binary = [name for name, options in wanted.items() if options.binary]
    message = tensors.encode(fields, "outputs", chosen, binary)
    return Answer(message.chunks, message.headers)


def _classify(scores: np.ndarray, count: int) -> np.ndarray:
    """The highest scores of each row as "value:index", the lowest index first among equals."""
    is_float = scores.dtype.kind == "f"
    order = np.argsort(-scores if is_float else ~scores, kind="stable")
    order = order[..., : min(count, scores.shape[-1])]
    best = np.take_along_axis(scores, order, -1)
    pairs = zip(best.ravel().tolist(), order.ravel().tolist(), strict=True)
    texts = [f"{value:{'f' if is_float else 'd'}}:{index}" for value, index in pairs]
    return np.array(texts, object).reshape(order.shape)


def _flag(parameters: Mapping[str, Any], name: str, default: bool) -> bool:
    value = parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidParameter(f"{name} is {brief(value)}; it must be true or false")
    return value
