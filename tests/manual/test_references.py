"""The examples of the README and of the reference pages run as they are printed."""

import json

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.manual.pages import commands, run_python, run_shell, serving, shown
from tests.server.samples import IMAGE, scaler
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.paths import ROOT
from tests.support.server import Server
from tests.tasks.folders import write


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The reader's folder, with the files that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"net.onnx": scaler(2), "tuned.onnx": scaler(3), "models/net.onnx": scaler(2)})
    np.save("input.npy", IMAGE)


def test_the_python_of_the_readme():
    for _ in range(2):  # The second run finds what the first has left.
        names = run_python(commands("README.md", "python"))
    assert names["cache"].stats().hits == 3


def test_the_curl_calls_of_the_readme(tmp_path):
    with Server(tmp_path / "store") as server:
        printed = run_shell(commands("README.md", "sh"), server, tmp_path)
    (output,) = json.loads(printed[printed.index('{"outputs"') :])["outputs"]
    assert f"`{[int(value) for value in output['data']]}`" in (ROOT / "README.md").read_text()


def test_operators():
    code = commands("docs/operators.md", "python")
    assert "assert" in code
    run_python(code)


def test_the_cache(capsys):
    code = commands("docs/cache.md", "python")
    run_python(code)
    assert code.endswith(f"  # {capsys.readouterr().out}")


def test_the_store_from_python(capsys):
    code = commands("docs/store.md", "python")
    y = run_python(code)["y"]
    assert code.endswith(f"  # {capsys.readouterr().out}")
    with Store("my-store") as store:
        np.testing.assert_array_equal(store.get("up").runner(np.ones((1, 4, 4, 16), "f")), y)


@pytest.mark.breadth
def test_http(tmp_path):
    bert_folder(tmp_path / "encoder")
    with Server(tmp_path / "store") as server:
        printed = run_shell(commands("docs/http.md", "sh"), server, tmp_path)
        names = run_python(commands("docs/http.md", "python"), server)
        names["client"].close()
        assert max(event["status"] for event in server.events("request")) < 300
        assert server.client.model("encoder")["precision"] == "int8"
    assert shown("docs/http.md", "json").strip() in printed
    for means in (np.load("means.npy"), names["outputs"]["means"], names["means"]):
        np.testing.assert_allclose(means, 2 * IMAGE.mean((2, 3)), rtol=1e-5)


@pytest.mark.breadth
def test_serving_and_calling_from_the_command_line(tmp_path):
    serve = commands("docs/cli.md", "sh", "packwell serve")
    with serving(serve.replace("/var/lib/packwell", "store"), tmp_path) as server:
        assert len(server.worker_pids) == 2
        assert [model["name"] for model in server.client.models()] == ["net"]
        run_shell(commands("docs/cli.md", "sh", "packwell push"), server, tmp_path)
    np.testing.assert_array_equal(np.load("outputs.npz")["scaled"], 2 * IMAGE)


@pytest.mark.breadth
def test_the_commands_that_need_no_server(tmp_path):
    script = commands("docs/cli.md", "sh", "inspect net.onnx", "packwell pack", "packwell cache")
    printed = run_shell(script, None, tmp_path)
    assert "tuned.onnx" in printed
    with Server(tmp_path / "baked", "--read-only") as server:
        assert server.client.cache()["state"] == "hard"
        np.testing.assert_array_equal(server.client.infer("net", IMAGE)["scaled"], 2 * IMAGE)


@pytest.mark.breadth
def test_several_models_in_one_request(tmp_path):
    base, text = bert_folder(tmp_path / "base"), "I was charged twice"
    with Server(tmp_path / "store") as server:
        server.client.push_model("encoder", base)
        for seed, name in enumerate(["billing", "shipping"]):
            server.client.push_adapter(name, adapter_folder(tmp_path / name, seed=seed))
        rows = json.loads(run_shell(commands("docs/merging.md", "sh"), server, tmp_path))["data"]
        names = run_python(commands("docs/merging.md", "python"), server)
        names["client"].close()
    assert [row["model"] for row in rows] == list(names["answers"]) == ["billing", "shipping"]
    for row, (name, answer) in zip(rows, names["answers"].items(), strict=True):
        alone = pw.Encoder(base, adapter=tmp_path / name).classify(text)
        np.testing.assert_allclose([row["probs"], answer.probs], [alone.probs] * 2, atol=1e-6)


@pytest.mark.breadth
def test_a_triton_repository_with_dynamic_batching(tmp_path):
    config = shown("docs/merging.md", "protobuf")
    write(tmp_path / "repository/net", {"1/model.onnx": scaler(2), "config.pbtxt": config})
    serve = commands("docs/triton.md", "sh").replace(" /models", " repository")
    with serving(serve, tmp_path) as server:
        assert server.grpc
        served = server.http.get("/v2/models/net/config").json()
        np.testing.assert_array_equal(server.client.infer("net", IMAGE)["scaled"], 2 * IMAGE)
    assert served["max_batch_size"] == 32
    assert "dynamic_batching" in served


@pytest.mark.breadth
def test_an_adapter_on_an_onnx_base(tmp_path):
    base = Encoder()
    merged = base.adapter(tmp_path / "adapters/billing")
    write(tmp_path, {"encoder.onnx": base.content})
    with Server(tmp_path / "store") as server:
        run_shell(commands("docs/fine-tunes.md", "sh", "encoder.onnx"), server, tmp_path)
        assert_logits(server.client.infer("billing", FEEDS), merged.logits)
