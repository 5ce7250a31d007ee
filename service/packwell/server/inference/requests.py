"""Defines an inference's records: its request and response as arrays, and its queued job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.operators import Cancellation
from packwell.server.inference.bytes_inputs import call_for, has_bytes
from packwell.server.inference.calls import TaskCall
from packwell.server.queues.work_queue import Job, Urgency
from packwell.store import Registration
from packwell.wire.documents import brief
from packwell.wire.tensors import Layout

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
    call: TaskCall | None = None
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
    result: Any = None
    """What the request's `call` returned."""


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


class InferenceJob(Job):
    """A request to run a model or an operator, as it waits in the inference queue.

    Without a `version`, the highest one in service answers. With `only_operator`, a model's name
    is not found. `Job` adds the size, the urgency, the times and the future for the answer.
    """

    cancellation: Cancellation

    def __init__(
        self, model: str, version: int | None, only_operator: bool, codec: Codec[object]
    ) -> None:
        super().__init__(model, codec.nbytes)
        self.model = model
        self.version = version
        self.only_operator = only_operator
        self.codec = codec
        self.cancellation = Cancellation()

    async def read_urgency(self) -> Urgency:
        return await self.codec.urgency()


class SetupJob(Job):
    """A request to plan an operator for a shape, as it waits in the inference queue."""

    def __init__(
        self, operator: str, inputs: Mapping[str, Layout], parameters: Mapping[str, Any]
    ) -> None:
        # All setups are one tenant, since their times say nothing of an operator's runs.
        super().__init__("")
        self.operator = operator
        self.inputs = inputs
        self.parameters = parameters


def operator_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a request's parameters that are meant as an operator's setup options."""
    return {
        name: value
        for name, value in parameters.items()
        if name not in _PROTOCOL_PARAMETERS and not name.startswith(_PROTOCOL_PREFIXES)
    }
