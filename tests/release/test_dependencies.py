"""The declared dependencies are complete, work at their lower bounds, and suit Triton's client."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import packwell as pw
from tests.support.paths import ROOT
from tests.support.server import Server, clean_environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Extras bring the first two, and pydantic fixes the version of its core.
UNDECLARED = {"opentelemetry", "ray", "pydantic_core", "packwell", "packwell_kernels"}


def run(*command):
    environment = clean_environment(PYTHONPATH="", no_proxy="127.0.0.1")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def install(folder, *requirements):
    """Install a copy of the working tree in a new environment, and return its interpreter."""
    for name in ("service", "kernels"):
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    run(sys.executable, "-m", "venv", folder / "venv")
    python = folder / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", folder / "source", *requirements)
    return python


def use(python, folder):
    command, script = [python, "-m", "packwell"], Path(__file__).with_name("use_installation.py")
    with Server(
        folder / "store", "--grpc-port", 0, command=command, env={"PYTHONPATH": ""}
    ) as server:
        run(python, script, server.url, server.grpc, folder)


def imported_packages():
    for path in (*ROOT.glob("service/**/*.py"), *ROOT.glob("kernels/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_the_package_and_its_metadata_state_one_version():
    assert pw.__version__ == PROJECT["version"]


def test_every_package_that_is_imported_is_declared():
    declared = {canonicalize_name(Requirement(each).name) for each in PROJECT["dependencies"]}
    providers = packages_distributions()
    for package in set(imported_packages()) - UNDECLARED - sys.stdlib_module_names:
        names = {"protobuf"} if package == "google" else providers[package]
        assert declared.intersection(map(canonicalize_name, names)), package


@pytest.mark.soak
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="older wheels need Python 3.11")
def test_it_works_at_its_lower_bounds(tmp_path):
    assert all(re.fullmatch(r"[\w-]+>=[\d.]+", each) for each in PROJECT["dependencies"])
    python = install(tmp_path, *(each.replace(">=", "==") for each in PROJECT["dependencies"]))
    run(python, "-m", "pip", "check")
    use(python, tmp_path)


@pytest.mark.soak
def test_the_grpc_client_of_triton_can_be_added_to_the_latest_versions(tmp_path):
    python = install(tmp_path)
    run(python, "-m", "pip", "install", "--no-compile", "tritonclient[grpc]")
    run(python, "-m", "pip", "check")
    use(python, tmp_path)
