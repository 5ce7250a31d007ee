"""Checks a configuration against a version of a model, and derives the tensors that clients see."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators import TensorSpec
from packwell.store.configuration.model_config import ANY_BATCH, ModelConfig, Side, TensorConfig
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import brief

Shape = tuple[int, ...]

_BATCH_ONLY = (-1,)  # A tensor of unknown rank has this shape too.


class ServedTensor(NamedTuple):
    """An input or an output as requests and answers have it. Its shapes include the batch."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    model_shape: Shape | None = None
    """The shape that the model has for it, if it is reshaped on the way."""
    listed: TensorConfig | None = None
    """Its entry in the configuration, if it has one."""
    has_batch: bool = False

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.dtype, self.shape)


@dataclass(frozen=True)
class Signature:
    """The tensors that clients see of a version. Those that its configuration lists come first."""

    max_batch_size: int
    inputs: Mapping[str, ServedTensor]
    outputs: Mapping[str, ServedTensor]
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The class labels of each output that has a label file."""

    def tensors(self, side: Side) -> Mapping[str, ServedTensor]:
        return self.inputs if side == "input" else self.outputs


class ModelTensors(NamedTuple):
    """The tensors that a model declares. `defaults` are the inputs for which it has values."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    defaults: Sequence[TensorSpec]

    @property
    def have_batch_axis(self) -> bool:
        """Whether every input and output has two or more axes, of which the first is free."""
        specs = (*self.inputs, *self.outputs)
        return all(len(spec.shape) > 1 and spec.shape[0] == -1 for spec in specs)


def unconfigured(model: ModelTensors) -> Signature:
    """Return the signature of a model that has no configuration."""
    has_batch = model.have_batch_axis
    inputs, outputs = (
        {spec.name: ServedTensor(*spec, has_batch=has_batch) for spec in specs}
        for specs in (model.inputs, model.outputs)
    )
    return Signature(ANY_BATCH if has_batch else 0, inputs, outputs)


def fit(config: ModelConfig, model: ModelTensors) -> Signature:
    """Return a model's signature under a configuration, or raise where the two first disagree."""
    if config.is_lost:
        raise InvalidParameter("the configuration's record is damaged; load a configuration again")
    max_batch_size = _max_batch_size(config, model)
    inputs = _inputs(config, model, max_batch_size > 0)
    outputs = _outputs(config, model, max_batch_size > 0)
    _check_warm_ups(config, model)
    labelled = (tensor for tensor in config.outputs if tensor.label_filename)
    labels = {tensor.name: config.labels[tensor.label_filename] for tensor in labelled}
    return Signature(max_batch_size, inputs, outputs, labels)


def has_shape(actual: Sequence[int], wanted: Sequence[int]) -> bool:
    """Return whether two shapes agree. An axis of -1 in either agrees with any length."""
    pairs = zip(actual, wanted, strict=False)
    return len(actual) == len(wanted) and all(a == b or -1 in (a, b) for a, b in pairs)


def _max_batch_size(config: ModelConfig, model: ModelTensors) -> int:
    """Return the largest batch that a request may have, or 0 if the tensors have no batch axis."""
    if config.max_batch_size:
        # Outputs are not held to this: their declared size is often that of the exporter's sample.
        for spec in model.inputs:
            if spec.shape[:1] != (-1,):
                raise InvalidParameter(
                    f"max_batch_size is {config.max_batch_size}, and {brief(spec.name)} has the "
                    f"shape {brief(list(spec.shape))}, with no free axis first"
                )
        return config.max_batch_size
    # Triton completes a configuration whose tensors leave the batch out, or that has none.
    ranks = {spec.name: len(spec.shape) for spec in (*model.inputs, *model.outputs)}
    shaped = (t for t in (*config.inputs, *config.outputs) if t.dims and t.name in ranks)
    omits_batch = all(len(_model_dims(tensor)) + 1 == ranks[tensor.name] for tensor in shaped)
    return ANY_BATCH if omits_batch and model.have_batch_axis else 0


def _inputs(config: ModelConfig, model: ModelTensors, has_batch: bool) -> dict[str, ServedTensor]:
    """Return the listed inputs, and then the other inputs that the model requires."""
    required = {spec.name: spec for spec in model.inputs}
    defaults = {spec.name: spec for spec in model.defaults}
    served = {}
    for tensor in config.inputs:
        if spec := required.get(tensor.name):
            served[spec.name] = _listed_tensor("input", tensor, spec, has_batch)
        elif spec := defaults.get(tensor.name):
            is_batched = has_batch and len(spec.shape) == len(_model_dims(tensor)) + 1
            served[spec.name] = _listed_tensor("input", tensor, spec, is_batched)
        elif not tensor.optional:
            raise _no_such_tensor("input", tensor, model.inputs)
    for spec in model.inputs:
        if spec.name not in served:
            served[spec.name] = _completed_tensor(spec, has_batch)
    return served


