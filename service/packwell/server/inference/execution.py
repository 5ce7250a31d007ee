"""Runs a decoded request: it checks the inputs, computes the outputs, and picks the top classes."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.lru_cache import LruCache
from packwell.operators import Budget, Cancellation, Operator, Plan, TensorSpec, ThreadPool
from packwell.operators.budget import Meter
from packwell.operators.parameters import error_context
from packwell.server.inference.calls import Outputs
from packwell.server.inference.classification import top_classes
from packwell.server.inference.requests import (
    InferenceRequest,
    InferenceResponse,
    OutputOptions,
    operator_options,
)
from packwell.server.inference.signature import (
    check_batch_size,
    is_batched,
    model_inputs,
    quoted_names,
    required_task,
    served_outputs,
    takes_only_tensors,
    task_output,
    title,
)
from packwell.server.settings import Settings
from packwell.store import Registration, Servable
from packwell.tasks.folder_model import FolderModel
from packwell.tasks.limits import Limits
from packwell.tasks.pipeline import Pipeline
from packwell.wire.datatypes import datatype_of
from packwell.wire.documents import brief, dumps
from packwell.wire.tensors import Layout


class Executor:
    """Runs operators and models on one worker's thread pool, within the `limits` of a run."""

    def __init__(self, pool: ThreadPool, settings: Settings) -> None:
        self.pool = pool
        self.limits = Budget(
            settings.max_run_bytes, settings.max_multiply_adds, settings.max_loop_iterations
        )
        self._task_limits = Limits(
            settings.max_inputs,
            settings.max_characters,
            settings.max_pixels,
            max_input_tokens=settings.max_input_tokens,
        )
        self._plans: LruCache[Plan] = LruCache(settings.max_plans)

    def cancellable_budget(self, cancellation: Cancellation) -> Budget:
        """Return `limits` with a way to end the run early."""
        limits = self.limits
        return Budget(
            limits.bytes, limits.multiply_adds, limits.loop_iterations, cancellation=cancellation
        )

    def run(
        self, servable: Servable, request: InferenceRequest, budget: Budget
    ) -> InferenceResponse:
        """Return the outputs that a request asks for, computed within `budget`."""
        registration = servable.registration
        runner = servable.runner
        if isinstance(request.call, Outputs):
            return self._run_on_bytes(servable, request.call, request.outputs, budget)
        if request.call:
            result = request.call.run(self._pipeline(servable, budget))
            return InferenceResponse(registration, {}, result)
        defaults = () if isinstance(runner, Operator) else runner.defaults
        _check_inputs(registration, request.inputs, registration.inputs, defaults)
        wanted = _wanted_outputs(registration, registration.signature.outputs, request.outputs)
        if isinstance(runner, Operator):
            arrays = [request.inputs[spec.name] for spec in registration.inputs]
            plan = self._plan(servable, arrays[0].shape, request.parameters, budget)
            given = plan.run(*arrays, budget=budget)
            results = given if isinstance(given, tuple) else (given,)
            pairs = zip(registration.outputs, results, strict=True)
            outputs = {spec.name: array for spec, array in pairs}
        else:
            inputs = model_inputs(registration, request.inputs)
            inputs = _with_scalars((*registration.inputs, *defaults), inputs)
            outputs = served_outputs(registration, runner.run(inputs, list(wanted), budget=budget))
        return InferenceResponse(registration, _classified(registration, outputs, wanted, budget))

    def set_up(
        self, servable: Servable, inputs: Mapping[str, Layout], parameters: Mapping[str, Any]
    ) -> Plan:
        """Plan an operator for the shape of its first input, and keep the plan."""
        registration = servable.registration
        _check_inputs(registration, inputs, registration.inputs[:1])
        shape = inputs[registration.inputs[0].name].shape
        return self._plan(servable, shape, parameters, self.limits)

    def _run_on_bytes(
        self, servable: Servable, call: Outputs, requested: Sequence[OutputOptions], budget: Budget
    ) -> InferenceResponse:
        registration = servable.registration
        name = task_output(registration)
        classes = _wanted_outputs(registration, [name], requested)[name]
        check_batch_size(registration, len(call.inputs))
        output = call.run(self._pipeline(servable, budget))
        if classes:
            labels = (
                registration.signature.labels.get(name) or required_task(registration)["labels"]
            )
            output = top_classes(output, classes, labels, Meter(budget))
        return InferenceResponse(registration, {name: output})

    def _pipeline(self, servable: Servable, budget: Budget) -> Pipeline:
        if not isinstance(servable.runner, FolderModel):
            raise takes_only_tensors(servable.registration)
        return Pipeline(servable.runner, self._task_limits, budget)

    def _plan(
        self,
        servable: Servable,
        shape: tuple[int, ...],
        parameters: Mapping[str, Any],
        budget: Budget,
    ) -> Plan:
        """Return an operator's plan for a shape and its options, from the cache if it is there."""
        operator = servable.runner
        assert isinstance(operator, Operator)
        options = operator_options(parameters)
        if options and (unknown := options.keys() - set(operator.setup_options)):
            raise InvalidParameter(
                f"{title(servable.registration)}: {min(unknown)[:40]!r} is not a setup option; "
                f"it takes {', '.join(operator.setup_options) or 'none'}"
            )
        key = shape, dumps(options) if options else b""
        set_up = partial(operator.setup, shape, pool=self.pool, budget=budget, **options)
        return self._plans.get(servable, key, set_up)


