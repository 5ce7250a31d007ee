"""Turns Triton's ModelConfig message into the store's own record, or refuses it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.store.configuration import parsing
from packwell.store.configuration.model_config import (
    ModelConfig,
    Side,
    TensorConfig,
    VersionPolicy,
    WarmUp,
    WarmUpInput,
)
from packwell.wire.documents import brief

CONFIG_FILE = "config.pbtxt"

_MAX_FILE_BYTES = 1 << 22  # This limits each label file, and all the warm-ups' data together.
_MAX_LABEL_BYTES = 1 << 23  # This limits all label files together.
_MAX_LABELS = 1 << 20
_MAX_AXES = 32
_MAX_WARM_UP_ELEMENTS = 1 << 31
_MAX_WARM_UP_RUNS = 100
# A larger warm-up input is not read from its file, since no plan depends on its values.
_MAX_KEPT_ELEMENTS = 4096
_MAX_ITEMSIZE = 8
_DELAY = "max_queue_delay_microseconds"
_MAX_QUEUE_DELAY = 10**7  # Ten seconds, so that a server which stops has time to answer.

# The values of `platform` and `backend`, and then of `runtime`, that stand for an ONNX file.
_RUNTIMES = ("", "onnxruntime_onnx", "onnxruntime", "onnx_onnxv1", "openvino", "packwell")
_LIBRARIES = ("", "libtriton_onnxruntime.so", "libtriton_openvino.so")
_APPLIED = {
    *("name", "platform", "backend", "runtime", "default_model_filename", "version_policy"),
    *("max_batch_size", "input", "output", "model_warmup", "dynamic_batching"),
    *("data_type", "dims", "format", "reshape", "label_filename", "optional"),
}
# These tune Triton's speed or its reports. Any other field could change an answer, and is refused.
_IGNORED = {
    *("instance_group", "optimization", "parameters", "response_cache"),
    *("cc_model_filenames", "metric_tags", "model_metrics", "is_non_linear_format_io"),
}
# When these are empty they ask for nothing. An empty `sequence_batching` does turn sequences on.
_IGNORED_IF_EMPTY = {"model_transaction_policy", "model_operations", "model_repository_agents"}

Reader = Callable[[str, int], bytes]
"""Takes a path within the model's folder and a count, and returns at most that many bytes."""