def _outputs(config: ModelConfig, model: ModelTensors, has_batch: bool) -> dict[str, ServedTensor]:
    """Return the listed outputs, or all of the model's if none is listed."""
    if not config.outputs:
        return {spec.name: _completed_tensor(spec, has_batch) for spec in model.outputs}
    specs = {spec.name: spec for spec in model.outputs}
    served = {}
    for tensor in config.outputs:
        if tensor.name not in specs:
            raise _no_such_tensor("output", tensor, model.outputs)
        served[tensor.name] = _listed_tensor("output", tensor, specs[tensor.name], has_batch)
    return served


def _completed_tensor(spec: TensorSpec, has_batch: bool) -> ServedTensor:
    """Describe a tensor whose shape the configuration does not give, as Triton completes it."""
    if has_batch and not spec.shape:
        raise InvalidParameter(f"max_batch_size is set, and {brief(spec.name)} is a scalar")
    if has_batch and len(spec.shape) == 1:  # Triton has no tensor with empty dims.
        return ServedTensor(spec.name, spec.dtype, (-1, 1), _BATCH_ONLY, has_batch=True)
    return ServedTensor(*spec, has_batch=has_batch)


def _listed_tensor(
    side: Side, tensor: TensorConfig, spec: TensorSpec, has_batch: bool
) -> ServedTensor:
    """Describe a tensor that the configuration lists, or raise if the model's does not fit it."""
    place = f"{side} {brief(spec.name)}"
    _check_type(place, tensor.data_type, spec)
    if not tensor.dims and tensor.reshape is None:
        completed = _completed_tensor(spec, has_batch)
        return completed._replace(listed=tensor)
    batch = _BATCH_ONLY if has_batch else ()
    dims = _model_dims(tensor)
    if not _can_reshape(tensor.dims, dims):
        raise InvalidParameter(
            f"{place} cannot be reshaped from {brief(list(tensor.dims))} to {brief(list(dims))}"
        )
    is_reshaped = tensor.reshape is not None
    if dims == (1,) and spec.shape == batch:  # That is how Triton writes a scalar.
        dims = ()
        is_reshaped = True
    if spec.shape != _BATCH_ONLY and not has_shape(batch + dims, spec.shape):
        raise InvalidParameter(
            f"{place} has the shape {brief([*batch, *dims])}, "
            f"and the model's has {brief(list(spec.shape))}"
        )
    model_shape = batch + dims if is_reshaped else None
    return ServedTensor(spec.name, spec.dtype, batch + tensor.dims, model_shape, tensor, has_batch)


def _check_warm_ups(config: ModelConfig, model: ModelTensors) -> None:
    """Raise unless each warm-up input is the model's, has its type, and has enough data."""
    specs = {spec.name: spec for spec in (*model.inputs, *model.defaults)}
    for sample in config.warm_ups:
        for tensor in sample.inputs:
            place = f"input {brief(tensor.name)} of the warm-up {brief(sample.name)}"
            if tensor.name not in specs:
                raise InvalidParameter(f"{place} is not one of the model's")
            _check_type(place, tensor.data_type, specs[tensor.name])
            nbytes = math.prod(tensor.dims) * specs[tensor.name].dtype.itemsize
            if tensor.file and len(config.warm_up_files[tensor.file]) // 2 < nbytes:
                raise InvalidParameter(f"{place} takes {nbytes} bytes, and its file has fewer")


def _no_such_tensor(
    side: Side, tensor: TensorConfig, specs: Sequence[TensorSpec]
) -> InvalidParameter:
    names = brief([spec.name for spec in specs])
    return InvalidParameter(f"there is no {side} {brief(tensor.name)}, only {names}")


def _model_dims(tensor: TensorConfig) -> Shape:
    return tensor.dims if tensor.reshape is None else tensor.reshape


def _check_type(place: str, data_type: str, spec: TensorSpec) -> None:
    model_type = f"TYPE_{datatype_of(spec.dtype)}"
    if data_type and data_type != model_type:
        raise InvalidParameter(f"{place} is {data_type}, and the model's is {model_type}")


def _can_reshape(first: Shape, second: Shape) -> bool:
    """Return whether one shape can be reshaped to the other while free axes keep their sizes."""
    return first.count(-1) == second.count(-1) and math.prod(first) == math.prod(second)