def _check_inputs(
    registration: Registration,
    inputs: Mapping[str, np.ndarray | Layout],
    required: Sequence[TensorSpec],
    defaults: Sequence[TensorSpec] = (),
) -> None:
    """Check the names and the element types. The operator or the model checks the shapes."""
    dtypes = {spec.name: spec.dtype for spec in (*registration.inputs, *defaults)}
    for name, tensor in inputs.items():
        if name not in dtypes:
            raise InvalidParameter(
                f"{title(registration)} has no input {brief(name)}; "
                f"it takes {quoted_names(registration.inputs)}"
            )
        if tensor.dtype != dtypes[name]:
            actual, expected = (f"{datatype_of(t)} ({t})" for t in (tensor.dtype, dtypes[name]))
            raise InvalidParameter(
                f"{title(registration)}: the dtype of {name!r} is {actual}; it must be {expected}"
            )
    for spec in required:
        if spec.name not in inputs:
            raise InvalidParameter(f"{title(registration)}: the input {spec.name!r} is missing")


def _with_scalars(
    specs: Sequence[TensorSpec], inputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Reshape each input of shape [1] that stands for a scalar. Triton's clients lack rank 0."""
    arrays = dict(inputs)
    for spec in specs:
        if not spec.shape and spec.name in arrays and arrays[spec.name].shape == (1,):
            arrays[spec.name] = arrays[spec.name].reshape(())
    return arrays


def _wanted_outputs(
    registration: Registration, available: Collection[str], requested: Sequence[OutputOptions]
) -> dict[str, int]:
    """Return each output to compute, with the number of classes to give for it, or 0."""
    wanted: dict[str, int] = {}
    for name, classes in requested:
        if name not in available or name in wanted:
            raise InvalidParameter(
                f"{title(registration)}: the output {brief(name)} is unknown or asked for twice; "
                f"there are {', '.join(map(repr, available))}"
            )
        wanted[name] = classes
    return wanted or dict.fromkeys(available, 0)


def _classified(
    registration: Registration,
    computed: Mapping[str, np.ndarray],
    wanted: Mapping[str, int],
    budget: Budget,
) -> dict[str, np.ndarray]:
    """Return the wanted outputs, with the top classes in place of those that ask for them."""
    outputs = {name: computed[name] for name in wanted}
    if not any(wanted.values()):
        return outputs
    meter = Meter(budget)
    for name, classes in wanted.items():
        if classes:
            array = computed[name]
            labels = registration.signature.labels.get(name, ())
            has_batch = array.ndim > 1 and _has_batch_axis(registration, name)
            batch = array.shape[:1] if has_batch else ()
            scores = array.reshape(*batch, math.prod(array.shape[len(batch) :]))
            with error_context(f"{title(registration)}: the classes of {name!r}"):
                outputs[name] = top_classes(scores, classes, labels, meter)
    return outputs


def _has_batch_axis(registration: Registration, output: str) -> bool:
    """Return whether an output is batched: as configured, or else if its first axis is free."""
    if registration.config:
        return is_batched(registration)
    return any(spec.name == output and spec.shape[:1] == (-1,) for spec in registration.outputs)
