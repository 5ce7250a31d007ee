"""A push adds a version, a release can be undone, and what was pushed comes back."""

import json
import shutil
import subprocess
import sys

import pytest

import packwell as pw
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.server.samples import IMAGE, assert_refused, create_upsampler, scaler
from tests.server.tenants.support import ADMIN, bearer
from tests.store.repositories import answer
from tests.support.encoder import Encoder
from tests.support.server import Server
from tests.tasks.folders import text_folder

HEADERS = bearer(ADMIN["PACKWELL_ADMIN_TOKEN"])


def factor(client, name, version=None):
    return client.infer(name, {"x": IMAGE}, version=version)["scaled"].flat[1]


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_push_adds_unless_the_highest_is_the_same(server, name, tmp_path):
    push = server.client.push_model
    assert [push(name, scaler(n))["version"] for n in (2, 2, 3, 3, 2)] == [1, 1, 2, 2, 3]
    assert push(name, scaler(2), precision="bf16")["version"] == 4
    assert push(name, scaler(2), precision="bf16", version="next")["version"] == 5
    assert push(name, scaler(7), version=1)["versions"] == [1, 2, 3, 4, 5]
    plain = server.http.put(f"/api/v1/models/{name}", content=scaler(9), headers=HEADERS)
    assert (plain.status_code, plain.json()["version"]) == (200, 5)
    with pytest.raises(pw.AlreadyExists):
        push(name, scaler(4), create_only=True)
    assert [factor(server.client, name, n) for n in (1, 2, None)] == [7, 3, 9]


def test_an_adapter_s_base_and_options_count(server, name, tmp_path):
    adapter = adapter_folder(tmp_path / "adapter", base=name)
    base = bert_folder(tmp_path / "base")
    server.client.push_model(name, base)

    def push(**options):
        model = server.client.push_adapter(f"{name}.tuned", adapter, **options)
        return model["version"], model["adapter"]["base_version"]

    assert [push(), push(), push(labels=list("abc")), push(labels=list("abc"))] == [
        *[(1, 1)] * 2,
        *[(2, 1)] * 2,
    ]
    server.client.push_model(name, base, version="next")
    assert push(labels=list("abc")) == (3, 2)
    server.client.promote(name, 1)
    assert push(labels=list("abc")) == (4, 1)


def test_a_default_holds_in_every_worker_and_outlasts_pushes_and_restarts(tmp_path):
    with Server(tmp_path, "--workers", 2) as server:
        for n in (2, 3):
            server.client.push_model("net", scaler(n))
        assert server.client.rollback("net")["promoted"] == 1
        pushed = server.client.push_model("net", scaler(4))
        assert (pushed["version"], pushed["promoted"]) == (3, 1)
        for _ in range(10):
            with pw.Client(server.url) as client:
                assert factor(client, "net") == 2
        assert server.client.model("net")["version"] == server.client.models()[0]["version"] == 1
        assert_refused(server.http.delete("/api/v1/models/net?version=1"), 409, "promote another")
        server.kill()
        server.start()
        assert (answer(server, "net"), answer(server, "net", 3)) == (2, 4)
        assert server.client.promote("net", "latest")["version"] == 3
        server.client.push_model("net", scaler(5))
        assert answer(server, "net") == 5


def test_wrong_promotions(server, name):
    server.client.push_model(name, scaler(2))
    create_upsampler(server.client, f"{name}.op")

    def promote(model, body):
        return server.http.put(f"/api/v1/models/{model}/default", json=body, headers=HEADERS)

    assert_refused(promote(name, {"version": 2}), 404, "it has 1")
    assert_refused(promote(name, {}), 400, "version is missing")
    assert_refused(promote(name, {"version": 0}), 400, "version")
    for other in ("absent", f"{name}.op"):
        for version in (1, None):
            assert_refused(promote(other, {"version": version}), 404, "no model named")
    with pytest.raises(pw.InvalidState, match="no version that answered before 1"):
        server.client.rollback(name)
    with pytest.raises(pw.InvalidParameter, match="not both"):
        server.client.delete_model(name, 1, keep=1)


def test_pull_gives_back_what_was_pushed(server, name, tmp_path):
    client = server.client
    folders = [bert_folder(tmp_path / "bert"), text_folder(tmp_path / "export")]
    for number, folder in enumerate(folders):
        client.push_model(f"{name}.{number}", folder)
        client.pull_model(f"{name}.{number}", tmp_path / f"pulled-{number}")
        assert files_in(tmp_path / f"pulled-{number}") == files_in(folder)

    client.push_model(f"{name}.2", Encoder().content)
    Encoder().adapter(tmp_path / "on-export")
    adapters = {
        f"{name}.0": adapter_folder(tmp_path / "on-bert"),
        f"{name}.2": tmp_path / "on-export",
    }
    for base, adapter in adapters.items():
        config = adapter / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()), indent=7) + "\r\n")
        shutil.copy(folders[0] / "vocab.txt", adapter)
        client.push_adapter(name, adapter, base=base)
        (pulled := tmp_path / f"from-{base}").mkdir()
        client.pull_model(name, pulled)
        assert files_in(pulled) == files_in(adapter)
        assert (
            client.push_adapter(name, pulled, base=base)["version"] == client.model(name)["version"]
        )

    for content in (scaler(2), scaler(3)):
        client.push_model(f"{name}.file", content)
    client.promote(f"{name}.file", 1)
    for version, content in ((None, scaler(2)), (2, scaler(3))):
        path = tmp_path / f"{version}.onnx"
        pulled = client.pull_model(f"{name}.file", path, version=version)
        assert (path.read_bytes(), pulled["version"]) == (content, version or 1)


def test_a_pull_overwrites_nothing_and_leaves_nothing_if_it_fails(server, name, tmp_path):
    server.client.push_model(name, Encoder(width=48).content)
    (tmp_path / "taken").write_text("mine")
    for path in (tmp_path / "taken", tmp_path):
        with pytest.raises(pw.AlreadyExists):
            server.client.pull_model(name, path)
    with pytest.raises(pw.NotFound, match="no version 2"):
        server.client.pull_model(name, tmp_path / "new", version=2)
    largest = max((server.store / "sources").iterdir(), key=lambda path: path.stat().st_size)
    sound = largest.read_bytes()
    largest.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(pw.InvalidState, match="damaged"):
        server.client.pull_model(name, tmp_path / "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert server.client.push_model(name, Encoder(width=48).content)["version"] == 1
    assert largest.read_bytes() == sound


def test_changes_are_logged_at_every_level():
    code = "from packwell.server import logs; logs.configure('error'); logs.record_change(by='a')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert json.loads(done.stderr)["by"] == "a"
