"""Reads and writes an HTTP body of tensors: JSON, and then the bytes of those sent in binary."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.wire import elements, strings
from packwell.wire.datatypes import ALL_DTYPES, datatype_of, dtype_of
from packwell.wire.documents import Document, Reserve, brief, dumps, uncounted

JSON_LENGTH_HEADER = "inference-header-content-length"
MAX_RANK = 16
MAX_TENSORS = 1024
MAX_STRINGS = 1 << 16  # in a request's BYTES tensors. Each is read by itself, into an object.
_LONG_TEXT = 1 << 20  # Longer JSON stays in pieces, since joining them would hold it twice.

Chunk = bytes | memoryview


class Tensor(Document):
    """A tensor, with its elements in `data` or in the binary part of the body."""

    model_config = ConfigDict(extra="ignore")

    name: str = Field(max_length=1024)
    # Not strict: some JSON writers give 2 as 2.0, and protobuf's gives it as "2".
    shape: list[Annotated[int, Field(ge=0, strict=False)]] = Field(max_length=MAX_RANK)
    datatype: str = Field(json_schema_extra={"enum": list(ALL_DTYPES)})
    parameters: dict[str, Any] | None = Field(
        None, description="`binary_data_size` replaces `data` in the binary extension."
    )
    data: Any = Field(None, description="The elements in row-major order, flat or nested.")

    @property
    def place(self) -> str:
        """The words that name this tensor in a refusal."""
        return f"tensor {self.name[:128]!r}"


class Layout(NamedTuple):
    """A tensor's shape and element type."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def within(self, max_bytes: int, place: str) -> "Layout":
        """Return this layout, or raise `TooLarge` if its tensor would be past `max_bytes`."""
        # An empty tensor's other sides count too: they size tables, and must fit an int64.
        if math.prod(side or 1 for side in self.shape) * self.dtype.itemsize > max_bytes:
            raise TooLarge(
                f"{place}: shape {brief(list(self.shape))} of {self.dtype} is past the limit of "
                f"{max_bytes} bytes"
            )
        return self


@dataclass(frozen=True, slots=True)
class EncodedBody:
    """A body that is ready to send. `json_length` is set when binary tensors follow the JSON."""

    chunks: list[Chunk]
    json_length: int | None = None

    @property
    def headers(self) -> dict[str, str]:
        if self.json_length is None:
            return {"content-type": "application/json"}
        return {
            "content-type": "application/octet-stream",
            JSON_LENGTH_HEADER: str(self.json_length),
        }


def layouts(tensors: Sequence[Tensor], max_bytes: int) -> dict[str, Layout]:
    """Return each tensor's layout by name, or raise if together they are past `max_bytes`."""
    by_name: dict[str, Layout] = {}
    for tensor in tensors:
        if tensor.name in by_name:
            raise InvalidParameter(f"{tensor.place} is given twice; names must be distinct")
        layout = Layout(tuple(tensor.shape), dtype_of(tensor.datatype, tensor.place))
        by_name[tensor.name] = layout.within(max_bytes, tensor.place)
    if (total := sum(layout.nbytes for layout in by_name.values())) > max_bytes:
        raise TooLarge(f"the tensors take {total} bytes, past the limit of {max_bytes} bytes")
    if sum(math.prod(shape) for shape, dtype in by_name.values() if dtype.hasobject) > MAX_STRINGS:
        raise TooLarge(f"the BYTES tensors have more than {MAX_STRINGS} elements")
    return by_name


def decode(
    tensors: Sequence[Tensor], binary: memoryview, max_bytes: int, reserve: Reserve = uncounted
) -> dict[str, np.ndarray]:
    """Return the tensors' arrays by name. Those sent in binary are views of `binary` if aligned."""
    return read(tensors, sent_layouts(tensors, max_bytes), binary, reserve)


