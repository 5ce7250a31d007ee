"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = ["cli", "ray_serve", "server", "store", "graph", "operators", "cache"]
ALLOWED = {part: {*ORDER[place:], "errors"} for place, part in enumerate(ORDER)} | {
    "errors": set(),
    "wire": {"wire", "errors"},
    "client": {"client", "wire", "errors"},
    "__main__": {"cli"},
    "kernels": {"kernels"},
}
ALLOWED["cli"] |= {"client", "wire"}
ALLOWED["server"] |= {"wire"}
ALLOWED["graph"] |= {"kernels"}
ALLOWED["operators"] |= {"kernels"}


def part_of(module):
    package, *inner = module.split(".")
    if package == "packwell_kernels":
        return "kernels"
    return inner[0] if package == "packwell" and inner and inner[0] in ALLOWED else None


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ["kernels", "service"])
def test_direction(folder):
    sources = set((ROOT / folder).rglob("*.py")) - {ROOT / "service/packwell/__init__.py"}
    assert len(sources) > 10
    for path in sources:
        part = part_of(".".join(path.relative_to(ROOT / folder).with_suffix("").parts))
        assert {*map(part_of, imported(path))} - {None} <= ALLOWED[part], path


def test_a_client_loads_neither_the_compiler_nor_the_server():
    script = "import sys, packwell; packwell.Client; print({'numba', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