class TritonConfig:
    """A configuration that has been parsed, and not yet checked."""

    def __init__(self, message: Any, from_folder: bool = False) -> None:
        self._message = message
        self._from_folder = from_folder

    @classmethod
    def from_text(cls, content: bytes, *, from_folder: bool = False) -> Self:
        """Parse a config.pbtxt. `from_folder` says that it lies in the model folder."""
        return cls(parsing.parse_text(content), from_folder)

    @classmethod
    def from_json(cls, text: object) -> Self:
        """Parse the `config` parameter of a `load`."""
        return cls(parsing.parse_json(text))

    @property
    def model_file(self) -> str:
        """The name that it gives to each version's ONNX file, or "" if it gives none."""
        return str(self._message.default_model_filename)

    @property
    def other_runtime(self) -> str:
        """The platform or back end that it names, or "" if that runs ONNX files."""
        message = self._message
        others = [name for name in (message.platform, message.backend) if name not in _RUNTIMES]
        if message.runtime not in _LIBRARIES:
            others.append(message.runtime)
        return str(others[0]) if others else ""

    @property
    def named_files(self) -> set[str]:
        """The paths of the label files and the warm-ups' files, within the model's folder."""
        inputs = (t for sample in self._message.model_warmup for t in sample.inputs.values())
        labels = (tensor.label_filename for tensor in self._message.output)
        return {*labels, *(f"warmup/{tensor.input_data_file}" for tensor in inputs)}

    @property
    def ignored(self) -> list[str]:
        """The fields that are set, and have no effect."""
        ignored = dict.fromkeys(name for name, _ in self._set_fields() if name in _IGNORED)
        message = self._message
        if message.HasField("dynamic_batching") and not message.max_batch_size:
            return [*ignored, "dynamic_batching"]
        batching = (field.name for field, _ in message.dynamic_batching.ListFields())
        return [*ignored, *(f"dynamic_batching.{name}" for name in batching if name != _DELAY)]

    def check_name(self, name: str) -> None:
        """Raise if the configuration names another model."""
        if self._message.name not in ("", name):
            raise InvalidParameter(f"name is {brief(self._message.name)}; the model's is {name!r}")

    def checked(self, read: Reader) -> ModelConfig:
        """Return the store's record of the configuration, with the files that it names.

        This checks all that does not depend on the model. `signature.fit` checks the rest.
        """
        message = self._message
        self._check_supported()
        if message.max_batch_size < 0:
            raise InvalidParameter(f"max_batch_size is {message.max_batch_size}, which is negative")
        outputs = _tensors("output", message.output)
        warm_ups = tuple(map(_warm_up, message.model_warmup))
        return ModelConfig(
            policy=_policy(message),
            max_batch_size=message.max_batch_size,
            inputs=_tensors("input", message.input),
            outputs=outputs,
            warm_ups=warm_ups,
            platform=message.platform,
            default_model_filename=message.default_model_filename,
            label_files=_label_files(outputs, read),
            warm_up_files=_warm_up_files(warm_ups, read),
            from_folder=self._from_folder,
            max_queue_delay=_max_queue_delay(message),
        )

    def _set_fields(self) -> Iterable[tuple[str, Any]]:
        """Yield the name and value of each field that is set, here or in an input or an output."""
        for part in (self._message, *self._message.input, *self._message.output):
            yield from ((field.name, value) for field, value in part.ListFields())

    def _check_supported(self) -> None:
        """Raise if the configuration is for another runtime, or could change the answers."""
        if runtime := self.other_runtime:
            raise UnsupportedParameter(
                f"the configuration is for Triton's {brief(runtime)}; packwell serves ONNX models"
            )
        for name, value in self._set_fields():
            is_empty = name in _IGNORED_IF_EMPTY and not value.ListFields()
            if name not in _APPLIED and name not in _IGNORED and not is_empty:
                raise UnsupportedParameter(
                    f"the configuration sets {name}, which packwell does not implement, "
                    "and which could change the answers"
                )


class GivenConfig(NamedTuple):
    """A configuration that came with a request, and the files that came with it."""

    parsed: TritonConfig
    files: Mapping[str, bytes]

    @classmethod
    def from_json(cls, text: object, files: Mapping[str, bytes]) -> Self:
        return cls(TritonConfig.from_json(text), files)

    def checked(self, read_other: Reader) -> ModelConfig:
        """Return the store's record of it. `read_other` reads the files that the request lacks."""

        def read(path: str, nbytes: int) -> bytes:
            return self.files[path][:nbytes] if path in self.files else read_other(path, nbytes)

        return self.parsed.checked(read)


def _max_queue_delay(message: Any) -> int | None:
    """Return the delay of `dynamic_batching`, or None if the model takes no batches of requests."""
    if not (message.HasField("dynamic_batching") and message.max_batch_size):
        return None
    return min(int(getattr(message.dynamic_batching, _DELAY)), _MAX_QUEUE_DELAY)


def _policy(message: Any) -> VersionPolicy:
    """Return the version policy. As in Triton, the default is the latest version alone."""
    if not message.HasField("version_policy"):
        return VersionPolicy(latest=1)
    policy = message.version_policy
    if policy.HasField("specific"):
        if not policy.specific.versions:
            raise InvalidParameter("version_policy selects no version: specific lists none")
        return VersionPolicy(specific=tuple(policy.specific.versions))
    if policy.HasField("latest"):
        if not policy.latest.num_versions:
            raise InvalidParameter("version_policy selects no version: num_versions is 0")
        return VersionPolicy(latest=policy.latest.num_versions)
    return VersionPolicy()


