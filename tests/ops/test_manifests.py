"""The Kubernetes and KServe manifests: their schemas, and the commands that they would run."""

import ast
import json
import re
import socket
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import yaml

from packwell.server import Settings
from packwell.store import pack
from tests.manual.pages import shown
from tests.ops.support import program, run, shell_environment
from tests.server.grpc.support import client_of
from tests.server.samples import IMAGE, scaler
from tests.support import zoo
from tests.support.paths import ROOT
from tests.support.server import Server

DEPLOY = ROOT / "deploy"
KUBERNETES_VERSIONS = ("1.25", "1.37")
KSERVE_VERSION = "0.21.0"


def manifest(path):
    return yaml.safe_load((DEPLOY / path).read_text())


POD = manifest("kubernetes/base/deployment.yaml")["spec"]["template"]
RUNTIME = manifest("kserve/serving-runtime.yaml")
SERVICE = manifest("kserve/inference-service.yaml")
GRPC_SERVICE = manifest("kserve/grpc/inference-service.yaml")


def relocated(container, root):
    """The container as a test can run it: its absolute paths lie under `root`."""
    text = re.sub("/(opt|mnt|var)/", rf"{root}/\1/", json.dumps(container))
    container = json.loads(text.replace("{{.Name}}", SERVICE["metadata"]["name"]))
    env = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    ports = container.get("ports") or GRPC_SERVICE["spec"]["predictor"]["model"]["ports"]
    assert int(env["PACKWELL_GRPC_PORT"]) == ports[-1]["containerPort"]
    return container, env | {"PACKWELL_GRPC_PORT": "0"}


def assert_healthy(server, container):
    probes = [probe for name, probe in container.items() if name.endswith("Probe")]
    assert probes
    for probe in probes:
        assert server.http.get(probe["httpGet"]["path"]).status_code == 200
    np.testing.assert_array_equal(server.client.infer("net", IMAGE)["scaled"], 2 * IMAGE)
    with client_of(server) as client:
        assert client.is_server_ready()


@pytest.mark.breadth
def test_the_deployments_settings_serve_a_packed_store_and_pass_its_probes(tmp_path):
    container, env = relocated(POD["spec"]["containers"][0], tmp_path)
    (tmp_path / "net.onnx").write_bytes(scaler(2))
    pack(env["PACKWELL_STORE"], tmp_path, finalize="hard")
    delay = int(env.pop("PACKWELL_SHUTDOWN_DELAY"))
    assert POD["spec"]["terminationGracePeriodSeconds"] > delay + Settings.drain_timeout
    with Server(env["PACKWELL_STORE"], env=env | {"PACKWELL_TOKEN": "t"}) as server:
        assert_healthy(server, container)
        assert server.metric("packwell_cache_rebuilt_total") == 0
    assert (tmp_path / "var/lib/packwell/scratch").is_dir()


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("exported.onnx", []),
        pytest.param("3/model.onnx", [], marks=pytest.mark.cluster),
        pytest.param("net/1/model.onnx", ["--models", "mnt/models"], marks=pytest.mark.cluster),
    ],
)
def test_the_runtime_serves_a_model_under_the_name_of_its_service(tmp_path, file, arguments):
    container, env = relocated(RUNTIME["spec"]["containers"][0], tmp_path)
    path = tmp_path / "mnt/models" / file
    path.parent.mkdir(parents=True)
    path.write_bytes(scaler(2))
    # Server puts `serve` before its flags, where the runtime's script has its own.
    command = [*container["command"][:2], f"shift\n{container['command'][2]}", "packwell"]
    env |= {"PACKWELL_SHUTDOWN_DELAY": "0", "PATH": shell_environment()["PATH"]}
    with Server(tmp_path / "store", *arguments, env=env, command=command, cwd=tmp_path) as server:
        assert_healthy(server, container)
        assert [model["name"] for model in server.client.models()] == ["net"]


def test_the_manifests_name_only_settings_that_exist():
    files = [*DEPLOY.rglob("*.yaml"), *ROOT.glob("docker/compose*.yaml")]
    assert all(isinstance(yaml.safe_load(file.read_text()), dict) for file in files)
    named = {name for file in files for name in re.findall(r"PACKWELL_(\w+)", file.read_text())}
    assert {name.lower() for name in named} <= Settings.__dataclass_fields__.keys()


def kustomize(folder):
    kubectl = program("kubectl", "kubernetes-client")
    # Some builds of kubectl ask a server for its version first. This one refuses at once.
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{nobody.getsockname()[1]}"
        env = shell_environment(KUBECONFIG="/dev/null", KUBERNETES_MASTER=server)
        output = run(kubectl, "kustomize", folder, env=env)
    return {each["kind"]: each for each in yaml.safe_load_all(output)}


