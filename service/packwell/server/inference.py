"""Running an operator or a model for a request, and counting what it took."""

from collections.abc import Mapping
from time import perf_counter_ns
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.operators import Operator, Plan
from packwell.server.http import inputs, outputs
from packwell.server.http import response_schemas as views
from packwell.server.http.request import Call
from packwell.server.http.request_schemas import RunRequest
from packwell.server.http.response import Answer
from packwell.server.metrics.recorder import Phases
from packwell.store import Served
from packwell.wire.documents import dumps

# Request parameters that belong to the protocol or to Triton, and so are never operator options.
_PROTOCOL_PARAMETERS = frozenset({"binary_data_output", "content_type", "priority", "timeout"})
_PROTOCOL_PREFIXES = ("sequence_", "triton_")


def infer(call: Call, served: Served, schema: type[RunRequest], fields: dict[str, str]) -> Answer:
    """Answer with the outputs, after `fields`."""
    service, record = call.service, served.registration
    settings, versioned = service.settings, (record.name, record.version)
    try:
        given = inputs.read(call.body.payload(), schema, record, settings.max_request_bytes)
        wanted = outputs.wishes(given, record, call.query.get("output"))
        decoded = perf_counter_ns()
        arrays = _compute(call, served, given, list(wanted))
        computed = perf_counter_ns()
        if given.is_npy:
            answer = outputs.as_npy(arrays[next(iter(wanted))])
        else:
            fields = fields if given.id is None else fields | {"id": given.id}
            answer = outputs.as_document(fields, arrays, wanted, record, settings.max_run_bytes)
    except Exception:
        service.metrics.failure(versioned, perf_counter_ns() - call.started)
        raise
    ended = perf_counter_ns()
    phases = Phases(
        call.picked - call.queued, decoded - call.picked, computed - decoded, ended - computed
    )
    first = next(iter(given.arrays.values()), np.empty(()))
    rows = len(first) if first.ndim and views.is_batched(record) else 1
    service.metrics.success(versioned, rows, phases, ended - call.started)
    return answer


def plan_for(
    call: Call, served: Served, shape: tuple[int, ...], parameters: Mapping[str, Any]
) -> Plan:
    """The operator's plan for this shape, with options from `parameters` and from the query."""
    service, operator = call.service, served.runner
    assert isinstance(operator, Operator)
    options = {
        name: value
        for name, value in (*call.query.items(), *parameters.items())
        if name not in _PROTOCOL_PARAMETERS and not name.startswith(_PROTOCOL_PREFIXES)
    }
    options.pop("output", None)
    if unknown := options.keys() - set(operator.setup_options):
        raise InvalidParameter(
            f"{inputs.place(served.registration)}: {min(unknown)[:40]!r} is not a setup option; "
            f"it takes {', '.join(operator.setup_options) or 'none'}"
        )

    def build() -> Plan:
        return operator.setup(shape, pool=service.pool, budget=service.budget, **options)

    return service.plans.get(served, (shape, dumps(options)), build)


def _compute(
    call: Call, served: Served, given: inputs.Inputs, names: list[str]
) -> dict[str, np.ndarray]:
    runner = served.runner
    if not isinstance(runner, Operator):
        return runner.run(given.arrays, names, budget=call.service.budget)
    arrays = [given.arrays[spec.name] for spec in runner.inputs]
    result = plan_for(call, served, arrays[0].shape, given.parameters).run(*arrays)
    results = result if isinstance(result, tuple) else (result,)
    return {spec.name: array for spec, array in zip(runner.outputs, results, strict=True)}
