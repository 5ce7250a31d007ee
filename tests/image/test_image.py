"""Builds the Dockerfiles, and uses their images with a read-only root file system."""

import json
import shutil
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import packwell as pw
from packwell.formats.huggingface.sources import open_folder
from packwell.operators import target_name
from packwell.server.console import FOLDER
from tests.image.engines import REPOSITORY, choose_engine
from tests.models.minilm_adapter import MINILM
from tests.store.samples import Network, Upsampler
from tests.support.server import wait_until

pytestmark = pytest.mark.image

IMAGE = "packwell-test"
BAKED = "packwell-test-baked"
TEXTS = "packwell-test-texts"
COUNT_COMPILES = """PACKWELL_TARGET={target} python - <<END
import numpy as np
from packwell.store import Store
from packwell_kernels.codegen.code_cache import compile_listeners

compile_listeners.append((calls := []).append)
with Store("/opt/packwell-store", read_only=True) as store:
    store.get("net1").runner.run(dict(x=np.ones((2, 128, 5, 7), np.float32)))
print(len(calls))
END"""
EMBED = """PACKWELL_HOST=127.0.0.1 packwell serve >&2 &
python - <<END
import json, socket, time
import packwell as pw

client, deadline = pw.Client("http://127.0.0.1:8080"), time.monotonic() + 120
while not client.ready() and time.monotonic() < deadline:
    time.sleep(0.1)
interfaces = [name for _, name in socket.if_nameindex()]
print(json.dumps([interfaces, client.embed("encoder", "TEXT").tolist()]))
END
kill $! && wait $!"""
TOKEN = {"PACKWELL_ADMIN_TOKEN": "for-this-test"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    engine = choose_engine()(tmp_path_factory.mktemp("image"))
    try:
        engine.build_packwell(IMAGE)
        yield engine
    finally:
        engine.close()


@contextmanager
def serving(engine, tag, environment):
    container = engine.start(tag, {**TOKEN, **environment})
    headers = {"Authorization": f"Bearer {TOKEN['PACKWELL_ADMIN_TOKEN']}"}

    def ready():
        assert container.process.poll() is None, "the container has ended"
        with suppress(httpx.TransportError):
            return http.get("/v2/health/ready").is_success

    try:
        with httpx.Client(
            base_url=container.url, headers=headers, timeout=120, trust_env=False
        ) as http:
            wait_until(ready, "readiness")
            container.execute(engine.config(tag)["Healthcheck"]["Test"][1:])
            yield http
    finally:
        status = container.stop()
    assert status == 0


def total(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    values = [sample.value for each in families for sample in each.samples if sample.name == name]
    assert values
    return sum(values)


def test_the_image_is_slim_and_not_root(engine):
    config = engine.config(IMAGE)
    assert "/var/lib/packwell" in config["Volumes"]
    assert engine.shell(IMAGE, "id -u") == "10001"
    assert engine.shell(IMAGE, "for c in cc gcc g++ clang make; do command -v $c; done; true") == ""
    packages = engine.shell(IMAGE, "ls /opt/packwell/lib/python3*/site-packages").split()
    assert "numba" in packages
    assert not {"onnxruntime", "openvino", "ai_edge_litert", "pytest", "pip"} & set(packages)
    print("MiB:", engine.shell(IMAGE, "du -smx /opt/packwell / --count-links 2>/dev/null; true"))


def test_the_health_check_fails_without_a_server(engine):
    check = " ".join(engine.config(IMAGE)["Healthcheck"]["Test"][1:])
    # Port 0 is one that nothing can listen on.
    assert engine.shell(IMAGE, f"PACKWELL_PORT=0 {check} 2>/dev/null; echo $?") == "1"


def test_it_serves_stops_cleanly_and_keeps_its_store_on_another_cpu(engine):
    samples = {"up": Upsampler(1), "net": Network(1)}
    with serving(engine, IMAGE, {}) as http:
        for name, sample in samples.items():
            assert sample.send(http, name).status_code == 201
            sample.answered(http, name)
    with serving(engine, IMAGE, {"PACKWELL_TARGET": "generic", "PACKWELL_WORKERS": 2}) as http:
        for name, sample in samples.items():
            sample.answered(http, name)
        assert total(http, "packwell_cache_misses_total") == 3
        assert all(
            http.get(f"/console/{p.relative_to(FOLDER)}").is_success for p in FOLDER.rglob("*.*")
        )


def test_a_baked_image_starts_read_only_rebuilds_nothing_and_answers(engine, tmp_path):
    models = {f"net{seed}": Network(seed) for seed in (1, 2)}
    for name, model in models.items():
        model.save(tmp_path / name / "1/model.onnx")
    targets = [target_name(), "generic"]
    arguments = {"PACKWELL_IMAGE": IMAGE, "TARGETS": " ".join(targets)}
    engine.build(BAKED, REPOSITORY / "docker/baked/Dockerfile", tmp_path, arguments)
    for target in targets:
        with serving(engine, BAKED, {"PACKWELL_TARGET": target}) as http:
            for name, model in models.items():
                model.answered(http, name)
            cache = http.get("/api/v1/caches/default").json()
            assert (cache["state"], cache["entries"]) == ("hard", 3)
            assert total(http, "packwell_cache_restored_total") >= 4
            assert total(http, "packwell_cache_rebuilt_total") == 0
            assert Upsampler(1).send(http, "up").status_code == 409
        assert engine.shell(BAKED, COUNT_COMPILES.format(target=target)) == "0"


def test_it_serves_a_text_model_with_no_network(engine, tmp_path):
    folder, text = open_folder(f"hf://{MINILM}").path, "A first sentence."
    shutil.copytree(folder, tmp_path / "encoder")
    arguments = {"PACKWELL_IMAGE": IMAGE, "TARGETS": target_name()}
    engine.build(TEXTS, REPOSITORY / "docker/baked/Dockerfile", tmp_path, arguments)
    interfaces, vector = json.loads(engine.shell(TEXTS, EMBED.replace("TEXT", text), offline=True))
    assert interfaces == ["lo"]
    np.testing.assert_allclose(vector, pw.Encoder(folder).embed(text), atol=1e-6)
