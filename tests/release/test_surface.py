"""What a release's user docs show is still there. Other tests check what each thing does."""

import inspect
import subprocess
import sys

import grpc
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import packwell as pw
import packwell.ray_serve
import packwell.server
import packwell.store
from packwell.cli import main
from packwell.wire.statuses import status_of
from tests.release import surface_0_1_0 as released
from tests.server.samples import INPUT, WEIGHTS, create_upsampler
from tests.support.encoder import Encoder
from tests.support.server import Server, clean_environment

# A value that each parameter takes in an 8-bit operator. The others take 1.
OPERATOR_VALUES = {"dtype": "qs8", "output_max": 9, "count_include_pad": True, "adjustment": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server that has run something, with the limits set that some metrics need."""
    folder = tmp_path_factory.mktemp("release")
    with Server(folder / "store", "--grpc-port", 0, "--memory-budget", 1 << 30) as server:
        server.client.create_cache("default", max_bytes=1 << 30)
        server.client.run(create_upsampler(server.client, "up"), INPUT)
        server.client.push_model("net", Encoder().content)
        Encoder().adapter(folder / "adapter")
        server.client.push_adapter("tuned", folder / "adapter", base="net")
        yield server


@pytest.fixture(scope="module")
def names(server):
    """The names that the release's expressions use."""
    operator = pw.Deconvolution2D(WEIGHTS)
    with packwell.store.Store(server.store) as opened_store:
        yield {
            "pw": pw,
            "store": packwell.store,
            "server": packwell.server,
            "ray_serve": packwell.ray_serve,
            "operator": operator,
            "plan": operator.setup(INPUT.shape),
            "cache": pw.WeightsCache(),
            "onnx_file": Encoder().content,
            "model": pw.Model(Encoder().content),
            "client": server.client,
            "opened_store": opened_store,
        }


@pytest.mark.parametrize(("function", "parameters"), released.SIGNATURES.items())
def test_a_call(names, function, parameters):
    live = inspect.signature(eval(function, names))
    documented = inspect.signature(eval(f"lambda {parameters}: None")).parameters.values()
    live.bind(*(None for parameter in documented if parameter.default is parameter.empty))
    live.bind_partial(*(None for p in documented if p.kind is not p.KEYWORD_ONLY))
    for position, parameter in enumerate(documented):
        if parameter.kind is parameter.POSITIONAL_ONLY:
            continue
        kept = live.parameters[parameter.name]
        assert kept.kind in (parameter.kind, kept.POSITIONAL_OR_KEYWORD)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert list(live.parameters).index(parameter.name) == position
        if parameter.default not in (..., parameter.empty):
            assert kept.default == parameter.default


@pytest.mark.parametrize(("expression", "attributes"), released.ATTRIBUTES.items())
def test_an_objects_attributes(names, expression, attributes):
    assert set(attributes.split()) <= set(dir(eval(expression, names)))


@pytest.mark.parametrize("name", released.OPERATORS)
def test_an_operators_type_and_parameters(server, name):
    http_type, parameter_names = released.OPERATORS[name]
    arguments = {key: OPERATOR_VALUES.get(key, 1) for key in parameter_names.split()}
    if "weights_scale" in arguments:
        arguments["weights"] = np.ones((1, 1) if name == "FullyConnected" else (1, 1, 1, 1), "i1")
    elif "pooling" in http_type:
        arguments["pool_size"] = 2
    assert callable(getattr(pw, name)(**arguments))
    assert server.client.create_operator(name, http_type, **arguments)["type"] == http_type


@pytest.mark.parametrize("name", released.ERRORS)
def test_an_error(name):
    error = getattr(pw, name)("why")
    assert isinstance(error, pw.Error)
    assert (error.code, status_of(error)) == released.ERRORS[name]


@pytest.mark.parametrize(("line", "flags"), released.COMMANDS.items(), ids=list(released.COMMANDS))
def test_a_commands_flags_and_their_variables(line, flags):
    command = main
    for word in line.split():
        command = command.commands[word]
    options = {flag: option for option in command.params for flag in option.opts}
    for flag in [*flags.split(), "--json"]:
        variables = options[flag].envvar
        if isinstance(variables, str):
            variables = [variables]
        assert "PACKWELL_" + flag[2:].upper().replace("-", "_") in variables


def test_the_defaults_of_the_settings():
    settings = packwell.server.Settings()
    options = {option.opts[0]: option for option in main.commands["serve"].params}
    for flag, default in released.SETTINGS.items():
        assert getattr(settings, flag[2:].replace("-", "_")) == options[flag].default == default


def test_the_variable_that_forces_a_target():
    script = "import numpy, packwell; packwell.FullyConnected(numpy.ones((1, 1), 'f4'))"
    environment = clean_environment(PACKWELL_TARGET="no-such-cpu")
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"no-such-cpu" in done.stderr


def test_the_routes_and_their_queries(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    for route, query in released.ROUTES.items():
        method, path = route.split()
        parameters = paths[path][method.lower()].get("parameters", ())
        assert set(query.split()) <= {p["name"] for p in parameters if p["in"] == "query"}, route
    for page in released.PAGES:
        assert server.http.get(page).status_code == 200, page


def test_the_grpc_methods(server):
    def first_status(path):
        call = channel.stream_stream(path)(iter([b""]))
        try:
            next(call)
        except grpc.RpcError as error:
            return error.code()
        call.cancel()
        return grpc.StatusCode.OK

    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        for service, methods in released.GRPC_METHODS.items():
            assert first_status(f"/{service}/Absent") == grpc.StatusCode.UNIMPLEMENTED
            for method in methods.split():
                assert first_status(f"/{service}/{method}") != grpc.StatusCode.UNIMPLEMENTED, method


@pytest.mark.parametrize(("call", "fields"), released.ANSWERS.items(), ids=list(released.ANSWERS))
def test_an_answers_fields(names, call, fields):
    assert set(fields.split()) <= eval(call, names).keys()


def test_the_metrics_and_their_labels(server):
    families = text_string_to_metric_families(server.client.metrics())
    live = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    for name, labels in released.METRICS.items():
        assert live[name] == set(labels.split()), name
