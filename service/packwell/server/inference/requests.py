"""Defines an inference's request and response as arrays, and what translates them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.server.inference.bytes_inputs import call_for, has_bytes
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration
from packwell.tasks.calls import Call
from packwell.wire.documents import brief

Encoded_co = TypeVar("Encoded_co", covariant=True)

LIGHT_BYTES = 1 << 14
"""A message of up to this size is light: it takes only microseconds to parse."""

# Request parameters that belong to the protocol or to Triton, and so are never operator options.
_PROTOCOL_PARAMETERS = {"binary_data_output", "content_type", "output", "priority", "timeout"}
_PROTOCOL_PREFIXES = ("sequence_", "triton_")


class OutputOptions(NamedTuple):
    """An output that a request asks for. With `classes`, it gets so many top scores as text."""

    name: str
    classes: int = 0

    @classmethod
    def of(cls, name: str, parameters: Mapping[str, Any]) -> Self:
        """Read the protocol's parameters of an output."""
        if "shared_memory_region" in parameters:
            raise UnsupportedParameter(f"output {brief(name)}: shared memory is not supported")
        classes = parameters.get("classification", 0)
        if type(classes) is not int or classes < 0:
            raise InvalidParameter(
                f"output {brief(name)}: classification is {brief(classes)}; it must be a count"
            )
        return cls(name, classes)


@dataclass(slots=True)
class InferenceRequest:
    """A decoded request: its input arrays, the outputs wanted (by default all), and parameters."""

    inputs: Mapping[str, np.ndarray]
    outputs: Sequence[OutputOptions] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    call: Call | None = None
    """Texts or pictures, in place of the arrays."""

    @classmethod
    def of(
        cls,
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[OutputOptions],
        parameters: Mapping[str, Any],
    ) -> Self:
        """Make the request for the protocol's tensors, of which those of BYTES become a call."""
        if has_bytes(inputs):
            return cls({}, outputs, parameters, call_for(inputs, parameters))
        return cls(inputs, outputs, parameters)


class InferenceResponse(NamedTuple):
    """The output arrays of a run, and the model version or the operator that computed them."""

    registration: Registration
    outputs: dict[str, np.ndarray]
    results: Sequence[Any] = ()
    """What the request's `call` returned, for each of its models."""
    tokens: Sequence[int] = ()
    """The tokens of the request's texts as each of its models read them, if it had texts."""


class Codec(Protocol[Encoded_co]):
    """Holds one request as a transport received it, and translates it and its response.

    The thread that runs the request also decodes and encodes it.
    """

    nbytes: int
    """The size of the request as it was received."""
    is_light: bool
    """Whether decoding takes only microseconds, so that the event loop may do it."""

    async def urgency(self) -> Urgency:
        """Return the priority and the timeout. Only a request that has to wait is asked."""

    def decode(self, registration: Registration) -> InferenceRequest:
        """Return the request as arrays, for the model or the operator that will run it."""

    def encode(self, response: InferenceResponse) -> Encoded_co:
        """Return the response in the form that the transport sends."""


def operator_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a request's parameters that are meant as an operator's setup options."""
    return {
        name: value
        for name, value in parameters.items()
        if name not in _PROTOCOL_PARAMETERS and not name.startswith(_PROTOCOL_PREFIXES)
    }
