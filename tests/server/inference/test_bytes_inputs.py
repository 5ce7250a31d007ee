"""Triton's clients send texts and pictures as BYTES, and get what `pw.Encoder` gives."""

import base64
import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2

import packwell as pw
from tests.server.grpc.support import client_of, first_output, refused, stub_of
from tests.server.samples import scaler
from tests.server.task_folders import write_task_folders
from tests.support.server import Server
from tests.tasks.folders import encoded, photo

TEXTS = ["a b c", "", "a ] b: é 字 🙂 \0", '"data": [' + "ab ] } " * 900]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_task_folders(tmp_path_factory.mktemp("folders"))


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    flags = [f"--model={folder}" for folder in folders.iterdir()]
    with Server(tmp_path_factory.mktemp("bytes") / "store", "--grpc-port", 0, *flags) as running:
        running.client.push_model("tensors", scaler(2))
        yield running


@pytest.fixture(params=["grpc", "binary", "json"])
def infer(request, server):
    module = tritonclient.grpc if request.param == "grpc" else tritonclient.http
    options = {"binary_data": False} if request.param == "json" else {}

    def call(model, output, classes=0, parameters=None, **columns):
        inputs = []
        for name, column in columns.items():
            array = np.array(column, object)
            inputs.append(module.InferInput(name, array.shape, "BYTES"))
            inputs[-1].set_data_from_numpy(array, **options)
        wanted = [module.InferRequestedOutput(output, class_count=classes)] if classes else None
        return client.infer(model, inputs, outputs=wanted, parameters=parameters).as_numpy(output)

    call.is_json = bool(options)
    address = server.url.removeprefix("http://")
    is_grpc = request.param == "grpc"
    with client_of(server) if is_grpc else module.InferenceServerClient(address) as client:
        yield call


@pytest.mark.parametrize("name", ["encoder", "export"])
def test_embeddings(infer, folders, name):
    expected = pw.Encoder(folders / name).embed(TEXTS)
    np.testing.assert_array_equal(infer(name, "embedding", text=TEXTS), expected)
    np.testing.assert_array_equal(infer(name, "embedding", text=[[t] for t in TEXTS]), expected)


def test_logits_of_pairs_and_their_classes(infer, folders):
    pairs = {"text": TEXTS, "text_pair": TEXTS[::-1]}
    expected = pw.Encoder(folders / "classifier").classify(
        list(zip(*pairs.values(), strict=True)), raw_scores=True
    )
    np.testing.assert_array_equal(
        infer("classifier", "logits", **pairs), [each.probs for each in expected]
    )
    best = infer("classifier", "logits", classes=1, **pairs)
    assert [row[0].decode().split(":")[2] for row in best] == [each.label for each in expected]


def test_a_configuration_holds(infer, server, folders):
    server.client.push_model("configured", folders / "classifier")
    output = {"name": "logits", "data_type": "TYPE_FP32", "dims": [2], "label_filename": "labels"}
    config = json.dumps({"max_batch_size": 2, "output": [output]})
    with client_of(server) as client:
        client.load_model("configured", config=config, files={"file:labels": b"A\nB"})
    assert infer("configured", "logits", classes=1, text=["a"])[0][0][-2:] in (b":A", b":B")
    with pytest.raises(tritonclient.http.InferenceServerException, match="max_batch_size is 2"):
        infer("configured", "logits", text=TEXTS)


def test_a_taggers_logits_are_padded(infer):
    logits = infer("tagger", "logits", text=["a b c", ""])
    assert logits.any(-1).tolist() == [[True] * 5, [True] * 2 + [False] * 3]


def test_pictures(infer, folders, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(content := encoded(photo(30, 20)))
    expected = pw.Encoder(folders / "pictures").classify(path, raw_scores=True).probs
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    for picture in [url] if infer.is_json else [url, content]:
        np.testing.assert_array_equal(infer("pictures", "logits", image=[picture]), [expected])
    with pytest.raises(tritonclient.http.InferenceServerException, match=r"data URL|PNG"):
        infer("pictures", "logits", image=[str(path)])


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("encoder", {"texts": ["a"]}, "must be the only ones"),
        ("encoder", {"text": [["a", "b"]]}, r"\[N\] or \[N, 1\]"),
        ("encoder", {"text": ["a"], "text_pair": ["a", "b"]}, "same number"),
        ("encoder", {"image": ["a"]}, "takes a string"),
        ("encoder", {"text": TEXTS, "parameters": {"truncate": False}}, "limit of 40 tokens"),
        ("encoder", {"text": ["a"], "parameters": {"prompt_name": "x"}}, "no prompt 'x'"),
        ("classifier", {"text": ["a"], "parameters": {"dimensions": 1}}, "cannot embed"),
        ("pictures", {"text": ["a"]}, "takes a picture"),
        ("tensors", {"text": ["a"]}, "takes only tensors"),
    ],
)
def test_refusals(infer, model, arguments, message):
    with pytest.raises(tritonclient.http.InferenceServerException, match=message):
        infer(model, "embedding", **arguments)


def test_typed_contents_and_damaged_elements(server, folders):
    def request(count, raw=None, **contents):
        tensor = {"name": "text", "shape": [count], "datatype": "BYTES", "contents": contents}
        return service_pb2.ModelInferRequest(
            model_name="encoder", inputs=[tensor], raw_input_contents=raw and [raw]
        )

    with stub_of(server) as stub:
        answer = stub.ModelInfer(request(2, bytes_contents=[b"a b c", b""]))
        expected = pw.Encoder(folders / "encoder").embed(TEXTS[:2])
        np.testing.assert_array_equal(first_output(answer), expected)
        for wrong, words in [
            (request(1, bytes_contents=[b"\xff"]), "not UTF-8"),
            (request(2, bytes_contents=[b"a"]), "has 1 values"),
            (request(1, b"\2\0\0\0a"), "not 1 elements"),
            (request(2, b"\1\0\0\0a"), "not 2 elements"),
            (request(1, b"\1\0\0\0ab"), "not 1 elements"),
        ]:
            with refused("INVALID_ARGUMENT", words):
                stub.ModelInfer(wrong)
        with refused("RESOURCE_EXHAUSTED", "65536 elements"):
            stub.ModelInfer(request(65537, bytes(4 * 65537)))


def test_an_operator_has_no_weights_of_bytes(server):
    weights = {"name": "weights", "shape": [1, 1, 1, 1], "datatype": "BYTES", "data": ["a"]}
    body = {"type": "deconvolution", "inputs": [weights]}
    assert server.http.put("/api/v1/operators/wrong", json=body).status_code == 400
