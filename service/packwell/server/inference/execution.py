"""An inference on arrays, for `InferenceService`: the checks, the run and classification."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.lru_cache import LruCache
from packwell.operators import Budget, Operator, Plan, TensorSpec, ThreadPool
from packwell.operators.budget import Meter
from packwell.operators.parameters import error_context
from packwell.server.inference.classification import top_classes
from packwell.server.inference.signature import answered_outputs, is_batched, model_inputs
from packwell.server.queues.work_queue import Urgency
from packwell.store import Registration, Servable
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import brief, dumps
from packwell.wire.tensors import Layout

Encoded_co = TypeVar("Encoded_co", covariant=True)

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


class InferenceResponse(NamedTuple):
    registration: Registration
    outputs: dict[str, np.ndarray]


@dataclass(slots=True)
class InferenceRequest:
    """Named arrays, the outputs wanted (by default all), and an operator's setup options.

    It is also the `Codec` of a caller that has nothing to decode or encode.
    """

    inputs: Mapping[str, np.ndarray]
    outputs: Sequence[OutputOptions] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())

    @property
    def is_light(self) -> bool:
        return True

    async def urgency(self) -> Urgency:
        return Urgency.of(self.parameters)

    def decode(self, registration: Registration) -> Self:
        return self

    def encode(self, response: InferenceResponse) -> InferenceResponse:
        return response


class Codec(Protocol[Encoded_co]):
    """A transport's side of one inference. The thread that computes it decodes and encodes."""

    @property
    def nbytes(self) -> int:
        """The request's size."""

    @property
    def is_light(self) -> bool:
        """Whether it can be decoded within microseconds."""

    async def urgency(self) -> Urgency:
        """Asked only of a request that has to wait."""

    def decode(self, registration: Registration) -> InferenceRequest: ...

    def encode(self, response: InferenceResponse) -> Encoded_co: ...


class Executor:
    """Runs operators and models on one worker's pool, within its budget."""

    def __init__(self, pool: ThreadPool, budget: Budget, max_plans: int) -> None:
        self.pool, self._budget = pool, budget
        self._plans: LruCache[Plan] = LruCache(max_plans)

    def run(
        self, served: Servable, request: InferenceRequest, budget: Budget | None = None
    ) -> InferenceResponse:
        """Run under `budget`, or by default under the worker's."""
        record, runner, budget = served.registration, served.runner, budget or self._budget
        defaults = () if isinstance(runner, Operator) else runner.defaults
        _check_inputs(record, request.inputs, record.inputs, defaults)
        wanted = _checked_outputs(record, request.outputs)
        if isinstance(runner, Operator):
            arrays = [request.inputs[spec.name] for spec in record.inputs]
            plan = self._plan(served, arrays[0].shape, request.parameters, budget)
            result = plan.run(*arrays, budget=budget)
            results = result if isinstance(result, tuple) else (result,)
            made = {spec.name: array for spec, array in zip(record.outputs, results, strict=True)}
        else:
            given = _with_scalars((*record.inputs, *defaults), model_inputs(record, request.inputs))
            made = runner.run(given, list(wanted), budget=budget)
            made = answered_outputs(record, made)
        return InferenceResponse(record, _classified(record, made, wanted, budget))

    def set_up(
        self, served: Servable, inputs: Mapping[str, Layout], parameters: Mapping[str, Any]
    ) -> Plan:
        """Plan an operator for the shape of its first input, and keep the plan."""
        record = served.registration
        _check_inputs(record, inputs, record.inputs[:1])
        return self._plan(served, inputs[record.inputs[0].name].shape, parameters, self._budget)

    def _plan(
        self,
        served: Servable,
        shape: tuple[int, ...],
        parameters: Mapping[str, Any],
        budget: Budget,
    ) -> Plan:
        operator = served.runner
        assert isinstance(operator, Operator)
        options = operator_options(parameters)
        if unknown := options and options.keys() - set(operator.setup_options):
            raise InvalidParameter(
                f"{title(served.registration)}: {min(unknown)[:40]!r} is not a setup option; "
                f"it takes {', '.join(operator.setup_options) or 'none'}"
            )

        def build() -> Plan:
            return operator.setup(shape, pool=self.pool, budget=budget, **options)

        return self._plans.get(served, (shape, dumps(options) if options else b""), build)


def _classified(
    record: Registration, made: Mapping[str, np.ndarray], wanted: Mapping[str, int], budget: Budget
) -> dict[str, np.ndarray]:
    outputs = {name: made[name] for name in wanted}
    if not any(wanted.values()):
        return outputs
    meter = Meter(budget)
    for name, classes in wanted.items():
        if classes:
            array, labels = made[name], record.signature.labels.get(name, ())
            rows = array.shape[:1] if array.ndim > 1 and _has_rows(record, name) else ()
            scores = array.reshape(*rows, math.prod(array.shape[len(rows) :]))
            with error_context(f"{title(record)}: the classes of {name!r}"):
                outputs[name] = top_classes(scores, classes, labels, meter)
    return outputs


def operator_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in parameters.items()
        if name not in _PROTOCOL_PARAMETERS and not name.startswith(_PROTOCOL_PREFIXES)
    }


def title(record: Registration) -> str:
    """How a message names an operator or a model."""
    return f"{record.kind} {record.name!r}"


def listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(repr(spec.name) for spec in specs)


def check_text_size(record: Registration, nbytes: int, limit: int) -> None:
    if nbytes > limit:
        raise TooLarge(
            f"{title(record)}: as text, the outputs would pass the limit of {limit} bytes; "
            "set the parameter binary_data_output"
        )


def _check_inputs(
    record: Registration,
    given: Mapping[str, np.ndarray | Layout],
    required: Sequence[TensorSpec],
    defaults: Sequence[TensorSpec] = (),
) -> None:
    """Check names and element types. The operator or model checks the shapes."""
    dtypes = {spec.name: spec.dtype for spec in (*record.inputs, *defaults)}
    for name, tensor in given.items():
        if name not in dtypes:
            raise InvalidParameter(
                f"{title(record)} has no input {brief(name)}; it takes {listed(record.inputs)}"
            )
        if tensor.dtype != dtypes[name]:
            found, wanted = (f"{datatype_of(t)} ({t})" for t in (tensor.dtype, dtypes[name]))
            raise InvalidParameter(
                f"{title(record)}: the dtype of {name!r} is {found}; it must be {wanted}"
            )
    for spec in required:
        if spec.name not in given:
            raise InvalidParameter(f"{title(record)}: the input {spec.name!r} is missing")


def _with_scalars(
    specs: Sequence[TensorSpec], given: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Take shape [1] for a scalar, since Triton's clients cannot send rank 0."""
    scalars = (s.name for s in specs if not s.shape and np.shape(given.get(s.name, 0)) == (1,))
    return {**given, **{name: given[name].reshape(()) for name in scalars}}


def _checked_outputs(record: Registration, asked: Sequence[OutputOptions]) -> dict[str, int]:
    """The number of classes, or 0, for each output to compute."""
    every, wanted = dict.fromkeys(record.signature.outputs, 0), {}
    for name, classes in asked:
        if name not in every or name in wanted:
            raise InvalidParameter(
                f"{title(record)}: the output {brief(name)} is unknown or asked for twice; "
                f"there are {', '.join(map(repr, every))}"
            )
        wanted[name] = classes
    return wanted or every


def _has_rows(record: Registration, output: str) -> bool:
    if record.config:
        return is_batched(record)
    return any(spec.name == output and spec.shape[:1] == (-1,) for spec in record.outputs)
