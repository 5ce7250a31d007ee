"""Imports point one way."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support.paths import ROOT

ORDER = ["cli", "ray_serve", "server", "store", "graph", "operators", "cache"]
ALLOWED = {
    part: {*ORDER[place:], "errors", "locks", "progress"} for place, part in enumerate(ORDER)
} | {
    "errors": set(),
    "locks": set(),
    "progress": set(),
    "shared_table": {"locks"},
    "wire": {"wire", "errors", "locks"},
    "client": {"client", "wire", "errors"},
    "__main__": {"cli"},
    "kernels": {"kernels"},
}
ALLOWED["cli"] |= {"client", "wire"}
ALLOWED["server"] |= {"wire", "shared_table"}
ALLOWED["store"] |= {"wire", "shared_table"}
ALLOWED["graph"] |= {"kernels", "wire"}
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


def modules():
    return {
        ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for folder in ("kernels", "service")
        for path in (ROOT / folder).rglob("*.py")
    }


def dependencies():
    """What each module imports, if only for types or inside a function."""
    known = modules()
    return {
        module: {n if n in known else n.rpartition(".")[0] for n in imported(path)} & known.keys()
        for module, path in known.items()
        if module != "packwell"  # It only offers the others' names.
    }


def test_no_modules_import_one_another():
    graph = dependencies()
    assert {*TopologicalSorter(graph).static_order()} >= graph.keys()


def test_no_kernel_folders_import_one_another():
    graph = defaultdict(set)
    for module, needed in dependencies().items():
        if module.startswith("packwell_kernels."):
            graph[module.split(".")[1]] |= {n.split(".")[1] for n in needed} - {
                module.split(".")[1]
            }
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("codegen") < order.index("gemm") < order.index("conv")


def test_a_client_loads_neither_the_compiler_nor_the_server():
    script = "import sys, packwell; packwell.Client; print({'numba', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