def assert_valid(resource):
    schemas = pytest.importorskip("kubernetes_validate", reason="install the cluster extra")
    for version in KUBERNETES_VERSIONS:
        schemas.validate(resource, version, strict=True)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("folder", "image"),
    [
        (DEPLOY / "kubernetes/base", "my-models:v1"),
        (DEPLOY / "kubernetes/volume", "packwell:0.3.0"),
        (DEPLOY / "kubernetes/remote", "packwell:0.3.0"),
        (None, "registry.example.com/my-models:v1"),
    ],
)
def test_kustomize_builds_valid_resources_that_find_each_other(folder, image, tmp_path):
    if folder is None:  # The manual's own overlay.
        folder = tmp_path / "production"
        folder.mkdir()
        (tmp_path / "deploy").symlink_to(DEPLOY)
        (folder / "kustomization.yaml").write_text(shown("docs/kubernetes.md", "yaml"))
    resources = kustomize(folder)
    for resource in resources.values():
        assert_valid(resource)

    deployment, service = resources["Deployment"], resources["Service"]["spec"]
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["image"] == image
    assert service["selector"] == pod["metadata"]["labels"]
    assert resources["PodDisruptionBudget"]["spec"]["selector"] == deployment["spec"]["selector"]
    assert [p["targetPort"] for p in service["ports"]] == [p["name"] for p in container["ports"]]
    target = resources["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == deployment["metadata"]["name"]
    mounted = {mount["name"] for mount in container["volumeMounts"]}
    assert mounted == {volume["name"] for volume in pod["spec"]["volumes"]}


@pytest.mark.cluster
def test_the_remote_overlays_settings_take_a_push_and_pass_its_probes(tmp_path):
    pod = kustomize(DEPLOY / "kubernetes/remote")["Deployment"]["spec"]["template"]
    container, env = relocated(pod["spec"]["containers"][0], tmp_path)
    env |= {"PACKWELL_REMOTE": (tmp_path / "bucket").as_uri(), "PACKWELL_ADMIN_TOKEN": "t"}
    with Server(env["PACKWELL_STORE"], env=env | {"PACKWELL_SHUTDOWN_DELAY": "0"}) as server:
        server.client.push_model("net", scaler(2))
        assert_healthy(server, container)


@pytest.fixture(scope="module")
def kserve_fields():
    """Each KServe type's fields and their types, from the SDK generated from its OpenAPI schema.

    The wheel is read and not installed, because its requirements would displace ours.
    """

    def download(path):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", path.parent]
        if subprocess.run([*command, f"kserve=={KSERVE_VERSION}"], capture_output=True).returncode:
            pytest.skip("cannot download the kserve package")

    types = {}
    with zipfile.ZipFile(zoo.cached(f"kserve-{KSERVE_VERSION}-py3-none-any.whl", download)) as file:
        for name in filter(re.compile(r"kserve/models/v1\w+\.py").fullmatch, file.namelist()):
            source = file.read(name).decode()
            tables = re.findall(r"(?:openapi_types|attribute_map) = (\{.*?\})", source, re.DOTALL)
            kinds, keys = map(ast.literal_eval, tables)
            types[re.search(r"^class (\w+)", source, re.M)[1]] = {keys[k]: kinds[k] for k in kinds}
    return types


def assert_is(value, kind, types):
    if kind in types:
        assert value.keys() <= types[kind].keys(), f"not fields of {kind}"
        for key, part in value.items():
            assert_is(part, types[kind][key], types)
    elif inner := re.fullmatch(r"list\[(.+)\]|dict\(str, (.+)\)", kind):
        assert isinstance(value, list if inner[1] else dict)
        for part in value if inner[1] else value.values():
            assert_is(part, inner[1] or inner[2], types)
    elif kind == "V1ContainerPort":
        assert_is({"name": "any", "ports": [value]}, "V1Container", types)
    elif kind in ("V1ObjectMeta", "V1Container", "V1Volume"):  # Kubernetes's own.
        places = {"V1Container": {"containers": [value]}, "V1Volume": {"volumes": [value]}}
        metadata = value if kind == "V1ObjectMeta" else {}
        spec = {"containers": []} | places.get(kind, {})
        assert_valid({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    else:
        assert type(value).__name__ == kind


@pytest.mark.cluster
@pytest.mark.parametrize(
    "resource", [RUNTIME, SERVICE, GRPC_SERVICE], ids=["runtime", "http", "grpc"]
)
def test_the_kserve_resources_fit_their_schemas(resource, kserve_fields):
    kind = resource["apiVersion"].split("/")[1].capitalize() + resource["kind"]
    assert_is(resource, kind, kserve_fields)
    with pytest.raises(AssertionError, match="not fields"):
        assert_is(resource | {"spec": {"mistyped": 1}}, kind, kserve_fields)
