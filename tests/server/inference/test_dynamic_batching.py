"""An ONNX model's requests share a run if its configuration has `dynamic_batching`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import onnx.parser
import pytest
from onnx import numpy_helper

import packwell as pw
from tests.formats.huggingface.small_bert import bert_folder
from tests.graph.models import noise
from tests.server import samples
from tests.server.inference.test_merged_runs import counting_runs, piling_up
from tests.server.queues.test_work_queue import gated_server

LONG_DELAY = 9_000_000  # microseconds: no test passes by waiting it out
GRAPHS = {
    "dense": "h = MatMul(x, w)  y = Relu(h)  z = Softmax(h)",
    "quantized": "q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero)",
    "centred": "mean = ReduceMean<axes = [0]>(x)  y = Sub(x, mean)",
    "hidden": "t = Transpose<perm = [1, 0, 2]>(x)  s = Softmax<axis = 1>(t)  "
    "y = Transpose<perm = [1, 0, 2]>(s)",
}


def model_file(kind):
    outputs = ", ".join(f"float[n, t, 64] {n}" for n in ("yz" if kind == "dense" else "y"))
    text = f"net (float[n, t, 64] x) => ({outputs}) {{ {GRAPHS[kind]} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(noise(64, 64), "w"))
    return model.SerializeToString()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batching")
    configs = {
        "dense": ("dense", "dynamic_batching {}"),
        "plain": ("dense", ""),
        "patient": ("dense", f"dynamic_batching {{ max_queue_delay_microseconds: {LONG_DELAY} }}"),
        "brief": ("dense", "dynamic_batching { max_queue_delay_microseconds: 200000 }"),
        "quantized": ("quantized", "dynamic_batching {}"),
        "hidden": ("hidden", "dynamic_batching {}"),
        "centred": ("centred", "dynamic_batching {}"),
    }
    for name, (kind, batching) in configs.items():
        (model := folder / "models" / name / "1").mkdir(parents=True)
        (model / "model.onnx").write_bytes(model_file(kind))
        (model.parent / "config.pbtxt").write_text(f"max_batch_size: 4 {batching}")
    texts = bert_folder(folder / "models" / "texts", "SequenceClassification", ["a", "b"])
    (texts / "config.pbtxt").write_text(f"max_batch_size: 4 {configs['patient'][1]}")
    flags = "--models", folder / "models", "--threads", 1, "--max-batch-tokens", 60
    with gated_server(folder, *flags, GATE_HOLDS_ALL="") as running:
        samples.create_upsampler(running.client, "up")
        yield running


def infer(server, name, x, *outputs):
    answer = server.client.infer(name, {"x": x}, outputs=outputs)
    return {name: array.tobytes() for name, array in answer.items()}


def test_requests_of_one_shape_fill_batches_and_keep_their_bits(server):
    shapes = [(1, 1), (2, 1), (1, 5), (1, 1), (3, 1), (2, 5)]
    requests = [(noise(*shape, 64, seed=n), *"zy"[: n % 3]) for n, shape in enumerate(shapes)]
    expected = [infer(server, "dense", *request) for request in requests]
    with counting_runs(server) as counts, piling_up(server) as submit:
        answers = [submit(infer, server, "dense", *request) for request in requests]
        too_many = submit(infer, server, "dense", noise(5, 1, 64))
    assert [answer.result() for answer in answers] == expected
    assert counts == {"runs": 3, "requests": 6, "tenants": 3, "tokens": 0}
    with pytest.raises(pw.InvalidParameter, match="max_batch_size is 4"):
        too_many.result()


@pytest.mark.parametrize("name", ["plain", "quantized", "centred"])
def test_other_models_run_each_request_alone(server, name):
    requests = [noise(2, 3, 64, seed=n) * 10**n for n in range(2)]
    expected = [infer(server, name, x) for x in requests]
    with counting_runs(server) as counts, piling_up(server) as submit:
        answers = [submit(infer, server, name, x) for x in requests]
    assert ([answer.result() for answer in answers], counts["runs"]) == (expected, 0)


def test_a_graph_that_mixes_rows_unseen_is_found_out_before_any_answer(server):
    requests = [noise(2, 3, 64, seed=n) for n in range(2)]
    expected = [infer(server, "hidden", x) for x in requests]
    for _ in range(2):
        with counting_runs(server) as counts, piling_up(server) as submit:
            answers = [submit(infer, server, "hidden", x) for x in requests]
        assert [answer.result() for answer in answers] == expected
    assert (len(server.events("no dynamic batching")), counts["runs"]) == (1, 0)


def test_a_delay_ends_when_the_batch_is_full_and_holds_up_no_other_model(server):
    x = noise(1, 2, 64)
    expected = infer(server, "dense", x)
    with counting_runs(server) as counts, ThreadPoolExecutor(4) as clients:
        answers = [clients.submit(infer, server, "patient", x) for _ in range(3)]
        for _ in range(10):
            infer(server, "plain", x)
        assert not any(answer.done() for answer in answers)
        answers.append(clients.submit(infer, server, "patient", x))
        assert [answer.result() for answer in answers] == [expected] * 4
    assert (counts["runs"], counts["requests"]) == (1, 4)
    config = server.http.get("/v2/models/patient/config").json()
    assert config["dynamic_batching"] == {"max_queue_delay_microseconds": LONG_DELAY}


def test_a_batch_that_does_not_fill_runs_after_its_delay(server):
    started, x = time.monotonic(), noise(1, 2, 64)
    assert infer(server, "brief", x) == infer(server, "dense", x)
    assert time.monotonic() - started >= 0.2


def test_a_timeout_holds_for_a_request_that_a_run_has_passed_over(server):
    def post(length, **parameters):
        body = {"inputs": [samples.tensor("x", noise(2, length, 64))], "parameters": parameters}
        return server.http.post("/v2/models/patient/infer", content=json.dumps(body))

    with ThreadPoolExecutor(1) as clients:
        first = clients.submit(post, 1)
        time.sleep(0.2)
        samples.assert_refused(post(2, timeout=100_000), 503, "timeout", code="timed_out")
        assert (post(1).status_code, first.result().status_code) == (200, 200)


@contextmanager
def ending_before_the_delay():
    started = time.monotonic()
    yield
    assert time.monotonic() - started < LONG_DELAY / 1e6


def test_a_run_starts_before_a_members_timeout(server):
    body = {"inputs": [samples.tensor("x", noise(1, 1, 64))], "parameters": {"timeout": 500_000}}
    with ending_before_the_delay():
        server.http.post("/v2/models/patient/infer", content=json.dumps(body)).raise_for_status()


def test_texts_wait_only_until_their_run_is_full(server):
    with counting_runs(server) as counts, ending_before_the_delay(), ThreadPoolExecutor(4) as pool:
        list(pool.map(server.client.classify, ["texts"] * 4, "abca"))
    assert (counts["runs"], counts["requests"]) == (1, 4)
    with ending_before_the_delay():
        server.client.classify("texts", ["a"] * 4)
        server.client.classify("texts", ["a " * 35] * 2)
        server.client.classify(["texts", "texts:1"], "a")
