"""Reads Triton's ModelConfig, as protobuf text or as JSON, and fits it to a model's versions."""

import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

from packwell.errors import Error, InvalidParameter, UnsupportedParameter
from packwell.operators import TensorSpec
from packwell.store.model_config import (
    ANY_BATCH,
    ModelConfig,
    Side,
    TensorConfig,
    WarmUp,
    WarmUpInput,
)
from packwell.store.records import Registration
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import brief

FILE = "config.pbtxt"
MOST_BYTES = 1 << 22
"""Of a configuration, and of each file that is kept with it."""

_REPORTED = ("platform", "version_policy", "default_model_filename")
_USED = {*_REPORTED, "name", "backend", "max_batch_size", "input", "output", "model_warmup"}
_USED_OF_TENSORS = {"name", "data_type", "dims", "format", "reshape", "label_filename", "optional"}
_RUNTIMES = ("", "onnxruntime_onnx", "onnxruntime", "onnx_onnxv1", "openvino", "packwell")
_KEPT_ELEMENTS = 4096  # of a warm-up's file. No plan depends on the values of a larger input.
_MOST_WARM_UP_RUNS = 100

Reader = Callable[[str], bytes]
"""Gives a file by its path from the model's folder."""


class TritonConfig:
    """A parsed configuration. `problems` gains each error that is found in it, once."""

    def __init__(self, read: Reader) -> None:
        from tritonclient.grpc.model_config_pb2 import ModelConfig  # Late: it imports gRPC.

        self._message, self._read = ModelConfig(), read
        self._is_parsed = False
        self.problems: dict[str, None] = {}

    @classmethod
    def from_file(cls, read: Reader) -> Self:
        from google.protobuf import text_format

        def parse(message: Any) -> None:
            text_format.Parse(read(FILE).decode("utf-8-sig", "replace"), message)

        return cls(read)._parsed(parse, text_format.ParseError)

    @classmethod
    def from_json(cls, text: object, read: Reader) -> Self:
        """It raises only if this is no ModelConfig at all."""
        from google.protobuf import json_format

        try:
            names = (fields := json.loads(text)).keys()  # type: ignore[arg-type]
        except (AttributeError, RecursionError, TypeError, ValueError):
            raise InvalidParameter("config must be a string that holds a JSON object") from None
        known = (config := cls(read))._message.DESCRIPTOR.fields
        if unknown := names - {name for field in known for name in (field.name, field.json_name)}:
            raise UnsupportedParameter(f"config sets {brief(min(unknown))}, which is no field")
        return config._parsed(lambda m: json_format.ParseDict(fields, m), json_format.ParseError)

    @property
    def model_file(self) -> str:
        return str(self._message.default_model_filename)

    @property
    def other_runtime(self) -> str:
        """The platform or back end that it names, unless that runs ONNX files."""
        named = (self._message.platform, self._message.backend)
        return next((str(each) for each in named if each not in _RUNTIMES), "")

    @property
    def named_files(self) -> set[str]:
        samples = (t for sample in self._message.model_warmup for t in sample.inputs.values())
        labels = (tensor.label_filename for tensor in self._message.output)
        return {*labels, *(f"warmup/{tensor.input_data_file}" for tensor in samples)}

    @property
    def ignored(self) -> list[str]:
        """The fields that are set, and have no effect."""
        message = self._message
        names = [field.name for field, _ in message.ListFields() if field.name not in _USED]
        for tensor in (*message.input, *message.output):
            names += [f.name for f, _ in tensor.ListFields() if f.name not in _USED_OF_TENSORS]
        return list(dict.fromkeys(names))

    def fit(self, record: Registration, versions: Collection[int]) -> ModelConfig:
        """What applies to one of a name's `versions`. A part that disagrees with it is left out."""
        from google.protobuf import json_format

        if not self._is_parsed:
            return {}
        message = self._message
        if message.name not in ("", record.name):
            self.problems[f"name is {brief(message.name)}; the model's is {record.name!r}"] = None
        fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
        if specific := list(message.version_policy.specific.versions):
            fields["version_policy"]["specific"]["versions"] = specific  # Numbers, not their text.
        config: ModelConfig = {
            "reported": {"version_policy": {"latest": {"num_versions": 1}}}
            | {name: fields[name] for name in _REPORTED if name in fields},
            "outside_policy": record.version not in self._selected(versions),
        }
        try:
            if self.other_runtime:
                raise InvalidParameter(f"it is for {brief(self.other_runtime)}, not an ONNX file")
            batch = self._max_batch_size(record)
            inputs = self._tensors("input", record.inputs, batch)
            outputs = self._tensors("output", record.outputs, batch)
            config.update({"max_batch_size": batch, "input": inputs, "output": outputs})
            config["warm_ups"] = [self._warm_up(s, record, batch) for s in message.model_warmup]
        except InvalidParameter as error:
            self.problems[f"version {record.version}: {error}"] = None
        return config

    def _parsed(self, parse: Callable[[Any], object], failure: type[Exception]) -> Self:
        try:
            parse(self._message)
            self._is_parsed = True
        except (failure, Error, RecursionError) as error:
            self._message.Clear()
            self.problems[f"it cannot be parsed: {str(error)[:300]}"] = None
        return self

    def _selected(self, versions: Collection[int]) -> Collection[int]:
        policy = self._message.version_policy
        if policy.HasField("all"):
            return versions
        if not policy.HasField("specific"):
            return sorted(versions)[-(policy.latest.num_versions or 1) :]
        if absent := set(policy.specific.versions) - set(versions):
            self.problems[f"version_policy names version {min(absent)}, which is missing"] = None
        return set(policy.specific.versions)

    def _max_batch_size(self, record: Registration) -> int:
        message, specs = self._message, (*record.inputs, *record.outputs)
        if message.max_batch_size > 0:
            # An output's declared size is often that of the exporter's sample.
            if fixed := [s for s in record.inputs if s.shape[:1] != (-1,)]:
                raise InvalidParameter(
                    f"max_batch_size is {message.max_batch_size}, and {fixed[0].name!r} has the "
                    f"shape {list(fixed[0].shape)}, with no free axis first"
                )
            return int(message.max_batch_size)
        # Triton completes a configuration whose tensors leave the batch out, or that has none.
        ranks = {spec.name: len(spec.shape) for spec in specs}
        listed = (*message.input, *message.output)
        omit = all(len(_inner_dims(tensor)) + 1 == ranks.get(tensor.name) for tensor in listed)
        return ANY_BATCH if omit and record.has_batch_axis else 0

    def _tensors(
        self, side: Side, specs: Sequence[TensorSpec], batch: int
    ) -> dict[str, TensorConfig]:
        by_name, found = {spec.name: spec for spec in specs}, {}
        for tensor in getattr(self._message, side):
            if spec := by_name.get(tensor.name):
                found[spec.name] = self._tensor(side, tensor, spec, [-1] * (batch > 0))
            elif not (side == "input" and tensor.optional):  # The model has a default for that.
                names = ", ".join(map(repr, by_name))
                raise InvalidParameter(f"there is no {side} {brief(tensor.name)}, only {names}")
        return found

    def _tensor(self, side: Side, tensor: Any, spec: TensorSpec, batch: list[int]) -> TensorConfig:
        place, dims, inner = f"{side} {spec.name!r}", list(tensor.dims), _inner_dims(tensor)
        _check_type(place, tensor, spec)
        if not _has_same_elements(dims, inner):
            raise InvalidParameter(
                f"{place} cannot be reshaped from {brief(dims)} to {brief(inner)}"
            )
        if not (dims or tensor.HasField("reshape") or len(spec.shape) == len(batch)):
            dims = inner = list(spec.shape[len(batch) :])
        if not _is_compatible(batch + inner, spec.shape):
            raise InvalidParameter(
                f"{place} has the shape {brief(batch + inner)}, and the model's {list(spec.shape)}"
            )
        made: TensorConfig = {"shape": batch + dims}
        if tensor.HasField("reshape"):
            made["reshape"] = batch + inner
        if side == "input" and tensor.format:
            made["format"] = _enum_name(tensor, "format")
        if side == "output" and tensor.label_filename:
            try:
                text = self._read(tensor.label_filename).decode("utf-8-sig", "replace")
                made["labels"] = re.split(r"\r?\n", text)
                made["label_filename"] = tensor.label_filename
            except Error as error:
                self.problems[f"{place} has no labels: {error}"] = None
        return made

    def _warm_up(self, sample: Any, record: Registration, batch: int) -> WarmUp:
        specs, inputs = {spec.name: spec for spec in record.inputs}, dict[str, WarmUpInput]()
        for name, tensor in sorted(sample.inputs.items()):
            place = f"input {brief(name)} of the warm-up {brief(sample.name)}"
            if name not in specs or min(tensor.dims, default=0) < 0:
                raise InvalidParameter(f"{place} is not the model's, or has a free axis")
            _check_type(place, tensor, specs[name])
            data, count = "random" if tensor.random_data else "zero", math.prod(tensor.dims)
            if tensor.input_data_file and count <= _KEPT_ELEMENTS:
                content = self._read(f"warmup/{tensor.input_data_file}")
                if len(content) < (nbytes := count * specs[name].dtype.itemsize):
                    raise InvalidParameter(f"{place} takes {nbytes} bytes, and its file has fewer")
                data = content[:nbytes].hex()
            rows = [max(1, sample.batch_size)] * (batch > 0)
            inputs[name] = {"shape": [*rows, *tensor.dims], "data": data}
        runs = min(max(1, sample.count), _MOST_WARM_UP_RUNS)
        return {"name": sample.name, "count": runs, "inputs": inputs}


def _inner_dims(tensor: Any) -> list[int]:
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def _enum_name(message: Any, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[number].name if (number := getattr(message, field)) in values else number)


def _check_type(place: str, tensor: Any, spec: TensorSpec) -> None:
    given, own = _enum_name(tensor, "data_type"), f"TYPE_{datatype_of(spec.dtype)}"
    if tensor.data_type and given != own:
        raise InvalidParameter(f"{place} is {given}, and the model's is {own}")


def _has_same_elements(first: list[int], second: list[int]) -> bool:
    is_valid = min(first + second, default=0) >= -1 and first.count(-1) == second.count(-1)
    return is_valid and math.prod(first) == math.prod(second)


def _is_compatible(given: Sequence[int], own: Sequence[int]) -> bool:
    """A tensor of unknown rank has one free axis. Triton gives a scalar the shape [1]."""
    if tuple(own) == (-1,) or (not own and list(given) == [1]):
        return True
    pairs = zip(given, own, strict=False)
    return len(given) == len(own) and all(-1 in pair or pair[0] == pair[1] for pair in pairs)
