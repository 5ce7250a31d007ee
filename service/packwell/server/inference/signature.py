"""Holds requests and answers to a model's configuration: its batch, its dims and its reshapes."""

from collections.abc import Mapping, Sequence

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators import TensorSpec
from packwell.store import Registration, ServedTensor, Shape, Side, Task, has_shape
from packwell.wire.documents import brief


def served_specs(registration: Registration, side: Side) -> Sequence[TensorSpec]:
    """Return the inputs or the outputs as clients see them."""
    return [tensor.spec for tensor in registration.signature.tensors(side).values()]


def title(registration: Registration) -> str:
    """Return the words by which a message names a model or an operator."""
    return f"{registration.kind} {registration.name!r}"


def quoted_names(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(repr(spec.name) for spec in specs)


def is_batched(registration: Registration) -> bool:
    """Return whether the first axis of a model's tensors is a batch."""
    return registration.signature.max_batch_size > 0


def required_task(registration: Registration) -> Task:
    """Return what a model does with texts or pictures, or raise if it takes none."""
    if not (task := registration.task):
        raise takes_only_tensors(registration)
    return task


def takes_only_tensors(registration: Registration) -> InvalidParameter:
    reason = registration.parameters.get("only_tensors") or (
        "for texts or pictures, push a folder that also holds its tokenizer or its image processor"
    )
    return InvalidParameter(f"{title(registration)} takes only tensors, of numbers: {reason}")


def task_output(registration: Registration) -> str:
    """Return the name of a model's one output for texts or pictures."""
    return "embedding" if required_task(registration)["kind"] == "embedding" else "logits"


def model_inputs(
    registration: Registration, inputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Check a request's inputs against the configuration, and reshape them for the model."""
    arrays = dict(inputs)
    if not registration.config:
        return arrays
    tensors = registration.signature.inputs
    _check_optional_inputs(registration, inputs)
    for name in inputs.keys() & tensors.keys():
        tensor = tensors[name]
        array = inputs[name]
        if tensor.listed and not _is_as_configured(array.shape, tensor.shape):
            raise _wrong_shape(registration, "input", array, tensor.name, tensor.shape)
        if tensor.model_shape is not None and has_shape(array.shape, tensor.shape):
            arrays[name] = _reshaped(array, tensor.shape, tensor.model_shape)
    if registration.config.max_batch_size:
        _check_batch(registration, inputs)
    return arrays


def check_batch_size(registration: Registration, size: int) -> None:
    """Raise if a configuration has a `max_batch_size`, and this size is past it."""
    if registration.config and 0 < (most := registration.config.max_batch_size) < size:
        raise InvalidParameter(
            f"{title(registration)}: the batch size is {size}, and max_batch_size is {most}"
        )


def served_outputs(
    registration: Registration, outputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Give a model's outputs the shapes that the configuration promises, or refuse them."""
    if not registration.config:
        return dict(outputs)
    tensors = registration.signature.outputs
    return {
        name: _served_output(registration, tensors[name], array) for name, array in outputs.items()
    }


def _served_output(
    registration: Registration, tensor: ServedTensor, array: np.ndarray
) -> np.ndarray:
    """Return one output in its configured shape, or raise if it cannot have that shape."""
    if tensor.model_shape is not None and has_shape(array.shape, tensor.model_shape):
        return _reshaped(array, tensor.model_shape, tensor.shape)
    is_promised = tensor.listed and tensor.listed.dims
    if not is_promised or has_shape(array.shape, tensor.shape):
        return array
    if array.ndim == 0 and tensor.shape == (1,):  # A scalar whose rank the model did not declare.
        return array.reshape(1)
    raise _wrong_shape(registration, "output", array, tensor.name, tensor.shape)


def _check_optional_inputs(registration: Registration, inputs: Mapping[str, np.ndarray]) -> None:
    """Check the inputs that have defaults: a configuration may require them, or leave them out."""
    assert registration.config
    if not registration.config.inputs:
        return
    for tensor in registration.config.inputs:
        if not tensor.optional and tensor.name not in inputs:
            raise InvalidParameter(f"{title(registration)}: the input {tensor.name!r} is missing")
    listed = {tensor.name for tensor in registration.config.inputs}
    if unlisted := inputs.keys() - listed - registration.signature.inputs.keys():
        raise InvalidParameter(
            f"{title(registration)}: the configuration does not list the input {min(unlisted)!r}"
        )


def _check_batch(registration: Registration, inputs: Mapping[str, np.ndarray]) -> None:
    """Raise unless the batched inputs have one batch size, within `max_batch_size`."""
    signature = registration.signature
    sizes = {
        name: len(inputs[name])
        for name, tensor in signature.inputs.items()
        if tensor.has_batch and name in inputs and inputs[name].ndim
    }
    if len(set(sizes.values())) > 1:
        raise InvalidParameter(
            f"{title(registration)}: the inputs must have one batch size, and have {brief(sizes)}"
        )
    check_batch_size(registration, max(sizes.values(), default=0))


def _is_as_configured(actual: Shape, configured: Shape) -> bool:
    """Return whether a shape fits the configured one. Shape [1] and a scalar fit each other."""
    # Triton's clients cannot send rank 0.
    return has_shape(actual, configured) or {actual, configured} == {(), (1,)}


def _reshaped(array: np.ndarray, before: Shape, after: Shape) -> np.ndarray:
    """Reshape an array that has the shape `before`. Its free axes keep their sizes and order."""
    free = (size for wanted, size in zip(before, array.shape, strict=True) if wanted == -1)
    return array.reshape([next(free) if size == -1 else size for size in after])


def _wrong_shape(
    registration: Registration, side: Side, array: np.ndarray, name: str, configured: Shape
) -> InvalidParameter:
    return InvalidParameter(
        f"{title(registration)}: the {side} {name!r} has the shape {brief(list(array.shape))}, "
        f"and the configuration gives it {list(configured)}"
    )
