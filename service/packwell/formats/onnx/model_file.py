"""Parses an ONNX file and its external data for the importer, and diagnoses other formats."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from math import prod
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
from blake3 import blake3
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from packwell.errors import InvalidParameter, InvalidState, NotFound, TooLarge
from packwell.formats.onnx import parts as onnx_parts
from packwell.formats.onnx.parsing import PIECE_BYTES, RAW_DATA, Parser
from packwell.graph.load_meter import LoadMeter
from packwell.wire import protobuf
from packwell_kernels.runtime.program import address_of

# Where a format's signature lies, the signature, and what to tell the user.
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model: run `git lfs pull`"),
    (0, b"/annex/objects/", "a git-annex pointer, not the model: run `git annex get`"),
    (0, b"PK\x03\x04", "a zip archive (a PyTorch or Keras checkpoint?), not ONNX: export it"),
    (0, b"\x1f\x8b", "gzip-compressed, not ONNX: decompress it"),
    (0, b"\x89HDF", "an HDF5 (Keras) file, not ONNX: export it"),
    (0, b"\x93NUMPY", "a .npy array, not an ONNX model"),
    (0, b"GGUF", "a GGUF file, not an ONNX model"),
    (0, b"\x80\x02", "a Python pickle (a PyTorch checkpoint?), not ONNX: export it"),
    (0, b"\x80\x04", "a Python pickle (a PyTorch checkpoint?), not ONNX: export it"),
    (4, b"TFL3", "a TensorFlow Lite model, not ONNX: convert it"),
    (4, b"ORTM", "in ONNX Runtime's own .ort format: use the .onnx file that it came from"),
    (7, b'\x00{"', "a safetensors file, which holds weights but no graph, not an ONNX model"),
    (0, b"<", "HTML or XML (a download page?), not an ONNX model"),
    (0, b"{", "JSON, not an ONNX model"),
)
_MOST_AXES = 64  # as in NumPy
_LARGEST_FILE = (1 << 31) - 1
_IR_VERSION_TAG = b"\x08"  # the first field of every model that a protobuf library writes


class ModelFile:
    """A parsed model, with the folder that its external data must lie in."""

    def __init__(self, source: str | PathLike[str] | bytes, meter: LoadMeter) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            self.path, content = None, memoryview(bytes(source))
        else:
            self.path = Path(source)
            content = _read(self.path)
        self.meter, self.content = meter, content
        meter.grant(len(content))
        self._external_files: dict[Path, str] = {}  # each with a location that leads to it
        self._parser = Parser(content, meter.limited)
        self.raw_data = self._parser.raw_data  # of initializers, which `proto` lacks
        with suppress(DecodeError, UnicodeDecodeError):
            self.proto = self._parser.model()
            if self.proto.HasField("graph") and self.proto.opset_import:
                for info in chain(self.proto.graph.input, self.proto.graph.output):
                    _check_rank(info.name, len(info.type.tensor_type.shape.dim))
                return
        name = self.path.name if self.path else "the model"
        raise InvalidParameter(f"{name} is {_diagnosis(bytes(content[:64]))}")

    def source_again(self) -> Callable[[], Path | bytes]:
        """Return a function that gives this model later, and fails if its files have changed."""
        if self.path is None:
            return partial(bytes, self.content.obj)
        model = self.path.absolute()
        external = (model.parent / location for location in self._external_files.values())
        digests = {model: blake3(self.content).digest()}
        digests |= {path: blake3(_read(path)).digest() for path in external}
        return partial(_unchanged, model, digests)

    def array(self, tensor: onnx.TensorProto, raw_data: memoryview | None = None) -> np.ndarray:
        """Return a tensor's values. They may be an unaligned view of the file's bytes."""
        _check_rank(tensor.name, len(tensor.dims))
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw_data = memoryview(self.external_data(tensor))
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError("a size is negative")
            if raw_data is not None:
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                return np.frombuffer(raw_data, dtype).reshape(tensor.dims)
            if not self._parser.has_left_out(tensor):
                return numpy_helper.to_array(tensor)
            array = self._parser.left_out_values(tensor)
        except (ValueError, TypeError, KeyError, DecodeError) as error:
            shape = list(tensor.dims)
            message = f"tensor {tensor.name!r} does not hold data of its type and shape {shape}"
            raise InvalidParameter(f"{message}: {error}") from error
        self.meter.charge(array.nbytes)  # Each call of a function reads its tensors again.
        return array

    def name_of(self, array: np.ndarray) -> str | None:
        """Return the name by which a store finds an array's bytes, if it views the file's."""
        offset = address_of(array) - address_of(np.frombuffer(self.content, np.uint8))
        return self._tensor_names.get(offset) if array.size else None

    @cached_property
    def _tensor_names(self) -> dict[int, str]:
        return onnx_parts.tensor_names(self.content)

    def external_data(self, tensor: onnx.TensorProto) -> bytes:
        """Read a tensor's bytes from the file that it names, within the model's folder."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        place = f"tensor {tensor.name!r} keeps its data in the external file {location!r}"
        try:
            with (path := self._confined(location, place)).open("rb") as file:
                size = file.seek(0, 2)
                offset, length = (int(fields.get(key) or 0) for key in ("offset", "length"))
                # If the file ends sooner, the tensor is refused later, by its type or its shape.
                length = length or min(_nbytes(tensor), size - offset)
                if not 0 <= offset <= offset + length <= size:
                    raise ValueError(f"it has {size} bytes, not {length} from offset {offset}")
                if path not in self._external_files:
                    self.meter.grant(size)
                self._external_files[path] = location
                self.meter.charge(length)  # Many tensors may name the same bytes.
                file.seek(offset)
                return file.read(length)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InvalidParameter(f"{place}, which cannot be read: {error}") from error

    def _confined(self, location: str, place: str) -> Path:
        """Resolve the location of external data, and refuse one outside the model's folder."""
        if self.path is None:
            raise InvalidParameter(f"{place}: load it from a path, or use `packwell push`")
        # A download cache links a model and its data into one folder of blobs elsewhere.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        path = (self.path.parent / location).resolve()
        if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise InvalidParameter(f"{place}, which must lie within the model's folder")
        if not path.is_file():
            raise InvalidParameter(f"{place}, which is missing")
        return path


