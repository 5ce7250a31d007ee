"""The pages about models do what they say."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import packwell as pw
from packwell.formats.onnx.translations import TRANSLATIONS
from tests.graph.models import Net, noise
from tests.manual.pages import commands, run_python, run_shell, serving, shown
from tests.models.minilm_adapter import MINILM, minilm_adapter
from tests.support import zoo
from tests.support.paths import ROOT
from tests.support.server import Server


def answers(printed):
    """The bodies that curl printed, among the lines of other commands."""
    decoder, found, end = json.JSONDecoder(), [], 0
    while (start := printed.find('{"', end)) >= 0:
        body, end = decoder.raw_decode(printed, start)
        found.append(body)
    return found


@pytest.mark.breadth
def test_the_text_detection_guide(tmp_path):
    zoo.text_detector()  # leaves the wheel in the cache, where pip then finds it
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    picture = Image.new("RGB", (500, 300), "white")
    ImageDraw.Draw(picture).text((40, 50), "Packed once, shared by all", "black", font_size=32)
    picture.save(tmp_path / "picture.png")
    with Server(tmp_path / "store") as server:
        script = commands("docs/text-detection.md", "sh")
        run_shell(script, server, tmp_path, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(zoo.CACHE))
    red, green, _ = np.asarray(Image.open(tmp_path / "result.png"), int).transpose(2, 0, 1)
    tinted = red - green > 50
    assert tinted[60:80, 50:380].mean() > 0.95
    assert not tinted[110:].any()


@pytest.mark.large
def test_the_guide_to_fine_tunes(tmp_path):
    pytest.importorskip("peft", reason="PEFT is missing: install the export extra")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    guide = commands("docs/fine-tunes.md", "sh", "BASE=", "train_adapters", "curl", "ask_tenants")
    with Server(tmp_path / "store") as server:
        printed = run_shell(guide, server, tmp_path)
        run_shell(commands("docs/fine-tunes.md", "sh", "--precision"), server, tmp_path)
        assert [model["precision"] for model in server.client.models()] == ["int8"] * 4
    (answer,) = answers(printed)
    assert answer["data"][0]["label"] == "billing"
    after_curl, table = printed.rpartition("}")[2], shown("docs/fine-tunes.md", "text")
    for actual, expected in zip(after_curl.split(), table.split(), strict=True):
        if expected.endswith("%"):  # Training rounds differently on each CPU.
            assert abs(int(actual[:-1]) - int(expected[:-1])) < 25
        else:
            assert actual == expected


def test_the_readmes_tenants_are_the_guides():
    tenants = [line for line in shown("README.md", "bash").splitlines() if "billing" in line]
    assert tenants
    assert set(tenants) < set(shown("docs/fine-tunes.md", "sh").splitlines())


@pytest.mark.large
def test_the_readmes_first_screen(tmp_path):
    make = commands("README.md", "console")  # Its flags go to a server of this environment.
    (flags,) = re.fullmatch(r'make serve ARGS="(.*)"\n', make).groups()
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()  # The script already has this environment's commands.
    for seed, tenant in enumerate(["billing", "shipping", "login"]):
        minilm_adapter(tmp_path / "adapters" / tenant, seed)
    with Server(tmp_path / "store", *flags.split()) as server:
        printed = run_shell(commands("README.md", "bash"), server, tmp_path)
    mood, classified, embedded = answers(printed)
    assert f"`label` is `{mood['data'][0]['label']}`" in (ROOT / "README.md").read_text()
    vector = pw.Encoder(f"hf://{MINILM}").embed("A first sentence.")
    np.testing.assert_allclose(embedded["data"][0]["embedding"], vector, rtol=0, atol=1e-6)
    billing = pw.Encoder(f"hf://{MINILM}", adapter=tmp_path / "adapters/billing")
    (row,), expected = classified["data"], billing.classify("I was charged twice for one order")
    assert row["labels"] == ["other", "billing"]
    np.testing.assert_allclose(row["probs"], expected.probs, rtol=0, atol=1e-6)


@pytest.mark.large
def test_the_examples_of_the_routes_for_texts(tmp_path):
    adapter = minilm_adapter(tmp_path / "checkpoint-500")
    with serving(commands("docs/text-api.md", "sh", "packwell serve"), tmp_path) as server:
        run_shell(commands("docs/text-api.md", "sh", "packwell push"), server, tmp_path)
        names = run_python(commands("docs/text-api.md", "python"), server)
        names["client"].close()
    expected = pw.Encoder(f"hf://{MINILM}").embed(["A first sentence.", "Another."])
    np.testing.assert_allclose(names["vectors"], expected, rtol=0, atol=1e-6)
    acme = pw.Encoder(f"hf://{MINILM}", adapter=adapter, labels=["ham", "spam"])
    assert names["label"] == acme.classify("Win a prize!").label
    assert [rank.index for rank in names["ranks"]] == [1, 0]


@pytest.mark.large
def test_trying_a_precision_and_pushing_with_it(tmp_path):
    (tmp_path / "queries.txt").write_text("I was charged twice\nWhere is my parcel?\n")
    report = run_shell(commands("docs/cli.md", "sh", "--texts"), None, tmp_path)
    assert re.search(r"cosine.*(0\.99|1\.00)", report), report
    with Server(tmp_path / "store") as server:
        assert report in run_shell(commands("docs/precision.md", "sh"), server, tmp_path)
        assert server.client.model("minilm")["precision"] == "int8"


def test_the_example_of_the_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    y = net.Conv(net.input(noise(1, 3, 4, 4), "input"), noise(8, 3, 1, 1))
    Path("net.onnx").write_bytes(net.file(y))
    names = run_python(commands("docs/models.md", "python"))
    assert names["outputs"][y].shape == (1, 8, 224, 224)


def test_the_reference_lists_every_operator():
    page = (ROOT / "docs/models.md").read_text()
    rows = re.findall(
        r"\| (.*) \|\n", page[page.index("| Layers |") : page.index("Any other standard")]
    )
    listed = [name for row in rows for name in row.split(" | ")[1].split(", ")]
    assert sorted(listed) == sorted(op.removeprefix("com.microsoft.") for op in TRANSLATIONS)
