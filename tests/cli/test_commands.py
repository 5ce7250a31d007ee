"""The packwell command, run in this process against real stores and servers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from packwell.cli import main
from packwell.formats.huggingface import sources
from packwell.formats.huggingface.folder import LocalFolder
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.samples import IMAGE, scaler
from tests.support.encoder import Encoder
from tests.support.paths import DOCS
from tests.support.server import Server
from tests.tasks.folders import picture_folder, text_folder, write


def packwell(*arguments, status=0, **environment):
    result = CliRunner().invoke(
        main, [*map(str, arguments)], env=environment, catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def commands(group=main):
    for command in group.commands.values():
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    for name, factor in (("a", 2), ("b", 2), ("c", 3)):
        Path(f"models/{name}.onnx").write_bytes(scaler(factor))
    np.save("x.npy", IMAGE)


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    token = {"PACKWELL_ADMIN_TOKEN": "secret"}
    with Server(tmp_path_factory.mktemp("cli") / "store", env=token) as server:
        yield token | {"PACKWELL_URL": server.url}


def test_every_flag_has_a_variable_and_is_in_the_manual():
    manual = "".join(
        (DOCS / f"{page}.md").read_text() for page in ("cli", "remote", "tenants", "versions")
    )
    for command in commands():
        for option in command.params:
            if isinstance(option, click.Option):
                flag = option.opts[0]
                variable = f"PACKWELL_(KEY_|USAGE_)?{flag[2:].upper().replace('-', '_')}\\b"
                assert re.search(variable, str(option.envvar)), flag
                assert re.search(f"{flag}[` \\]]", manual), flag


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "packwell", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "PACKWELL_MAX_QUEUE" in done.stdout
    assert not re.search(r"\b(numpy|fastapi|httpx)\b", done.stderr)


@pytest.mark.breadth
def test_demo():
    printed = packwell("demo", PACKWELL_TOKEN="meant for another server")
    assert [printed.count(word) for word in ("miss:", "hit:", "refused:")] == [1, 4, 2]
    stored, saved = re.search(
        r"hits 4, misses 2.* (\d+) bytes stored, (\d+) bytes", printed
    ).groups()
    assert int(saved) == 4 * int(stored)
    assert not Path("packwell-store").exists()


def test_push_and_infer(remote):
    onnx.save(
        onnx.load("models/a.onnx"), "split.onnx", save_as_external_data=True, size_threshold=0
    )
    assert "net version 1: 1 layers packed" in packwell("push", "net", "split.onnx", **remote)
    again = packwell("push", "net", "models/b.onnx", "--version", 4, "--json", **remote)
    assert (again["version"], again["cache"]["hits"]) == (4, 1)

    assert re.search(
        r"means +\[2, 3\] +float32 +3 +43", packwell("infer", "net", "x.npy", **remote)
    )
    outputs = packwell("infer", "net", "x.npy", "--json", **remote)["outputs"]
    assert outputs[0]["data"] == (2 * IMAGE).ravel().tolist()
    np.savez("named.npz", x=np.asfortranarray(IMAGE.astype(">f4")))
    packwell("infer", "net", "named.npz", "--version", 1, "-o", "y.npz", **remote)
    np.testing.assert_array_equal(np.load("y.npz")["scaled"], 2 * IMAGE)

    np.save("doubles.npy", IMAGE.astype(float))
    for arguments, words in (
        (("infer", "net", "doubles.npy"), "float64.*float32"),
        (("infer", "net", "x.npy", "-o", "y.npy"), "name a .npz file"),
        (("infer", "net", "split.onnx"), "not a whole .npy"),
        (("infer", "absent", "x.npy"), "absent"),
        (("push", "net", "x.npy"), "ONNX"),
        (("push", "net", "split.onnx", "--token", "wrong"), "token is not known"),
    ):
        assert re.search(f"^Error: .*{words}", packwell(*arguments, status=1, **remote))


def test_inspect():
    found = packwell("inspect", *sorted(Path("models").iterdir()), "--json")
    assert (found["bytes"], found["bytes_shared"]) == (3 * 36, 36)
    assert [file["first_difference"] for file in found["files"]] == [None, None, "w"]
    assert found["files"][0]["inputs"][0]["datatype"] == "FP32"
    assert "differs at   w" in packwell("inspect", "models/a.onnx", "models/c.onnx")

    odd = onnx.load("models/a.onnx")
    odd.graph.node[1].op_type = "Det\x1b[2J"
    onnx.save(odd, "odd.onnx")
    printed = packwell("inspect", "odd.onnx", status=1)
    assert re.search("unsupported .*Det", printed)
    assert "\x1b" not in printed


@pytest.fixture
def downloads(monkeypatch):
    """The sources that were looked up on the Hub, which has only a small BERT."""
    folder, asked = LocalFolder(bert_folder(Path("download")), "acme/net"), []
    monkeypatch.setattr(sources, "_download", lambda source: asked.append(source) or folder)
    return asked


def test_inspect_folders(downloads):
    bert_folder(Path("spam"), "SequenceClassification", ["ham", "spam"])
    bert_folder(Path("other"), seed=1)
    picture_folder(Path("colours"))
    text_folder(Path("export"))
    given = ["hf://acme/net", "spam", "other", "colours", "export", "export/model.onnx"]
    files = packwell("inspect", *given, "--json")["files"]
    base, spam, other, colours, export, plain = files
    assert [file["path"] for file in files] == given
    assert (base["family"], base["task"]["kind"]) == ("bert", "embedding")
    assert "attention_mask" in [tensor["name"] for tensor in base["inputs"]]
    assert spam["task"]["labels"] == ["ham", "spam"]
    assert 0 < base["bytes"] == base["bytes_shared"] == spam["bytes_shared"] < spam["bytes"]
    assert (base["first_difference"], other["bytes_shared"]) == (None, 0)
    assert "pooler.dense" in spam["first_difference"]
    assert colours["task"]["labels"] == ["red", "green", "blue"]
    assert (export["task"]["max_tokens"], plain["task"]) == (16, None)
    assert re.search(
        "task +sequence classification; labels: ham, spam", packwell("inspect", "spam")
    )


def test_inspect_folders_with_faults():
    write(bert_folder(Path("broken")), {"tokenizer.json": "{"})
    assert re.search("unsupported +cannot load the tok", packwell("inspect", "broken", status=1))
    text_folder(Path("export"), {"vocab.txt": None})
    assert re.search("only tensors .*no tokenizer", packwell("inspect", "export"))
    adapter_folder(Path("acme"))
    assert re.search("holds an adapter.*'encoder'", packwell("inspect", "acme", status=1))
    shard = "model-00001-of-00002-of-a-long-name.safetensors"
    write(Path("broken"), {"model.safetensors.index.json": {"weight_map": {"x": shard}}})
    Path("broken/model.safetensors").unlink()
    assert shard in packwell("inspect", "broken", status=1)


def test_a_trainers_output_points_to_its_checkpoints(remote):
    for step in (500, 1000):
        adapter_folder(Path(f"run/checkpoint-{step}"))
    for arguments in (["inspect"], ["push", "acme"], ["push", "acme", "--base", "net"]):
        printed = packwell(*arguments, "run", status=1, **remote)
        assert re.search("checkpoint-1000, checkpoint-500.*such as run/checkpoint-1000", printed)
    Path("run").rename("models/run")
    assert "such as models/run/checkpoint-1000" in packwell("pack", "--models", "models")


def test_push_looks_a_download_up_once_and_keeps_its_name(remote, downloads):
    assert "Task: embedding" in packwell("push", "hub", "hf://acme/net", **remote)
    assert downloads == ["hf://acme/net"]
    adapter_folder(Path("acme"), base="acme/other")
    assert "is acme/net" in packwell("push", "acme", "acme", "--base", "hub", status=1, **remote)


@pytest.mark.parametrize("flag", [("--labels", "x,y,z"), ("--problem-type", "regression")])
def test_options_for_a_head_are_never_ignored(remote, flag):
    Path("plain.onnx").write_bytes(Encoder().content)
    Encoder().adapter(Path("tenant"))
    write(Path("tenant"), {"config.json": {"id2label": dict(enumerate("xyz"))}})
    packwell("push", "encoder", "plain.onnx", **remote)
    packwell("push", "tenant", "tenant", **remote)  # What a trainer saved is no order.
    assert "only tensors" in packwell("push", "tenant", "tenant", *flag, status=1, **remote)
    whole = bert_folder(Path("whole"), "SequenceClassification", "abc")
    assert "is for an adapter" in packwell("push", "whole", whole, *flag, status=1, **remote)


def test_pack_and_look_after_a_store():
    assert "no store in" in packwell("cache", "list", status=1)
    assert "Packed for" in packwell("pack", "--models", "models")
    (listed,) = packwell("cache", "list", "--json")["caches"]
    assert [listed[key] for key in ("state", "hits", "misses", "entries")] == ["open", 1, 2, 2]

    Path("models/c.onnx").unlink()
    packed = packwell("pack", "--models", "models", "--target", "generic", "--json")
    assert [model["action"] for model in packed["models"] if model["name"] == "c"] == ["removed"]
    assert "generic" in packed["targets"]
    assert packwell("cache", "prune", "--json")["entries"] == 1
    assert re.search("default +hard", packwell("cache", "finalize", PACKWELL_KIND="hard"))
    assert "Error:" in packwell("cache", "finalize", "default", "--kind", "soft", status=1)
    assert "absent" in packwell("cache", "prune", "absent", status=1)


def test_verify_repairs_an_entry():
    packwell("pack", "--models", "models", "--store", "s", "--finalize", "hard")
    assert "No damage" in packwell("cache", "verify", PACKWELL_STORE="s")
    entry = next(path for path in Path("s/caches").rglob("*") if re.match(r"\w{60}", path.name))
    entry.unlink()
    (problem,) = packwell("cache", "verify", "--store", "s", "--json", status=1)["problems"]
    assert problem["repaired"]
    assert packwell("cache", "verify", "--store", "s", "--json") == {"problems": []}


@pytest.mark.parametrize("variable", ["PACKWELL_TOKEN", "PACKWELL_ADMIN_TOKEN"])
@pytest.mark.parametrize("value", ["", "\n"])
def test_an_empty_token_does_not_open_the_server(variable, value):
    assert f"{variable} is empty" in packwell("serve", "--port", 0, status=1, **{variable: value})