def inlined(path: str | PathLike[str]) -> bytes:
    """Return a model's file with its external data inside. The rest stays byte for byte."""
    file, nbytes = ModelFile(path, LoadMeter()), 0

    def with_data(encoded: memoryview) -> list[protobuf.Piece] | None:
        nonlocal nbytes
        if len(encoded) > PIECE_BYTES:  # It holds its own values.
            return None
        tensor = onnx.TensorProto.FromString(bytes(encoded))
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return None
        data = file.external_data(tensor)
        nbytes += len(data)
        if len(file.content) + nbytes > _LARGEST_FILE:
            raise TooLarge(f"with its external data, {path} exceeds ONNX's limit of 2 GiB")
        for name in ("data_location", "external_data", "raw_data"):
            tensor.ClearField(name)
        rest = memoryview(tensor.SerializeToString())
        later = (
            f.tag for f in protobuf.delimited_fields(rest, 0, len(rest)) if f.number > RAW_DATA
        )
        place = next(later, len(rest))
        return [rest[:place], protobuf.field_header(RAW_DATA, len(data)), data, rest[place:]]

    pieces = protobuf.rewritten(file.content, onnx_parts.TO_TENSORS, "model", with_data)
    return protobuf.joined(pieces or [file.content])


def _check_rank(name: str, rank: int) -> None:
    if rank > _MOST_AXES:
        raise InvalidParameter(f"tensor {name!r} has {rank:,} axes, and the limit is {_MOST_AXES}")


def _nbytes(tensor: onnx.TensorProto) -> int:
    """Return the number of bytes that a tensor's type and shape call for."""
    _check_rank(tensor.name, len(tensor.dims))
    try:
        return prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    except KeyError:
        raise ValueError(f"its length is not given, nor is type {tensor.data_type} known") from None


def _read(path: Path) -> memoryview:
    try:
        return np.fromfile(path, np.uint8).data  # numpy reads into huge pages, twice as fast
    except FileNotFoundError as error:
        raise NotFound(f"there is no model file {path}") from error
    except OSError as error:
        raise InvalidParameter(f"cannot read {path}: {error.strerror}") from error


def _unchanged(model: Path, digests: Mapping[Path, bytes]) -> Path:
    for path, digest in digests.items():
        if blake3(_read(path)).digest() != digest:
            raise InvalidState(f"{path} has changed since the model was loaded: load it again")
    return model


def _diagnosis(start: bytes) -> str:
    """Say what a file that does not parse is, from its first bytes."""
    if not start:
        return "empty"
    for offset, signature, description in _OTHER_FORMATS:
        if start.startswith(signature, offset):
            return description
    if start.startswith(_IR_VERSION_TAG):
        return "truncated or damaged: it starts as an ONNX model, but is not a whole one"
    return "not an ONNX model"
