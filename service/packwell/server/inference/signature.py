"""Holds requests and answers to a model's configuration: its batch, its dims and its reshapes."""

from collections.abc import Mapping, Sequence

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators import TensorSpec
from packwell.store import Registration, ServedTensor, Shape, Side, has_shape
from packwell.wire.documents import brief


def outer_specs(record: Registration, side: Side) -> Sequence[TensorSpec]:
    """Return the inputs or the outputs as clients see them."""
    return [tensor.spec for tensor in record.signature.tensors(side).values()]


def is_batched(record: Registration) -> bool:
    return record.signature.max_batch_size > 0


def model_inputs(record: Registration, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Check a request's inputs against the configuration, and reshape them for the model."""
    arrays = dict(given)
    if not record.config:
        return arrays
    tensors = record.signature.inputs
    _check_listed(record, given)
    for name in given.keys() & tensors.keys():
        tensor, array = tensors[name], given[name]
        if tensor.listed and not _is_as_configured(array.shape, tensor.shape):
            raise _wrong_shape(record, "input", array, tensor.name, tensor.shape)
        if tensor.model_shape is not None and has_shape(array.shape, tensor.shape):
            arrays[name] = _reshaped(array, tensor.shape, tensor.model_shape)
    if record.config.max_batch_size:
        _check_batch(record, given)
    return arrays


def answered_outputs(record: Registration, made: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give a model's outputs the shapes that the configuration promises, or refuse them."""
    if not record.config:
        return dict(made)
    tensors = record.signature.outputs
    return {name: _answered(record, tensors[name], array) for name, array in made.items()}


def _answered(record: Registration, tensor: ServedTensor, array: np.ndarray) -> np.ndarray:
    if tensor.model_shape is not None and has_shape(array.shape, tensor.model_shape):
        return _reshaped(array, tensor.model_shape, tensor.shape)
    is_promised = tensor.listed and tensor.listed.dims
    if not is_promised or has_shape(array.shape, tensor.shape):
        return array
    if array.ndim == 0 and tensor.shape == (1,):  # A scalar whose rank the model did not declare.
        return array.reshape(1)
    raise _wrong_shape(record, "output", array, tensor.name, tensor.shape)


def _check_listed(record: Registration, given: Mapping[str, np.ndarray]) -> None:
    """Check the inputs that have defaults: a configuration may require them, or leave them out."""
    assert record.config
    if not record.config.inputs:
        return
    for tensor in record.config.inputs:
        if not tensor.optional and tensor.name not in given:
            raise InvalidParameter(f"model {record.name!r}: the input {tensor.name!r} is missing")
    listed = {tensor.name for tensor in record.config.inputs}
    if unlisted := given.keys() - listed - record.signature.inputs.keys():
        raise InvalidParameter(
            f"model {record.name!r}: the configuration does not list the input {min(unlisted)!r}"
        )


def _check_batch(record: Registration, given: Mapping[str, np.ndarray]) -> None:
    signature = record.signature
    batched = (name for name, tensor in signature.inputs.items() if tensor.has_batch)
    sizes = {name: len(given[name]) for name in batched if name in given and given[name].ndim}
    if len(set(sizes.values())) > 1:
        raise InvalidParameter(
            f"model {record.name!r}: the inputs must have one batch size, and have {brief(sizes)}"
        )
    if (size := max(sizes.values(), default=0)) > signature.max_batch_size:
        raise InvalidParameter(
            f"model {record.name!r}: the batch size is {size}, "
            f"and max_batch_size is {signature.max_batch_size}"
        )


def _is_as_configured(actual: Shape, configured: Shape) -> bool:
    # Triton's clients cannot send rank 0.
    return has_shape(actual, configured) or {actual, configured} == {(), (1,)}


def _reshaped(array: np.ndarray, before: Shape, after: Shape) -> np.ndarray:
    """Reshape an array that has the shape `before`. Its free axes keep their sizes and order."""
    free = (size for wanted, size in zip(before, array.shape, strict=True) if wanted == -1)
    return array.reshape([next(free) if size == -1 else size for size in after])


def _wrong_shape(
    record: Registration, side: Side, array: np.ndarray, name: str, configured: Shape
) -> InvalidParameter:
    return InvalidParameter(
        f"model {record.name!r}: the {side} {name!r} has the shape {brief(list(array.shape))}, "
        f"and the configuration gives it {list(configured)}"
    )
