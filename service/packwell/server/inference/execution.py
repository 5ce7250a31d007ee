"""Runs a decoded request: it checks the inputs, computes the outputs, and picks the top classes."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.lru_cache import LruCache
from packwell.models import Model
from packwell.operators import Budget, Cancellation, Operator, Plan, TensorSpec, ThreadPool
from packwell.operators.budget import Meter
from packwell.operators.parameters import error_context
from packwell.server.inference.classification import top_classes
from packwell.server.inference.computation import Computation
from packwell.server.inference.dynamic_batching import Batch, takes_dynamic_batches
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
from packwell.tasks.calls import Call, Outputs
from packwell.tasks.folder_model import FolderModel
from packwell.tasks.inference import Inference
from packwell.tasks.limits import Limits
from packwell.tasks.workload import Feed, Workload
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
            settings.max_batch_tokens,
            settings.max_input_tokens,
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
        """Return the outputs for a request's tensors, computed at once and within `budget`."""
        registration, runner = servable.registration, servable.runner
        if not isinstance(runner, Operator):
            inputs, wanted = _checked_for_model(registration, runner, request)
            is_invariant = merge_key(servable) is not None  # Others like it do share runs.
            outputs = runner.run(
                inputs, list(wanted), budget=budget, is_batch_invariant=is_invariant
            )
            response = _response(
                registration, served_outputs(registration, outputs), wanted, budget
            )
            return _with_tokens(response, runner, inputs)
        _check_inputs(registration, request.inputs, registration.inputs)
        wanted = _wanted_outputs(registration, registration.signature.outputs, request.outputs)
        arrays = [request.inputs[spec.name] for spec in registration.inputs]
        plan = self._plan(servable, arrays[0].shape, request.parameters, budget)
        given = plan.run(*arrays, budget=budget)
        results = given if isinstance(given, tuple) else (given,)
        pairs = zip(registration.outputs, results, strict=True)
        return _response(registration, {spec.name: x for spec, x in pairs}, wanted, budget)

    def start(
        self, servables: Sequence[Servable], request: InferenceRequest, budget: Budget
    ) -> Computation | None:
        """Check a request and prepare it for shared runs, or return None if it needs `run`."""
        if request.call:
            return self._start_call(servables, request.call, request.outputs, budget)
        (servable,) = servables
        registration, model = servable.registration, servable.runner
        if isinstance(model, Operator) or merge_key(servable) is None:
            return None
        inputs, wanted = _checked_for_model(registration, model, request)

        def response(outputs: Mapping[str, np.ndarray]) -> InferenceResponse:
            plain = _response(registration, served_outputs(registration, outputs), wanted, budget)
            return _with_tokens(plain, model, inputs)

        if isinstance(model, FolderModel) and model.stages:
            self._check_items(registration, inputs)
            if not (items := model.items_of(inputs)):
                return None
            feed = Feed([model], enumerate(items), len(items))
            workload = Workload([feed], self._task_limits.max_run_tokens)
            return Computation(
                workload, lambda: response(model.outputs_of(inputs, feed.outputs(0)))
            )
        if not (batch := Batch.of(servable, inputs, list(wanted))):
            return None
        return Computation(batch, lambda: response(batch.outputs), counts_tokens=False)

    def set_up(
        self, servable: Servable, inputs: Mapping[str, Layout], parameters: Mapping[str, Any]
    ) -> Plan:
        """Plan an operator for the shape of its first input, and keep the plan."""
        registration = servable.registration
        _check_inputs(registration, inputs, registration.inputs[:1])
        shape = inputs[registration.inputs[0].name].shape
        return self._plan(servable, shape, parameters, self.limits)

    def _check_items(self, registration: Registration, inputs: Mapping[str, np.ndarray]) -> None:
        """Hold a folder's tensors to the limits on texts, since they may take many runs."""
        limits = self._task_limits
        rows = max(len(array) if array.ndim else 0 for array in inputs.values())
        tokens = np.count_nonzero(inputs.get("attention_mask", 0))
        if rows > limits.max_inputs or tokens > limits.max_input_tokens:
            raise TooLarge(
                f"{title(registration)}: the inputs have {rows} rows and {tokens} tokens, and "
                f"max_inputs is {limits.max_inputs} and max_input_tokens {limits.max_input_tokens}"
            )

    def _start_call(
        self,
        servables: Sequence[Servable],
        call: Call,
        requested: Sequence[OutputOptions],
        budget: Budget,
    ) -> Computation:
        """Prepare a call on texts or pictures. In a call for several models, an error names one."""
        inference, registration = Inference(call, self._task_limits), servables[0].registration
        titles = [title(each.registration) for each in servables] if servables[1:] else [""]
        classes = 0
        if isinstance(call, Outputs):
            name = task_output(registration)
            classes = _wanted_outputs(registration, [name], requested)[name]
            check_batch_size(registration, len(call.inputs))
        for servable, own_title in zip(servables, titles, strict=True):
            if not isinstance(servable.runner, FolderModel):
                raise takes_only_tensors(servable.registration)
            with error_context(own_title) if own_title else nullcontext():
                inference.add(servable.runner)

        def respond() -> InferenceResponse:
            results = []
            for number, own_title in enumerate(titles):
                with error_context(own_title) if own_title else nullcontext():
                    results.append(inference.result(number))
            tokens = list(map(inference.token_count, range(len(titles))))
            if not isinstance(call, Outputs):
                return InferenceResponse(registration, {}, results, tokens)
            response = _tensor_response(registration, results[0], classes, budget)
            return response._replace(tokens=tokens)

        return Computation(inference.workload(), respond)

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