def _tensors(side: Side, messages: Sequence[Any]) -> tuple[TensorConfig, ...]:
    tensors: dict[str, TensorConfig] = {}
    for message in messages:
        place = f"{side} {brief(message.name)}"
        if message.name in tensors:
            raise InvalidParameter(f"{place} is listed twice")
        has_reshape = message.HasField("reshape")
        tensors[message.name] = TensorConfig(
            name=message.name,
            dims=_dims(place, message.dims, lowest=-1),
            reshape=_dims(place, message.reshape.shape, lowest=-1) if has_reshape else None,
            data_type=_enum_name(message, "data_type"),
            format=_enum_name(message, "format") if side == "input" else "",
            optional=side == "input" and message.optional,
            label_filename=message.label_filename if side == "output" else "",
        )
    return tuple(tensors.values())


def _dims(place: str, dims: Sequence[int], lowest: int) -> tuple[int, ...]:
    if len(dims) > _MAX_AXES:
        raise InvalidParameter(f"{place} has {len(dims)} dims; it may have {_MAX_AXES}")
    if min(dims, default=0) < lowest:
        raise InvalidParameter(f"{place} has the dims {brief(list(dims))}, with one below {lowest}")
    return tuple(dims)


def _warm_up(sample: Any) -> WarmUp:
    """Return the record of a `model_warmup` entry, with its count brought within the limit."""
    batch_size = max(1, sample.batch_size)
    inputs = []
    for name in sorted(sample.inputs):
        tensor = sample.inputs[name]
        place = f"input {brief(name)} of the warm-up {brief(sample.name)}"
        dims = _dims(place, tensor.dims, lowest=0)
        # An axis of 0 must not hide the others, from which strides and plans are computed.
        if batch_size * math.prod(filter(None, dims)) > _MAX_WARM_UP_ELEMENTS:
            raise InvalidParameter(f"{place} has the dims {brief(list(dims))}, which are too large")
        file = tensor.input_data_file if math.prod(dims) <= _MAX_KEPT_ELEMENTS else ""
        data_type = _enum_name(tensor, "data_type")
        inputs.append(WarmUpInput(name, dims, data_type, tensor.random_data, file))
    runs = min(max(1, sample.count), _MAX_WARM_UP_RUNS)
    return WarmUp(sample.name, runs, batch_size, tuple(inputs))


def _label_files(outputs: Sequence[TensorConfig], read: Reader) -> dict[str, str]:
    """Return the text of each label file that the outputs name."""
    files: dict[str, str] = {}
    nbytes = lines = 0
    for tensor in outputs:
        name = tensor.label_filename
        if not name or name in files:
            continue
        try:
            content = read(name, _MAX_FILE_BYTES + 1)
        except InvalidParameter as error:
            raise InvalidParameter(f"output {brief(tensor.name)} has no labels: {error}") from None
        nbytes += len(content)
        lines += content.count(b"\n")
        if len(content) > _MAX_FILE_BYTES or nbytes > _MAX_LABEL_BYTES or lines > _MAX_LABELS:
            raise TooLarge(
                f"{brief(name)} is too large: a label file may have {_MAX_FILE_BYTES} bytes, and "
                f"all together {_MAX_LABEL_BYTES} bytes in {_MAX_LABELS} lines"
            )
        files[name] = content.decode("utf-8-sig", "replace")
    return files


def _warm_up_files(samples: Sequence[WarmUp], read: Reader) -> dict[str, str]:
    """Return in hexadecimal as much of each file as its inputs could need, at any data type."""
    sizes: dict[str, int] = {}
    for tensor in (tensor for sample in samples for tensor in sample.inputs if tensor.file):
        nbytes = math.prod(tensor.dims) * _MAX_ITEMSIZE
        sizes[tensor.file] = max(nbytes, sizes.get(tensor.file, 0))
    if sum(sizes.values()) > _MAX_FILE_BYTES:
        raise TooLarge(
            f"the warm-ups read over {_MAX_FILE_BYTES // _MAX_ITEMSIZE} elements from "
            "their files; use fewer files"
        )
    return {name: read(f"warmup/{name}", nbytes).hex() for name, nbytes in sizes.items()}


def _enum_name(message: Any, field: str) -> str:
    """Return the name of an enum field's value, or "" if the field is not set."""
    if not (number := getattr(message, field)):
        return ""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[number].name if number in values else number)
