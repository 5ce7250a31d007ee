"""docs/examples/piper_upsampling.py: from the checkout, and from packwell as users install it."""

import subprocess
import sys

import pytest

from tests.support import zoo
from tests.support.paths import ROOT
from tests.support.server import Server, clean_environment


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_example(python, packwell, folder):
    example, voice = ROOT / "docs" / "examples" / "piper_upsampling.py", zoo.piper_voice()
    with Server(folder / "store", command=packwell, cwd=folder) as server:
        printed = run(python, example, "--url", server.url, "--voice", voice, cwd=folder)
        assert server.metric("packwell_build_info", target="generic") == 0
    *layers, summary = [line.split() for line in printed.splitlines()]
    assert [words[1:3] for words in layers] == [["miss", "subconv2d"], ["hit", "subconv2d"]] * 3
    assert max(float(words[-1]) for words in layers) <= 1e-4
    assert summary[:4] == ["3", "misses,", "3", "hits,"]


@pytest.mark.breadth
def test_from_the_checkout(tmp_path):
    check_example(sys.executable, None, tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_from_an_installation(tmp_path, source):
    """Installs the last commit, not the working tree."""
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)
        (package,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, constraints = tmp_path / "venv/bin/python", ROOT / "constraints.txt"
    install = "-m", "pip", "install", "--no-compile", "--constraint", constraints
    run(python, *install, package, "onnxruntime", cwd=tmp_path)
    home = run(python, "-c", "import packwell; print(packwell.__file__)", cwd=tmp_path)
    assert home.startswith(str(tmp_path / "venv"))
    check_example(python, [tmp_path / "venv/bin/packwell"], tmp_path)