def merge_key(servable: Servable) -> Hashable:
    """Return what is equal for models whose requests may share a run, or None if none may."""
    if isinstance(servable.runner, FolderModel) and servable.runner.stages:
        return servable.runner.stages.trunk_key
    return servable.registration.serial if takes_dynamic_batches(servable) else None


def _checked_for_model(
    registration: Registration, model: Model, request: InferenceRequest
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Return a request's inputs as its model takes them, and the outputs that it wants."""
    _check_inputs(registration, request.inputs, registration.inputs, model.defaults)
    wanted = _wanted_outputs(registration, registration.signature.outputs, request.outputs)
    inputs = model_inputs(registration, request.inputs)
    return _with_scalars((*registration.inputs, *model.defaults), inputs), wanted


def _with_tokens(
    response: InferenceResponse, model: Model, inputs: Mapping[str, np.ndarray]
) -> InferenceResponse:
    """Add the count of tokens, if the tensors are the padded texts of one of our own graphs."""
    if not (isinstance(model, FolderModel) and model.stages and "attention_mask" in inputs):
        return response
    return response._replace(tokens=[int(np.count_nonzero(inputs["attention_mask"]))])


def _tensor_response(
    registration: Registration, output: np.ndarray, classes: int, budget: Budget
) -> InferenceResponse:
    """Answer BYTES inputs with the model's one output, or with so many of its top classes."""
    name = task_output(registration)
    if classes:
        labels = registration.signature.labels.get(name) or required_task(registration)["labels"]
        output = top_classes(output, classes, labels, Meter(budget))
    return InferenceResponse(registration, {name: output})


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


def _response(
    registration: Registration,
    computed: Mapping[str, np.ndarray],
    wanted: Mapping[str, int],
    budget: Budget,
) -> InferenceResponse:
    """Answer with the wanted outputs, or with the top classes of those that ask for them."""
    outputs = {name: computed[name] for name in wanted}
    if not any(wanted.values()):
        return InferenceResponse(registration, outputs)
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
    return InferenceResponse(registration, outputs)


def _has_batch_axis(registration: Registration, output: str) -> bool:
    """Return whether an output is batched: as configured, or else if its first axis is free."""
    if registration.config:
        return is_batched(registration)
    return any(spec.name == output and spec.shape[:1] == (-1,) for spec in registration.outputs)
