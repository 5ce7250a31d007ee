"""Finds a checkpoint's tensors by name in its safetensors files."""

import json
from math import prod
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.folder import Folder
from packwell.formats.safetensors_types import FLOAT_TYPES
from packwell.wire.documents import brief

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_MOST_HEADER_BYTES = 1 << 21  # The largest encoders have under a tenth of that.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}

_Count = Annotated[int, Field(ge=0, strict=True)]


class _Entry(BaseModel):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


_HEADER = TypeAdapter(dict[str, _Entry])


class Tensors:
    """The tensors in a folder, or in its `subfolder`. Their files are mapped, and not read."""

    def __init__(self, folder: Folder, subfolder: str = "") -> None:
        self._places: dict[str, tuple[str, _Entry, np.ndarray]] = {}
        self.prefix = f"{subfolder}/" if subfolder else ""
        """What comes before its tensors' names, among those of the whole folder."""
        self.nbytes = 0
        for file in weight_files(folder, subfolder):
            entries, data = _read_header(file, folder.map(file))
            self.nbytes += len(data)
            for name, entry in entries.items():
                if (
                    self._places.setdefault(_current_name(name), (file, entry, data))[1]
                    is not entry
                ):
                    raise InvalidParameter(f"the checkpoint holds the tensor {brief(name)} twice")

    def has_module(self, path: str) -> bool:
        """Return whether any tensor lies within the module of this dotted path."""
        return any(name.startswith(f"{path}.") for name in self._places)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return a tensor in f32. It must have this shape."""
        return np.asarray(self.stored(name, shape), np.float32)

    def stored(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return a tensor as `floats_of` gives it. It must have this shape."""
        if name not in self._places:
            raise InvalidParameter(
                f"the checkpoint has no tensor {name!r}, which its config.json calls for. "
                "packwell draws no weights at random: save the whole model, with its head"
            )
        file, entry, data = self._places[name]
        if entry.shape != shape:
            raise InvalidParameter(
                f"the tensor {name!r} has the shape {brief(list(entry.shape))}, "
                f"and config.json calls for {list(shape)}"
            )
        if entry.dtype not in FLOAT_TYPES:
            raise UnsupportedParameter(
                f"the tensor {name!r} is {brief(entry.dtype)}: save the model in f32, f16 or bf16"
            )
        start, end = entry.data_offsets
        if end - start != prod(shape) * np.dtype(FLOAT_TYPES[entry.dtype]).itemsize:
            raise _damaged(file, f"the bytes of {name!r} do not fit its shape")
        return floats_of(data[start:end], entry.dtype).reshape(shape)


def floats_of(content: np.ndarray, dtype: str) -> np.ndarray:
    """View bytes as one of safetensors' types of floats. Those of f64 are rounded to f32."""
    values: np.ndarray = content.view(FLOAT_TYPES[dtype])
    return values.astype(np.float32) if dtype == "F64" else values


def float_tensors(file: str, content: np.ndarray) -> dict[str, tuple[int, str]]:
    """Return the offset and the type of each float tensor in a file, by its name in the folder."""
    entries, data = _read_header(file, content)
    header, prefix = len(content) - len(data), file[: file.rfind("/") + 1]
    return {
        prefix + _current_name(name): (header + entry.data_offsets[0], entry.dtype)
        for name, entry in entries.items()
        if entry.dtype in FLOAT_TYPES and 0 not in entry.shape
    }


def tensor_extents(file: str, content: np.ndarray) -> list[tuple[int, int]]:
    """Return the offset and the size of each tensor in a file, in order."""
    entries, data = _read_header(file, content)
    spans = sorted(entry.data_offsets for entry in entries.values())
    bounds = [bound for span in spans for bound in span]
    if bounds != sorted(bounds):
        raise _damaged(file, "its tensors overlap")
    header = len(content) - len(data)
    return [(header + start, end - start) for start, end in spans if end > start]


def weight_files(folder: Folder, subfolder: str = "") -> list[str]:
    """Return the one file that holds a checkpoint, or its shards."""
    prefix = f"{subfolder}/" if subfolder else ""
    if folder.has(prefix + WEIGHTS):
        return [prefix + WEIGHTS]
    if folder.has(prefix + SHARD_INDEX):
        shards = folder.settings(prefix + SHARD_INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
            raise InvalidParameter(
                f"{SHARD_INDEX} must have a weight_map, from tensors to their files"
            )
        return [prefix + name for name in dict.fromkeys(shards.values())]
    if pickle := next((prefix + name for name in _PICKLES if folder.has(prefix + name)), None):
        raise UnsupportedParameter(
            f"the weights are in {pickle}, and packwell loads no pickle: "
            "load the model once with its own library, and save it again as safetensors"
        )
    raise InvalidParameter(f"the model's folder has no {prefix}{WEIGHTS}")


def _read_header(file: str, content: np.ndarray) -> tuple[dict[str, _Entry], np.ndarray]:
    """Return a file's entries, and the bytes that their offsets count in."""
    length = int.from_bytes(content[:8].tobytes(), "little")
    if length > min(_MOST_HEADER_BYTES, len(content) - 8):
        raise _damaged(file, "it does not start with a safetensors header")
    try:
        header = dict(json.loads(content[8 : 8 + length].tobytes()))
        header.pop("__metadata__", None)
        entries = _HEADER.validate_python(header)
    except (RecursionError, TypeError, ValidationError, ValueError) as error:
        raise _damaged(file, "its header cannot be read") from error
    data = content[8 + length :]
    if max((entry.data_offsets[1] for entry in entries.values()), default=0) != len(data):
        raise _damaged(file, "it is not as long as its header says")
    return entries, data


def _current_name(name: str) -> str:
    for old, new in _OLD_NAMES.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


def _damaged(file: str, cause: str) -> InvalidParameter:
    return InvalidParameter(f"{file} is damaged: {cause}. Download or save it again")