def sent_layouts(tensors: Sequence[Tensor], max_bytes: int) -> list[Layout]:
    """Return the tensors' layouts in order, and check that each comes with its elements."""
    sent = list(layouts(tensors, max_bytes).values())
    for tensor, layout in zip(tensors, sent, strict=True):
        parameters = tensor.parameters or {}
        if "shared_memory_region" in parameters:
            raise UnsupportedParameter(f"{tensor.place}: shared memory is not supported")
        size = parameters.get("binary_data_size")
        if (size is None) == (tensor.data is None):
            raise InvalidParameter(
                f"{tensor.place} needs exactly one of data and parameters.binary_data_size"
            )
        if layout.dtype.hasobject:
            if size is not None and (type(size) is not int or size < 0):
                raise InvalidParameter(
                    f"{tensor.place}: binary_data_size is {brief(size)}; it must be a count"
                )
        elif size not in (None, layout.nbytes):
            raise InvalidParameter(
                f"{tensor.place}: binary_data_size is {brief(size)}; shape {tensor.shape} of "
                f"{tensor.datatype} takes {layout.nbytes} bytes"
            )
    return sent


def read(
    tensors: Sequence[Tensor], sent: Sequence[Layout], binary: memoryview, reserve: Reserve
) -> dict[str, np.ndarray]:
    """Return the tensors' arrays by name, given the layouts that `sent_layouts` has checked."""
    arrays = {}
    for tensor, layout in zip(tensors, sent, strict=True):
        if tensor.data is not None:
            arrays[tensor.name] = _from_json(tensor, layout, reserve)
            continue
        if len(binary) < (nbytes := int((tensor.parameters or {})["binary_data_size"])):
            raise InvalidParameter(
                f"{tensor.place} takes {nbytes} bytes, and {len(binary)} are left after the "
                "JSON, whose length Inference-Header-Content-Length must give"
            )
        arrays[tensor.name] = from_bytes(binary[:nbytes], layout, reserve, tensor.place)
        binary = binary[nbytes:]
    if len(binary):
        raise InvalidParameter(f"the body ends with {len(binary)} bytes that belong to no tensor")
    return arrays


def _from_json(tensor: Tensor, layout: Layout, reserve: Reserve) -> np.ndarray:
    if layout.dtype.hasobject:
        return strings.from_json(tensor.data, layout.shape, tensor.place, reserve)
    return elements.from_json(tensor.data, *layout, tensor.place, reserve)


def from_bytes(
    data: memoryview, layout: Layout, reserve: Reserve, place: str = "the tensor"
) -> np.ndarray:
    """Return a view of `data`, or a copy if it is not aligned, or holds booleans or strings."""
    if layout.dtype.hasobject:
        return strings.from_bytes(data, layout.shape, place, reserve)
    array = np.frombuffer(data, layout.dtype).reshape(layout.shape)
    if array.flags.aligned and layout.dtype.kind != "b":
        return array
    reserve(len(data))
    if layout.dtype.kind == "b":  # Any byte but 0 is true, and numpy's own booleans must be 0 or 1.
        return array.view(np.uint8).astype(bool)
    return array.copy()


def to_bytes(array: np.ndarray) -> Chunk:
    """Return the elements as little-endian, row-major bytes, and copy them only if they are not."""
    if array.dtype.hasobject:
        return strings.to_bytes(array)
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view("u1").data


def describe(name: str, shape: Sequence[int], dtype: np.dtype) -> dict[str, Any]:
    """Return a tensor's metadata as the protocol writes it."""
    return {"name": name, "shape": list(shape), "datatype": datatype_of(dtype)}


def encode(
    fields: Mapping[str, object],
    key: str,
    arrays: Mapping[str, np.ndarray],
    binary: Collection[str],
) -> EncodedBody:
    """Write `fields`, with `arrays` under `key`. The arrays named in `binary` follow the JSON."""
    descriptions = []
    binary_chunks = []
    for name, array in arrays.items():
        description = describe(name, array.shape, array.dtype)
        if name in binary:
            binary_chunks.append(to_bytes(array))
            description["parameters"] = {"binary_data_size": len(binary_chunks[-1])}
        descriptions.append(description)
    if len(binary_chunks) == len(arrays):
        text: list[Chunk] = [dumps({**fields, key: descriptions})]
    else:
        text = [dumps({**fields, key: []}).removesuffix(b"]}")]
        for index, description in enumerate(descriptions):
            if index:
                text.append(b",")
            text.append(dumps(description).removesuffix(b"}"))
            if description["name"] not in binary:
                text += b',"data":', *elements.to_json(arrays[description["name"]])
            text.append(b"}")
        text.append(b"]}")
    json_length = sum(map(len, text))
    if json_length < _LONG_TEXT:
        text = [b"".join(text)]
    return EncodedBody([*text, *binary_chunks], json_length if binary_chunks else None)
