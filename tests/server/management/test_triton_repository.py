"""Repositories with config.pbtxt, in the forms that Triton's manual and its users write."""

import json

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton

from packwell.store import pack
from tests.graph.models import Net
from tests.models import test_defaults as defaults
from tests.server.grpc.support import client_of, inputs, refused
from tests.server.samples import IMAGE, assert_refused, scaler
from tests.store.repositories import index, write
from tests.support.server import Server

TENSORS = """
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, -1, -1 ] } ]
output [ { name: "means", data_type: TYPE_FP32, dims: [3], label_filename: "labels.txt" } ]
"""
CLASSIFIER = f"""\ufeff# Written on Windows.
name: "classifier"
platform: "onnxruntime_onnx"
max_batch_size : 2  # Comments may follow a field.
{TENSORS}
instance_group [ {{ count: 2 kind: KIND_GPU gpus: [ 0 ] }} ]
dynamic_batching {{ preferred_batch_size: [ 4, 8 ] }}
parameters {{ key: "intra_op_thread_count" value: {{ string_value: "1" }} }}
""".replace("\n", "\r\n")
RESHAPED = """
backend: "onnxruntime"
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 4 reshape { shape: [ 2, 2 ] } }
output { name: "sum" data_type: TYPE_FP32 dims: 1 reshape: { shape: [ ] } }
"""
WARM = """
max_batch_size: 4
model_warmup [
  { name: "zeros" batch_size: 2 count: 2
    inputs { key: "x" value: { data_type: TYPE_FP32 dims: [3, 4, 4] zero_data: true } } },
  { name: "random" batch_size: 1
    inputs: { key: "x" value { data_type: TYPE_FP32 dims: [3, 2, 2] random_data: true } } },
  { name: "file" batch_size: 2
    inputs { key: "x" value { data_type: TYPE_FP32 dims: [3, 2, 2] input_data_file: "x" } } }
]
"""
ENSEMBLE = """
platform: "ensemble"
ensemble_scheduling { step [ { model_name: "classifier" model_version: -1 } ] }
"""
POLICIES = {
    "default": ("", "latest", [3]),
    "latest": ("version_policy: { latest: { num_versions: 2 } }", "latest", [2, 3]),
    "all": ("version_policy { all {} }", "all", [1, 2, 3]),
    "specific": ("version_policy: { specific: { versions: [1, 2] } }", "specific", [1, 2]),
}
STRICT = 'max_batch_size: 2 input { name: "x" dims: [3, 2, 2] } output { name: "means" dims: 3 }'
TUNED = """
optimization { graph { level: 1 } } response_cache { enable: true }
model_transaction_policy { decoupled: false } metric_tags { key: "team" value: "a" }
"""
MISTAKES = {
    "garbled": ("max_batch_size: many", "cannot be parsed: 1:17"),
    "misspelt": ("max_batchsize: 8", 'no field named "max_batchsize"'),
    "renamed": ('name: "other"', "name is"),
    "no-input": ('input { name: "y" }', "there is no input"),
    "wrong-type": ('input { name: "x" data_type: TYPE_INT8 }', "TYPE_INT8"),
    "wrong-dims": ('max_batch_size: 2 input { name: "x" dims: [4, -1, -1] }', "has the shape"),
    "bad-reshape": ('input { name: "x" dims: 5 reshape { shape: [1, 3, 1, 1] } }', "reshaped"),
    "no-version": ("version_policy { specific { versions: [1, 9] } }", "version 9"),
    "no-labels": (TENSORS, "has no labels"),
    "escaping": (TENSORS.replace("labels.txt", "../classifier/labels.txt"), "outside"),
    "no-file": ('default_model_filename: "absent.onnx"', "absent.onnx"),
    "none-latest": ("version_policy { latest { num_versions: 0 } }", "selects no version"),
    "negative": ("max_batch_size: -1", "negative"),
    "twice": ('output { name: "means" } output { name: "means" }', "listed twice"),
    "sequences": ("sequence_batching {}", "sequence_batching"),
    "decoupled": ("model_transaction_policy { decoupled: true }", "model_transaction_policy"),
    "agents": ('model_repository_agents { agents { name: "checksum" } }', "agents"),
    "ragged": ('input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch"),
    "tensorrt": ('platform: "tensorrt_plan"', "tensorrt_plan"),
}


def summer():
    net = Net()
    total = net.ReduceSum(net.input(IMAGE[0], "x", ["n", 2, 2]), [1, 2], keepdims=0)
    net.nodes[-1].output[0] = total = "sum"
    return net.file(total)


def adder():
    """Adds two tensors of the shape [batch], and also gives their total as a scalar."""
    net = Net()
    both = net.Add(*(net.input(np.float32([1]), name, ["n"]) for name in "ab"))
    net.nodes[-1].output[0] = both = "both"
    net.ReduceSum(both, keepdims=0)
    net.nodes[-1].output[0] = "total"
    return with_shapes(net.file(both, "total"), both=["n"], total=[])


def with_shapes(content, **shapes):
    """Keep only these outputs of a model, and declare their shapes."""
    model = onnx.load_from_string(content)
    del model.graph.output[:]
    for name, shape in shapes.items():
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    return model.SerializeToString()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    files = {
        "classifier/config.pbtxt": CLASSIFIER,
        "classifier/labels.txt": "red\r\ngrün\r\nblue: <b>\r\n",
        "classifier/1/model.onnx": scaler(2),
        "reshaped/config.pbtxt": RESHAPED,
        "reshaped/1/model.onnx": summer(),
        "named/config.pbtxt": 'default_model_filename: "second.onnx"',
        "named/1/model.onnx": scaler(2),
        "named/1/second.onnx": scaler(7),
        "warm/config.pbtxt": WARM,
        "warm/warmup/x": IMAGE[0].tobytes(),
        "warm/1/model.onnx": scaler(2),
        "strict/config.pbtxt": STRICT + TUNED,
        "strict/1/model.onnx": scaler(2),
        "vectors/config.pbtxt": "max_batch_size: 8",
        "vectors/1/model.onnx": with_shapes(adder(), both=["n"]),
        "scalar/config.pbtxt": 'output { name: "total" dims: [1] }',
        "scalar/1/model.onnx": adder(),
        "unranked/config.pbtxt": 'output [{ name: "total" dims: 1 }, { name: "both" dims: 2 }]',
        "unranked/1/model.onnx": with_shapes(adder(), both=None, total=None),
        "zero/0/model.onnx": scaler(2),
        "zero-and-one/0/model.onnx": scaler(2),
        "zero-and-one/1/model.onnx": scaler(3),
        "pipeline/config.pbtxt": ENSEMBLE,
        "pipeline/1/.keep": "",
        "tokenizer/config.pbtxt": 'backend: "python"',
        "tokenizer/1/model.py": "",
    }
    for name, (policy, *_) in POLICIES.items():
        files[f"{name}/config.pbtxt"] = policy
        files |= {f"{name}/{version}/model.onnx": scaler(version) for version in (1, 2, 3)}
    for name, (config, _) in MISTAKES.items():
        files |= {f"{name}/config.pbtxt": config, f"{name}/1/model.onnx": scaler(2)}
    return write(tmp_path_factory.mktemp("repository"), files)


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Server(store, "--models", repository, "--grpc-port", 0) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def factor(client, name, version=""):
    return client.infer(name, inputs(x=IMAGE), version).as_numpy("scaled").flat[1]


def top_labels(client, name):
    wanted = [triton.InferRequestedOutput("means", class_count=2)]
    classes = client.infer(name, inputs(x=IMAGE), outputs=wanted).as_numpy("means")
    return [[each.decode().split(":", 2)[2] for each in row] for row in classes]


def logged(server, message, name):
    return [event for event in server.events(message) if event["name"] == name]


def test_a_classifier_has_its_labels_and_batch_size(server, client):
    config = client.get_model_config("classifier", as_json=True)["config"]
    assert (config["platform"], config["max_batch_size"]) == ("onnxruntime_onnx", 2)
    assert config["input"][0]["dims"] == ["3", "-1", "-1"]
    assert config["input"][0]["format"] == "FORMAT_NCHW"
    assert config["output"][0]["label_filename"] == "labels.txt"
    assert top_labels(client, "classifier") == [["blue: <b>", "grün"]] * 2
    (event,) = logged(server, "fields have no effect", "classifier")
    assert set(event["fields"]) == {
        "instance_group",
        "dynamic_batching.preferred_batch_size",
        "parameters",
    }
    assert not logged(server, "bad configuration", "classifier")


@pytest.mark.parametrize("name", POLICIES)
def test_the_version_policy(client, name):
    _, kind, served = POLICIES[name]
    assert client.get_model_config(name).config.version_policy.WhichOneof("policy_choice") == kind
    assert client.get_model_metadata(name).versions == list(map(str, served))
    assert factor(client, name) == served[-1]
    for version in (1, 2, 3):
        assert client.is_model_ready(name, str(version)) == (version in served)
        if version in served:
            assert factor(client, name, str(version)) == version
        else:
            with refused("NOT_FOUND", "outside the version policy"):
                factor(client, name, str(version))


def test_the_batch_size_the_dims_and_the_list_of_outputs_hold(client):
    answer = client.infer("strict", inputs(x=IMAGE)).get_response()
    assert [output.name for output in answer.outputs] == ["means"]
    assert [output.name for output in client.get_model_metadata("strict").outputs] == ["means"]
    with refused("INVALID_ARGUMENT", "'scaled' is unknown"):
        client.infer("strict", inputs(x=IMAGE), outputs=[triton.InferRequestedOutput("scaled")])
    with refused("INVALID_ARGUMENT", "max_batch_size is 2"):
        client.infer("strict", inputs(x=np.tile(IMAGE, (2, 1, 1, 1))))
    with refused("INVALID_ARGUMENT", "[-1, 3, 2, 2]"):
        client.infer("strict", inputs(x=np.tile(IMAGE, 2)))


def test_a_tensor_that_is_only_a_batch_has_the_dims_1(client):
    config = client.get_model_config("vectors").config
    assert [list(tensor.dims) for tensor in (*config.input, *config.output)] == [[1]] * 3
    x = np.float32([[1], [2]])
    assert client.infer("vectors", inputs(a=x, b=x)).as_numpy("both").tolist() == [[2], [4]]
    with refused("INVALID_ARGUMENT", "one batch size"):
        client.infer("vectors", inputs(a=x, b=x[:1]))


@pytest.mark.parametrize("name", ["scalar", "unranked"])
def test_a_scalar_output_with_the_dims_1(client, name):
    x = np.float32([1, 2])
    assert client.infer(name, inputs(a=x, b=x)).as_numpy("total").tolist() == [6]
    assert client.get_model_metadata(name).outputs[0].shape == [1]


def test_no_answer_has_other_dims_than_the_configuration_gives(client):
    x = np.float32([1, 2, 3])
    with refused("INVALID_ARGUMENT", "output 'both' has the shape [3]"):
        client.infer("unranked", inputs(a=x, b=x))


def test_an_input_with_a_default_may_be_required_optional_or_left_out(client, name):
    file, factor_name, y = defaults.scaler()
    given = {"x": np.float32([1, 2]), factor_name: np.float32([3])}

    def load(*listed):
        config = json.dumps({"input": [{"name": "x"}, *listed]})
        client.load_model(name, config=config, files={"file:1/model.onnx": file})

    load({"name": factor_name})
    assert client.infer(name, inputs(**given)).as_numpy(y).tolist() == [3, 6]
    with refused("INVALID_ARGUMENT", "missing"):
        client.infer(name, inputs(x=given["x"]))
    load({"name": factor_name, "optional": True})
    assert client.infer(name, inputs(x=given["x"])).as_numpy(y).tolist() == [10, 20]
    load()
    with refused("INVALID_ARGUMENT", "does not list"):
        client.infer(name, inputs(**given))


def test_a_version_0_is_listed_with_the_reason(server, client):
    assert "versions start at 1" in index(server, "zero")[0]
    assert "versions start at 1" in index(server, "zero-and-one")[0]
    assert factor(client, "zero-and-one") == 3


def test_reshape(client):
    metadata = client.get_model_metadata("reshaped")
    assert (metadata.inputs[0].shape, metadata.outputs[0].shape) == ([-1, 4], [-1, 1])
    x = IMAGE.reshape(6, 4)
    found = client.infer("reshaped", inputs(x=x)).as_numpy("sum")
    np.testing.assert_array_equal(found, x.sum(1, keepdims=True))


def test_default_model_filename(client):
    assert factor(client, "named") == 7


def test_warm_up_comes_before_readiness_and_is_not_traffic(server, client):
    samples = [event["sample"] for event in logged(server, "warmed up", "warm")]
    assert samples == ["zeros", "random", "file"]
    assert server.log.rindex('"warmed up"') < server.log.index('"ready"')
    assert client.get_inference_statistics("warm").model_stats[0].inference_count == 0


@pytest.mark.parametrize(("name", "runtime"), [("pipeline", "ensemble"), ("tokenizer", "python")])
def test_another_back_ends_model_is_listed_with_the_reason(client, name, runtime):
    (listed,) = (m for m in client.get_model_repository_index().models if m.name == name)
    assert listed.state == "UNAVAILABLE" and runtime in listed.reason
    assert client.is_server_ready() and not client.is_model_ready(name)
    with refused("NOT_FOUND", runtime):
        client.infer(name, inputs(x=IMAGE))
    with refused("UNIMPLEMENTED", runtime):
        client.load_model(name)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_makes_its_model_unavailable(server, client, name):
    words = MISTAKES[name][1]
    assert words in index(server, name)[1]
    assert client.is_server_ready() and not client.is_model_ready(name)
    with refused("NOT_FOUND", words):
        factor(client, name)
    with pytest.raises(triton.InferenceServerException, match=words):
        client.load_model(name)


@pytest.mark.parametrize(
    "config",
    [
        {
            "max_batch_size": 5,
            "version_policy": {"specific": {"versions": [1]}},
            "output": [{"name": "means", "dims": [3], "label_filename": "names"}],
        },
        {
            "maxBatchSize": "5",
            "versionPolicy": {"specific": {"versions": ["1"]}},
            "output": [{"name": "means", "dims": ["3"], "labelFilename": "names"}],
        },
    ],
)
def test_load_takes_json_in_either_spelling(client, name, config):
    files = {
        "file:1/model.onnx": scaler(4),
        "file:2/model.onnx": scaler(5),
        "file:names": b"a\nb\nc",
    }
    client.load_model(name, config=json.dumps(config), files=files)
    assert client.get_model_config(name).config.max_batch_size == 5
    assert client.get_model_metadata(name).versions == ["1"]
    assert top_labels(client, name) == [["c", "b"]] * 2


@pytest.mark.parametrize("name", ["pushed", "classifier", "reshaped", "vectors", "scalar"])
def test_what_the_configuration_route_gives_can_be_loaded(server, client, name):
    server.client.push_model("pushed", scaler(2))
    config = server.http.get(f"/v2/models/{name}/config").json()
    client.load_model(name, config=json.dumps(config))
    assert server.http.get(f"/v2/models/{name}/config").json().items() >= config.items()


@pytest.mark.parametrize(("config", "status"), [("[", 400), ("[]", 400), ('{"batch": 1}', 422)])
def test_load_refuses_what_is_no_configuration(server, client, config, status):
    body = {"parameters": {"config": config}}
    assert_refused(
        server.http.post("/v2/repository/models/named/load", json=body), status, "config"
    )
    assert factor(client, "named") == 7


def test_load_reads_a_changed_configuration(repository, client, name):
    (repository / name).mkdir()
    for version in (1, 2):
        (repository / name / str(version)).mkdir()
        (repository / name / f"{version}/model.onnx").write_bytes(scaler(version))
    config = repository / name / "config.pbtxt"
    config.write_text("version_policy { specific { versions: 1 } }")
    client.load_model(name)
    assert factor(client, name) == 1
    config.unlink()
    client.load_model(name)
    assert factor(client, name) == 2


def test_a_packed_store_keeps_the_configurations(repository, tmp_path):
    (models := tmp_path / "models").mkdir()
    for name in ("classifier", "warm", *POLICIES):
        (models / name).symlink_to(repository / name)
    pack(tmp_path / "store", models, finalize="hard")
    with (
        Server(tmp_path / "store", "--read-only", "--grpc-port", 0) as server,
        client_of(server) as client,
    ):
        assert server.metric("packwell_model_loads_total") == 2 + (1 + 2 + 3 + 2)  # By policy.
        assert top_labels(client, "classifier")[0] == ["blue: <b>", "grün"]
        assert factor(client, "specific") == 2
        assert len(logged(server, "warmed up", "warm")) == 3
