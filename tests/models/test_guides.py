"""The pages about models do what they say."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from packwell.formats.onnx.translations import TRANSLATIONS
from packwell.operators import find_target
from tests.graph.models import Net, noise
from tests.support import zoo
from tests.support.server import Server, clean_environment
from tests.test_docs import ROOT, blocks


@pytest.mark.breadth
def test_the_text_detection_guide(tmp_path):
    zoo.text_detector()  # leaves the wheel in the cache, where pip then finds it
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    picture = Image.new("RGB", (500, 300), "white")
    ImageDraw.Draw(picture).text((40, 50), "Packed once, shared by all", "black", font_size=32)
    picture.save(tmp_path / "picture.png")
    with Server(tmp_path / "store") as server:
        settings = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(zoo.CACHE), "no_proxy": "*"}
        environment = clean_environment(PACKWELL_URL=server.url, **settings)
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        script = blocks("docs/text-detection.md", "sh")
        subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, check=True)
    red, green, _ = np.asarray(Image.open(tmp_path / "result.png"), int).transpose(2, 0, 1)
    tinted = red - green > 50
    assert tinted[60:80, 50:380].mean() > 0.95
    assert not tinted[110:].any()


@pytest.mark.large
def test_the_guide_to_fine_tunes(tmp_path):
    pytest.importorskip("peft", reason="PEFT is missing: install the export extra")
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    with Server(tmp_path / "store") as server:
        environment = clean_environment(PACKWELL_URL=server.url)
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        script = blocks("docs/fine-tunes.md", "sh")
        printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment)
    text = blocks("docs/fine-tunes.md", "text")
    # The page gives a tenant's size for both widths of panel.
    shown = (text if find_target().lanes == 16 else text.replace("0.30 MiB", "0.29 MiB")).split()
    for actual, expected in zip(printed.decode().split()[-len(shown) :], shown, strict=True):
        if expected.endswith("%"):  # Training rounds differently on each CPU.
            assert abs(int(actual[:-1]) - int(expected[:-1])) < 25
        else:
            assert actual == expected


def test_the_readmes_tenants_are_the_guides():
    commands = blocks("docs/fine-tunes.md", "sh").splitlines()
    assert set(blocks("README.md", "bash").splitlines()) < set(commands)


def test_the_example_of_the_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    y = net.Conv(net.input(noise(1, 3, 4, 4), "input"), noise(8, 3, 1, 1))
    Path("net.onnx").write_bytes(net.file(y))
    exec(blocks("docs/models.md", "python"), names := {})
    assert names["outputs"][y].shape == (1, 8, 224, 224)


def test_the_reference_lists_every_operator():
    page = (ROOT / "docs/models.md").read_text()
    rows = re.findall(
        r"\| (.*) \|\n", page[page.index("| Layers |") : page.index("Any other standard")]
    )
    listed = [name for row in rows for name in row.split(" | ")[1].split(", ")]
    assert sorted(listed) == sorted(op.removeprefix("com.microsoft.") for op in TRANSLATIONS)
