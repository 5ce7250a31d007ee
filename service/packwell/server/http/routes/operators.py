"""/api/v1/operators"""

from typing_extensions import TypedDict

from packwell.errors import NotFound
from packwell.server import inference
from packwell.server.access import Role
from packwell.server.http import inputs
from packwell.server.http import response_schemas as views
from packwell.server.http.request import Call
from packwell.server.http.request_schemas import OperatorDefinition, RunRequest, SetupRequest
from packwell.server.http.response import Answer
from packwell.server.http.routing import Routes
from packwell.store import Served, check_name
from packwell.wire import tensors
from packwell.wire.documents import loads

routes = Routes("Operators", example_name="upsample")

ONE = "/api/v1/operators/{name}"
RUN_QUERY = {
    "adjustment": "A deconvolution's setup option: `n` or `h,w`.",
    "output_size": "A resize's setup option: `n` or `h,w`.",
    "output": "The one output to give, where a .npy answer could be any of several.",
}


class Operators(TypedDict):
    operators: list[views.Operator]


@routes.add(
    f"PUT {ONE}", Role.CHANGE, body=OperatorDefinition, answer=views.Operator, statuses=(201, 200)
)
def put_operator(call: Call) -> Answer:
    """Create an operator, or replace it atomically. `cache.hit` says if its weights were known."""
    check_name(call.name)
    payload = call.body.payload()
    definition = loads(payload.require_document(), OperatorDefinition)
    limit = call.service.settings.max_request_bytes
    result = call.service.store.put_operator(
        call.name,
        definition.type,
        definition.parameters or {},
        tensors.decode(definition.inputs or [], payload.binary, limit),
        cache="default" if definition.cache is None else definition.cache,
    )
    return Answer.of(views.operator(result.registration), 201 if result.created else 200)


@routes.add(f"POST {ONE}/setup", Role.RUN, body=SetupRequest)
def set_up_operator(call: Call) -> views.SetupResult:
    """Check a shape, and build its plan ahead of traffic. Tensors need no data."""
    served = _operator(call)
    record = served.registration
    request = call.document(SetupRequest)
    layouts = tensors.layouts(request.inputs, call.service.settings.max_request_bytes)
    inputs.check(record, layouts, record.inputs[:1])
    shape = layouts[record.inputs[0].name].shape
    plan = inference.plan_for(call, served, shape, request.parameters or {})
    return {"outputs": views.tensors(plan.outputs), "path": plan.path}


@routes.add(f"POST {ONE}/run", Role.RUN, body=RunRequest, answer=views.RunResult, query=RUN_QUERY)
def run_operator(call: Call) -> Answer:
    """Run an operator on JSON, on binary tensors, or on a .npy file."""
    return inference.infer(call, _operator(call), RunRequest, {})


@routes.add("GET /api/v1/operators", Role.READ)
def list_operators(call: Call) -> Operators:
    """All operators, by name."""
    return {"operators": [views.operator(r) for r in call.service.store.registrations("operator")]}


@routes.add(f"GET {ONE}", Role.READ)
def describe_operator(call: Call) -> views.Operator:
    """An operator, as it was registered."""
    return views.operator(call.service.store.registrations("operator", call.name)[0])


@routes.add(f"DELETE {ONE}", Role.CHANGE, statuses=(204,))
def delete_operator(call: Call) -> Answer:
    """Delete an operator. Runs in progress finish first."""
    call.service.store.delete(call.name, kind="operator")
    call.service.metrics.forget([(call.name, 1)])
    return Answer(status=204)


def _operator(call: Call) -> Served:
    served = call.service.store.get(call.name)
    if served.registration.kind != "operator":
        raise NotFound(f"{call.name!r} is a model: call it at /v2/models/{call.name}/infer")
    return served
