"""An inference request in any of its forms, as arrays checked against what will run on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators import TensorSpec
from packwell.server.http import response_schemas as views
from packwell.server.http.body import Payload
from packwell.server.http.request_schemas import RequestedOutput, RunRequest
from packwell.store import Registration
from packwell.wire import npy, tensors
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import brief, loads


@dataclass(slots=True)
class Inputs:
    arrays: dict[str, np.ndarray]
    parameters: dict[str, Any] = field(default_factory=dict)
    outputs: list[RequestedOutput] = field(default_factory=list)
    id: str | None = None
    is_npy: bool = False


def read(
    payload: Payload, schema: type[RunRequest], record: Registration, max_bytes: int
) -> Inputs:
    if payload.form == "document":
        request = loads(payload.document, schema)
        arrays = tensors.decode(request.inputs, payload.binary, max_bytes)
        inputs = Inputs(arrays, request.parameters or {}, request.outputs or [], request.id)
    elif payload.form == "npy":
        spec = _only_input(record, "a .npy body")
        inputs = Inputs({spec.name: npy.decode(payload.binary, max_bytes)}, is_npy=True)
    else:
        spec = _only_input(record, "a raw body")
        array = tensors.from_bytes(payload.binary, _raw_layout(spec, record, len(payload.binary)))
        inputs = Inputs({spec.name: array}, {"binary_data_output": True})
    check(record, inputs.arrays, record.inputs)
    return inputs


def check(
    record: Registration,
    given: Mapping[str, np.ndarray | tensors.Layout],
    required: tuple[TensorSpec, ...],
) -> None:
    """Check names and element types. Shapes are for the operator or model to judge."""
    specs = {spec.name: spec for spec in record.inputs}
    for name, tensor in given.items():
        if name not in specs:
            raise InvalidParameter(
                f"{place(record)} has no input {brief(name)}; it takes {_names(record)}"
            )
        if tensor.dtype != specs[name].dtype:
            raise InvalidParameter(
                f"{place(record)}: the dtype of {name!r} is {_both_names(tensor.dtype)}; "
                f"it must be {_both_names(specs[name].dtype)}"
            )
    for spec in required:
        if spec.name not in given:
            raise InvalidParameter(f"{place(record)}: the input {spec.name!r} is missing")


def place(record: Registration) -> str:
    return f"{record.kind} {record.name!r}"


def _names(record: Registration) -> str:
    return ", ".join(repr(spec.name) for spec in record.inputs)


def _both_names(dtype: np.dtype) -> str:
    return f"{datatype_of(dtype)} ({dtype})"


def _only_input(record: Registration, form: str) -> TensorSpec:
    if len(record.inputs) != 1:
        raise InvalidParameter(
            f"{place(record)} takes {_names(record)}; {form} can only be the one input"
        )
    return record.inputs[0]


def _raw_layout(spec: TensorSpec, record: Registration, size: int) -> tensors.Layout:
    shape = list(spec.shape)
    if shape.count(-1) > 1 and views.is_batched(record):
        shape[0] = 1
    step = math.prod(side for side in shape if side != -1) * spec.dtype.itemsize
    layout = tensors.Layout(tuple(size // (step or 1) if n == -1 else n for n in shape), spec.dtype)
    if shape.count(-1) > 1 or layout.nbytes != size:
        raise InvalidParameter(
            f"{place(record)}: a raw body of {size} bytes does not settle the shape "
            f"{list(spec.shape)} of {spec.name!r}; name the shape in a JSON header"
        )
    return layout
