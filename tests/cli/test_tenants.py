"""The guides to tenants and to versions run as they are written, and so do their other commands."""

import csv
import json
import subprocess

import numpy as np
import pytest

from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.manual.pages import commands, run_shell, shown
from tests.server.samples import IMAGE, scaler
from tests.server.tenants.support import ADMIN, keyed_server, tenant
from tests.support.paths import DOCS


@pytest.fixture
def server(tmp_path):
    with keyed_server(tmp_path / "store") as running:
        yield running


@pytest.fixture
def shell(server, tmp_path):
    return lambda script, **more: run_shell(script, server, tmp_path, **ADMIN, **more)


def test_from_one_base_to_two_customers(server, shell, tmp_path):
    bert_folder(tmp_path / "base")
    for seed, name in enumerate(("acme", "globex")):
        adapter_folder(tmp_path / f"{name}-adapter", labels=2, seed=seed)
    script = commands(
        "docs/tenants.md", "sh", "keys create", "push acme.spam", "packwell list", "keys revoke"
    )
    # The guide's date must stay in the past.
    printed = shell(script.replace("2026-12-01", "2020-01-01"))
    assert shown("docs/tenants.md", "json").strip() in printed
    listed = printed[printed.index("MODEL ") :].splitlines()[1:-1]
    assert [line.split()[0] for line in listed] == ["acme.spam", "base"]
    (row,) = csv.DictReader((tmp_path / "usage.csv").read_text().splitlines())
    assert [row[field] for field in ("key", "model", "requests")] == ["acme", "acme.spam", "1"]
    assert [key["name"] for key in server.client.keys()] == ["acme"]  # noqa: SIM118
    period = commands("docs/tenants.md", "sh", "--until")
    assert "acme.spam" in shell(period.replace("2026-12", "2020-12").replace("2027-01", "2999-01"))
    assert "acme.spam" not in shell(period.replace("2026-12", "2020-12").replace("2027", "2021"))


def test_releasing_and_undoing(server, shell, tmp_path):
    for factor, name in enumerate(("first", "second", "third"), 2):
        (tmp_path / f"{name}.onnx").write_bytes(scaler(factor))
    np.save(tmp_path / "input.npy", IMAGE)
    printed = shell(commands("docs/versions.md", "sh"))
    assert "net version 1 answers calls" in printed
    assert "Version 1 still answers calls. To release this one: packwell promote net 3" in printed
    assert ["3", "promoted"] in [line.split()[:2] for line in printed.splitlines()]
    assert printed.endswith("Deleted versions of net: 1,2\n")
    assert (tmp_path / "pulled.onnx").read_bytes() == scaler(2)
    assert "`packwell promote net latest`" in (DOCS / "versions.md").read_text()
    assert json.loads(shell("packwell promote net latest --json"))["promoted"] is None
    assert json.loads(shell("packwell delete net --json")) == {"name": "net", "deleted": [3]}
    assert server.client.models() == []


def test_the_commands_on_keys(shell):
    script = """
        packwell keys create k --models 'a.*, b' --models c --max-bytes 2048 \\
            --expires 2999-01-01 --json
        packwell keys update k --push --requests-per-second 0.5 --unset expires --json
        packwell keys list
    """
    created, updated, _, row = shell(script, PACKWELL_MODELS="/models").splitlines()
    assert json.loads(created)["models"] == ["a.*", "b", "c"]
    assert "token" not in json.loads(updated)
    assert row.split() == ["k", "a.*,b,c", "yes", "-", "0.5/s", "2.0", "KiB", "-"]
    for refused in ("keys create k --models x", "keys create other", "promote k newest"):
        with pytest.raises(subprocess.CalledProcessError):
            shell(f"packwell {refused}", PACKWELL_MODELS="models")


def test_a_csv_keeps_names_as_text(server, shell):
    converted = ["-A1", "-2-3", "007", "1e5", "2027-01", "TRUE", "mar-1", "SEPT2"]
    plain = ["acme.net", "marketing-2", "e5"]
    with tenant(server, "-1", "*", push=True) as client:
        for name in converted + plain:
            client.push_model(name, scaler(2))
            client.infer(name, {"x": IMAGE})
    rows = list(csv.DictReader(shell("packwell usage --csv").splitlines()))
    assert {row["model"] for row in rows} == {*plain, *(f"'{name}" for name in converted)}
    assert {row["key"] for row in rows} == {"'-1"}
