"""The README's and the operator reference's examples run, and the manual's links lead somewhere."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from packwell.operators import OPERATORS
from tests.support.paths import ROOT
from tests.support.server import Server, clean_environment


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return "\n".join(found)


def run_shell(script, server, folder, **variables):
    """Runs a page's commands in `folder` against `server`, and returns what they printed."""
    script = script.replace("localhost:8080", f"127.0.0.1:{server.port}")
    environment = clean_environment(PACKWELL_URL=server.url, no_proxy="127.0.0.1", **variables)
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=environment, text=True)


@pytest.mark.parametrize("page", ["README.md", "docs/operators.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = blocks(page, "python")
    assert "assert" in code
    for _ in range(2):  # The second run finds what the first has left.
        exec(code, {})


def test_every_operator_has_an_example():
    code = blocks("docs/operators.md", "python")
    assert all(f"pw.{operator.__name__}(" in code for operator in OPERATORS.values())


def test_the_curl_calls_of_the_readme(tmp_path):
    with Server(tmp_path) as server:
        printed = run_shell(blocks("README.md", "sh"), server, tmp_path)
    (output,) = json.loads(printed[printed.index('{"outputs"') :])["outputs"]
    assert f"`{[int(value) for value in output['data']]}`" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}, link


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    roots = [ROOT, ROOT / "service", ROOT / "service/packwell", ROOT / "kernels/packwell_kernels"]
    for name in re.findall(r"`([\w/]+/\w+\.py)`", page.read_text()):
        assert any((root / name).exists() for root in roots), name
