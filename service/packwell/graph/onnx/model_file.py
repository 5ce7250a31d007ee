"""Parses an ONNX file and its external data for the importer, and diagnoses other formats."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
from blake3 import blake3
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import helper, numpy_helper

from packwell.errors import InvalidParameter, InvalidState, NotFound, TooLarge
from packwell.graph.load_meter import LoadMeter
from packwell.wire.protobuf import delimited_fields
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
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers, from onnx.proto
_PARSED_AT_ONCE = 1 << 20  # bytes; the parser holds the GIL, which a server's probes need
_IR_VERSION_TAG = b"\x08"  # the first field of every model that a protobuf library writes


class ModelFile:
    """A parsed model, with the folder that its external data must lie in."""

    def __init__(self, source: str | PathLike[str] | bytes, meter: LoadMeter) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            self.path, content = None, memoryview(bytes(source))
        else:
            self.path = Path(source)
            content = _read(self.path)
        self.meter, self._content = meter, content
        meter.grant(len(content))
        self._external_files: set[Path] = set()
        self.proto = onnx.ModelProto()
        self.raw_data: dict[str, memoryview] = {}  # of initializers, which `proto` lacks
        with suppress(DecodeError, UnicodeDecodeError):
            self._parse(content)
            if self.proto.HasField("graph") and self.proto.opset_import:
                return
        name = self.path.name if self.path else "the model"
        raise InvalidParameter(f"{name} is {_diagnosis(bytes(content[:64]))}")

    def source_again(self) -> Callable[[], Path | bytes]:
        """A function that gives this same model later. It holds on to bytes, but not to a file."""
        if self.path is None:
            return partial(bytes, self._content)
        return partial(_unchanged, self.path.absolute(), blake3(self._content).digest())

    def _parse(self, content: memoryview) -> None:
        """Parse all but the initializers' bytes. Copying those would double a load's time."""
        for graph in _merge_without(self.proto, content, _GRAPH):
            self.proto.graph.SetInParent()
            for initializer in _merge_without(self.proto.graph, graph, _INITIALIZER):
                tensor = self.proto.graph.initializer.add()
                for data in _merge_without(tensor, initializer, _RAW_DATA):
                    self.raw_data[tensor.name] = data

    def array(self, tensor: onnx.TensorProto, raw_data: memoryview | None = None) -> np.ndarray:
        """Return a tensor's values. They may be an unaligned view of the file's bytes."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw_data = memoryview(self.external_data(tensor))
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError("a size is negative")
            if raw_data is None:
                return numpy_helper.to_array(tensor)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.frombuffer(raw_data, dtype).reshape(tensor.dims)
        except (ValueError, TypeError, KeyError) as error:
            shape = list(tensor.dims)
            message = f"tensor {tensor.name!r} does not hold data of its type and shape {shape}"
            raise InvalidParameter(f"{message}: {error}") from error

    def offset_of(self, array: np.ndarray) -> int | None:
        """Where in the file an array's bytes lie, if it is a view of them."""
        offset = address_of(array) - address_of(np.frombuffer(self._content, np.uint8))
        return offset if array.size and 0 <= offset < len(self._content) else None

    def external_data(self, tensor: onnx.TensorProto) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        place = f"tensor {tensor.name!r} keeps its data in the external file {location!r}"
        try:
            with (path := self._confined(location, place)).open("rb") as file:
                size = file.seek(0, 2)
                offset = int(fields.get("offset", 0))
                length = int(fields.get("length", size - offset))
                if not 0 <= offset <= offset + length <= size:
                    raise ValueError(f"it has {size} bytes, not {length} from offset {offset}")
                if path not in self._external_files:
                    self._external_files.add(path)
                    self.meter.grant(size)
                self.meter.charge(length)  # Many tensors may name the same bytes.
                file.seek(offset)
                return file.read(length)
        except (OSError, ValueError) as error:
            raise InvalidParameter(f"{place}, which cannot be read: {error}") from error

    def _confined(self, location: str, place: str) -> Path:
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
    file = ModelFile(path, LoadMeter())
    for tensor in file.proto.graph.initializer:
        if tensor.name in file.raw_data:
            tensor.raw_data = bytes(file.raw_data[tensor.name])
    for tensor in _tensors(file.proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = file.external_data(tensor)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    try:
        serialized: bytes = file.proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise TooLarge(f"with its external data, {path} exceeds ONNX's limit of 2 GiB") from error
    return serialized


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    def within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
        for attribute in (each for node in nodes for each in node.attribute):
            yield from [attribute.t] * attribute.HasField("t")
            yield from attribute.g.initializer
            yield from within(attribute.g.node)

    yield from model.graph.initializer
    for body in (model.graph, *model.functions):
        yield from within(body.node)


def _read(path: Path) -> memoryview:
    try:
        return np.fromfile(path, np.uint8).data  # numpy reads into huge pages, twice as fast
    except FileNotFoundError as error:
        raise NotFound(f"there is no model file {path}") from error
    except OSError as error:
        raise InvalidParameter(f"cannot read {path}: {error.strerror}") from error


def _unchanged(path: Path, digest: bytes) -> Path:
    if blake3(_read(path)).digest() != digest:
        raise InvalidState(f"{path} has changed since the model was loaded: load it again")
    return path


def _merge_without(message: Message, content: memoryview, number: int) -> list[memoryview]:
    """Parse all into `message` but the fields of one number, and return their contents."""
    found, position = [], 0
    for field in delimited_fields(content, 0, len(content)):
        if field.number == number:
            message.MergeFromString(content[position : field.tag])
            found.append(content[field.start : field.end])
            position = field.end
        elif field.end - position > _PARSED_AT_ONCE:
            message.MergeFromString(content[position : field.end])
            position = field.end
    message.MergeFromString(content[position:])
    return found


def _diagnosis(start: bytes) -> str:
    if not start:
        return "empty"
    for offset, signature, description in _OTHER_FORMATS:
        if start.startswith(signature, offset):
            return description
    if start.startswith(_IR_VERSION_TAG):
        return "truncated or damaged: it starts as an ONNX model, but is not a whole one"
    return "not an ONNX model"
