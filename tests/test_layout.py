"""Imports point one way, and no folder or class outgrows one job."""

import ast
import subprocess
import sys
from collections import Counter, defaultdict
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.support.paths import ROOT

# Each may import those that follow it.
LAYERS = ["cli", "ray_serve", "server", "store", "tasks", "models", "formats", "graph"]
LAYERS += ["operators", "cache"]
UTILITIES = {"errors", "locks", "lru_cache", "progress", "shared_table"}
ALLOWED = {layer: {*LAYERS[place:], *UTILITIES} for place, layer in enumerate(LAYERS)}
ALLOWED |= {utility: {"locks"} - {utility} for utility in UTILITIES}
ALLOWED |= {
    "wire": {"wire", "errors", "locks"},
    "client": {"client", "formats", "wire", "errors"},
    "__main__": {"cli"},
    "kernels": {"kernels"},
}
ALLOWED["cli"] |= {"client"}
for layer in ("cli", "server", "store", "tasks", "formats"):
    ALLOWED[layer] |= {"wire"}
for layer in ("models", "formats", "graph", "operators"):
    ALLOWED[layer] |= {"kernels"}

MOST_MODULES, MOST_PUBLIC_METHODS = 16, 20


@cache
def modules():
    """Maps each module of the source, a package's `__init__` under its name, to its syntax."""
    found = {}
    for folder in (ROOT / "kernels", ROOT / "service"):
        for path in folder.rglob("*.py"):
            name = ".".join(path.relative_to(folder).with_suffix("").parts)
            found[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    return found


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@cache
def dependencies():
    """Maps each module to those that it imports, if only for types or inside a function."""
    known = modules()
    return {
        module: {n if n in known else n.rpartition(".")[0] for n in imported_names(tree)}
        & known.keys() - {"packwell"}
        for module, tree in known.items()
        if module != "packwell"  # It only offers the others' names.
    }


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def imports_from(source, target):
    """Returns the modules within `target` that those within `source` import."""
    importers = [module for module in dependencies() if within(module, source)]
    assert importers
    return {other for each in importers for other in dependencies()[each] if within(other, target)}


def layer_of(module):
    return "kernels" if within(module, "packwell_kernels") else module.split(".")[1]


def test_layers_import_only_those_below():
    for module, needed in dependencies().items():
        assert set(map(layer_of, needed)) <= ALLOWED[layer_of(module)], module


def test_no_modules_import_one_another():
    assert set(TopologicalSorter(dependencies()).static_order()) >= dependencies().keys()


def test_no_members_of_a_folder_import_one_another():
    """Its subfolders count as one member each, so this holds for folders at every depth."""
    members = defaultdict(set)
    for module, needed in dependencies().items():
        for other in needed:
            pairs = zip(module.split("."), other.split("."), strict=False)
            depth = next((n for n, (one, two) in enumerate(pairs) if one != two), None)
            if depth is not None:
                importer, imported = (tuple(m.split(".")[: depth + 1]) for m in (module, other))
                members[importer].add(imported)
    order = list(TopologicalSorter(members).static_order())
    assert ("packwell", "store", "registry") in order


@pytest.mark.parametrize("source", ["packwell.formats", "packwell.graph.passes"])
def test_importers_and_passes_keep_out_of_lowering(source):
    assert not imports_from(source, "packwell.graph.lowering")
    assert not imports_from(source, "packwell.graph.plan")


def test_only_its_own_folder_imports_onnx():
    users = [
        m for m, tree in modules().items() if any(within(n, "onnx") for n in imported_names(tree))
    ]
    assert users
    assert all(within(module, "packwell.formats.onnx") for module in users)


def test_the_server_takes_only_what_the_store_offers():
    assert imports_from("packwell.server", "packwell.store") == {"packwell.store"}
    for module, tree in modules().items():
        if not within(module, "packwell.store"):
            attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            assert "registrar" not in attributes, module


def test_a_client_loads_neither_the_compiler_nor_the_server():
    script = "import sys, packwell; packwell.Client; print({'numba', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("top", ["kernels", "service", "tests", "benchmarks"])
def test_no_folder_has_too_many_modules(top):
    ((folder, count),) = Counter(path.parent for path in (ROOT / top).rglob("*.py")).most_common(1)
    assert count <= MOST_MODULES, folder


def test_no_class_has_too_many_public_methods():
    """The client has one for each route."""
    classes = [
        n for tree in modules().values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)
    ]
    for node in classes:
        methods = [m for m in node.body if isinstance(m, ast.FunctionDef | ast.AsyncFunctionDef)]
        public = {method.name for method in methods if not method.name.startswith("_")}
        assert len(public) <= MOST_PUBLIC_METHODS or node.name == "Client", node.name
