"""The declared dependencies are complete, and packwell installs and serves with and without others.

The tests marked `soak` make virtual environments, and so need a package index.
"""

import ast
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import packwell as pw
from tests.support.paths import ROOT
from tests.support.server import Server, clean_environment

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [Requirement(line) for line in PROJECT["dependencies"]]
# Extras bring the first two, and pydantic fixes the version of its core.
UNDECLARED = {"opentelemetry", "ray", "pydantic_core", "packwell", "packwell_kernels"}
# The server reads files of the first, and names the second to uvicorn.
NOT_IMPORTED = {"fastapi-offline", "uvloop"}

CONFIG = """
platform: "onnxruntime_onnx"
max_batch_size: 32
input { name: "x" data_type: TYPE_FP32 dims: [ 200 ] }
output { name: "y" data_type: TYPE_FP32 dims: [ 10, 10 ] reshape { shape: [ 100 ] } }
instance_group { count: 2 kind: KIND_CPU }
"""


def run(*command):
    environment = clean_environment(PYTHONPATH="", no_proxy="127.0.0.1")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository whose one commit holds the working tree's packages."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("service", "kernels"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--message", "Hold the source")
    return folder


@pytest.fixture(scope="module")
def git_url(source):
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def wheel(git_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, git_url)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture
def install(tmp_path):
    """A function that installs into a new environment, checks it, and returns its interpreter."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"

    def install(*requirements):
        run(python, "-m", "pip", "install", "--no-compile", *requirements)
        run(python, "-m", "pip", "check")
        return python

    yield install
    shutil.rmtree(tmp_path / "venv")  # It takes up to a gigabyte.


def write_model_folder(folder):
    """Write a product with whole numbers as `net/1/model.onnx`, with a config.pbtxt."""
    weights = np.random.default_rng(0).integers(-3, 4, (200, 100)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["y"], "/dense/MatMul")],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 200])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 100])],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)])
    (folder / "net/1").mkdir(parents=True)
    (folder / "net/1/model.onnx").write_bytes(model.SerializeToString())
    (folder / "net/config.pbtxt").write_text(CONFIG)


def check_it_serves(python, folder, *, triton_python):
    """Serve and use the model folder with `python`, and call it over gRPC with `triton_python`."""
    write_model_folder(folder / "models")
    model, scripts = folder / "models/net/1/model.onnx", Path(__file__).parent
    flags = ["--models", folder / "models", "--grpc-port", 0]
    command = [python, "-P", "-m", "packwell"]
    with Server(folder / "store", *flags, command=command, env={"PYTHONPATH": ""}) as server:
        run(python, scripts / "use_installation.py", server.url, model, folder)
        run(triton_python, scripts / "use_tritonclient.py", server.url, server.grpc, model)


def imported_packages():
    for path in (*ROOT.glob("service/**/*.py"), *ROOT.glob("kernels/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_the_package_and_its_metadata_state_one_version():
    assert pw.__version__ == PROJECT["version"]


def test_the_packages_that_are_imported_are_those_that_are_declared():
    providers = packages_distributions() | {"google": ["protobuf"]}
    packages = set(imported_packages()) - UNDECLARED - sys.stdlib_module_names
    imported = {canonicalize_name(name) for package in packages for name in providers[package]}
    declared = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS}
    assert imported == declared - NOT_IMPORTED


@pytest.mark.soak
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_it_installs_beside_tritonclient_and_transformers(request, origin, install, tmp_path):
    python = install(request.getfixturevalue(origin), "tritonclient[all]", "transformers")
    run(python, "-c", "import transformers, tritonclient.grpc, packwell.wire.triton.grpc_service")
    check_it_serves(python, tmp_path, triton_python=python)


@pytest.mark.soak
def test_it_serves_grpc_without_tritonclient_or_grpcio(wheel, install, tmp_path):
    python = install(wheel)
    installed = run(python, "-m", "pip", "freeze")
    assert "tritonclient" not in installed and "grpcio" not in installed
    check_it_serves(python, tmp_path, triton_python=sys.executable)


@pytest.mark.soak
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="older wheels need Python 3.11")
def test_it_works_at_its_lower_bounds(wheel, install, tmp_path):
    pins = []
    for requirement in REQUIREMENTS:
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        pins.append(f"{requirement.name}=={lowest}")
    check_it_serves(install(wheel, *pins), tmp_path, triton_python=sys.executable)
