"""docs/ray.md, run on a real Ray cluster that stays on loopback."""

import os
import re
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

import packwell as pw
from packwell import ray_serve
from packwell.ray_serve import build
from tests.manual.pages import commands, shown
from tests.ops.support import (
    free_port,
    loopback_only,
    run,
    running,
    session_of,
    shell_environment,
)
from tests.server.samples import IMAGE, WEIGHTS, scaler
from tests.support.server import PATIENCE, wait_until

DEPLOY = commands("docs/ray.md", "sh", "--store store-v1")
ROLL_OUT = commands("docs/ray.md", "sh", "--store store-v2")
START = commands("docs/ray.md", "sh", "ray.init")
CONFIG = shown("docs/ray.md", "yaml")
TOKEN = "set-on-the-node"


class Cluster:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = pw.Client(self.url, TOKEN)
        self.env = shell_environment(
            HOME=str(folder),
            XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            RAY_TMPDIR=str(folder),
            PACKWELL_TOKEN=TOKEN,
            **dict(re.findall(r"^export (\w+)=(\w+)$", START, re.MULTILINE)),
        )
        for name, factor in (("models", 2), ("new-models", 3)):
            (folder / name).mkdir()
            (folder / name / "net.onnx").write_bytes(scaler(factor))
        np.save(folder / "input.npy", IMAGE)
        (folder / ".curlrc").write_text(f'header = "Authorization: Bearer {TOKEN}"')

    def command(self, script):
        return ["bash", "-ec", script.replace("8000", str(self.port))]

    def shell(self, script):
        return run(*self.command(script), cwd=self.folder, env=self.env)

    def replicas(self, store):
        """The packed files of `store` that each process maps, by its id."""
        found = {}
        for pid in session_of(self.leader):
            with suppress(OSError):
                maps = Path(f"/proc/{pid}/maps").read_text()
                if files := set(re.findall(rf"{re.escape(str(store))}\S*/entries/\S+", maps)):
                    found[pid] = files
        return found

    def runs(self, name):
        """How often the replica that happens to answer has run a model."""
        headers = {"authorization": f"Bearer {TOKEN}"}
        answer = httpx.get(f"{self.url}/v2/models/{name}/stats", headers=headers, trust_env=False)
        return answer.json()["model_stats"][0]["execution_count"] if answer.is_success else None

    def factor(self):
        """What the served model multiplies by, or None if the request fails."""
        try:
            output = self.client.infer("net", IMAGE)["scaled"]
        except (pw.Error, httpx.HTTPError):
            return None
        (factor,) = (n for n in (2, 3) if np.array_equal(output, n * IMAGE))
        return factor


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray.serve", reason="Ray is missing: install the ray extra")
    # Not pytest's folder, which would make the paths of Ray's sockets too long.
    with loopback_only(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cluster, log = Cluster(Path(folder)), Path(folder, "driver.log")

        def exports():
            assert cluster.leader.poll() is None, log.read_text()
            return re.search(r"export (RAY_ADDRESS=127\.0\.0\.1:.*)\n", log.read_text())

        driver = cluster.command(START.replace(" python -", " exec python -"))
        with running(driver, log, cwd=folder, env=cluster.env) as cluster.leader:
            cluster.env.update(pair.split("=") for pair in wait_until(exports, "Ray")[1].split())
            cluster.shell(DEPLOY)
            yield cluster


@contextmanager
def load_on(cluster, clients=4, requests=5000):
    """Gives a growing list of `cluster.factor()`'s results."""
    results, stop = [], threading.Event()

    def send():
        for _ in range(requests):
            results.append(cluster.factor())
            if stop.wait(0.02):
                return

    with ThreadPoolExecutor(clients) as pool:
        senders = [pool.submit(send) for _ in range(clients)]
        try:
            wait_until(lambda: len(results) > 50, "traffic")
            yield results
        finally:
            stop.set()
    for sender in senders:
        sender.result()


@pytest.mark.cluster
class TestOnACluster:
    """In order: each test leaves the application as the next one expects it."""

    def test_two_replicas_map_one_packed_store(self, cluster):
        np.testing.assert_array_equal(np.load(cluster.folder / "output.npy"), 2 * IMAGE)
        first, second = cluster.replicas(cluster.folder / "store-v1").values()
        assert first == second
        cache = cluster.client.cache("default")
        assert (cache["state"], cache["rebuilt"]) == ("hard", 0)
        assert cache["restored"] == 2 * cache["entries"] > 0

    def test_the_nodes_token_guards_all_but_the_console(self, cluster):
        with httpx.Client(base_url=cluster.url, trust_env=False, timeout=PATIENCE) as http:
            assert http.get("/api/v1/models").status_code == 401
            assert "<title>packwell" in http.get("/").text
            assert http.get("/console/main.js").status_code == 200

    def test_a_change_is_refused_with_the_way_to_roll_out(self, cluster):
        for change in (
            lambda client: client.push_model("other", scaler(3)),
            lambda client: client.create_operator("up", "deconvolution2d", WEIGHTS),
            lambda client: client.delete_model("net"),
            lambda client: client.unload("net"),
            lambda client: client.finalize("hard"),
        ):
            with pytest.raises(pw.InvalidState, match=r"only one node.*deploy again"):
                change(cluster.client)

    def test_service_continues_when_a_replica_is_killed(self, cluster):
        store = cluster.folder / "store-v1"
        with load_on(cluster, clients=4) as results:
            victim, survivor = cluster.replicas(store)
            os.kill(victim, signal.SIGKILL)
            killed, before = time.monotonic(), len(results)
            wait_until(lambda: cluster.replicas(store).keys() - {victim, survivor}, "a new one")
            meanwhile, seconds = results[before:].count(2), time.monotonic() - killed
            wait_until(lambda: results[-100:] == [2] * 100, "a hundred successes in a row")
        print(f"{results.count(None)} of {len(results)} failed; replaced in {seconds:.1f} s")
        assert meanwhile > 0
        assert results.count(None) <= 4, "only the requests that the victim held may fail"
        assert survivor in cluster.replicas(store)
        assert cluster.client.cache("default")["rebuilt"] == 0

    def test_a_new_store_rolls_out_and_no_request_fails(self, cluster):
        with load_on(cluster) as results:
            cluster.shell(ROLL_OUT)
            wait_until(lambda: results[-50:] == [3] * 50, "the new model")
        assert set(results) == {2, 3}
        assert len(cluster.replicas(cluster.folder / "store-v2")) == 2

    def test_a_node_packs_a_model_folder_once(self, cluster):
        config = CONFIG.replace("/srv/models-v1", str(cluster.folder / "models"))
        (cluster.folder / "serve.yaml").write_text(config)
        cluster.shell("serve run --non-blocking serve.yaml")
        own = cluster.folder / "ray" / "packwell"
        wait_until(lambda: not cluster.replicas(cluster.folder / "store-v2"), "the old replicas")
        wait_until(lambda: len(cluster.replicas(own)) == 2 and cluster.factor(), "the new ones")
        first, second = cluster.replicas(own).values()
        assert first == second
        assert cluster.factor() == 2
        cache = cluster.client.cache("default")
        assert (cache["hits"], cache["misses"]) == (0, cache["entries"])
        with pytest.raises(pw.InvalidState, match="only one node"):
            cluster.client.push_model("other", scaler(3))

    def test_without_a_budget_one_tenant_uses_every_replica(self, cluster):
        # Each replica counts its own runs, and either may answer for the statistics.
        def counts():
            return {cluster.runs("net") for _ in range(30)}

        before = counts()
        for _ in range(40):
            assert cluster.factor() == 2
        assert min(counts()) > max(before)

    def test_under_a_budget_a_tenant_stays_with_its_replica(self, cluster):
        (folder := cluster.folder / "tenants").mkdir()
        for factor in range(4, 8):
            (folder / f"t{factor}.onnx").write_bytes(scaler(factor))
        cluster.shell(
            "serve run --non-blocking packwell.ray_serve:build "
            f"models={folder} replicas=2 memory_budget=1000000"
        )
        wait_until(lambda: {cluster.runs("t4") for _ in range(30)} == {0}, "the new replicas")
        for factor in range(4, 8):
            for turn in range(21):
                output = cluster.client.infer(f"t{factor}", {"x": IMAGE})["scaled"]
                np.testing.assert_array_equal(output, factor * IMAGE)
                time.sleep(0 if turn else 1)  # Routers learn of a load within a fraction of that.
            assert {cluster.runs(f"t{factor}") for _ in range(30)} == {0, 21}
        for _ in range(10):  # Without the header, the other replica loads it too.
            cluster.shell(DEPLOY.splitlines()[-1].replace("/net/", "/t4/"))
            np.testing.assert_array_equal(np.load(cluster.folder / "output.npy"), 4 * IMAGE)

    def test_only_the_replicas_own_ports_are_not_on_loopback(self, cluster):
        import psutil  # Ray brings its own.

        ours = session_of(cluster.leader)
        loopback = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        others = [
            (each.pid, each.status)
            for each in psutil.net_connections()
            if each.pid in ours and each.laddr.ip not in loopback
        ]
        assert set(others) <= {(pid, "LISTEN") for pid in cluster.replicas(cluster.folder)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "give store, a packed store, or models"),
        ({"store": "s", "modles": "m"}, "'modles' is not an argument; these are: .*models"),
        ({"store": "s", "port": 80}, "'port' is not an argument"),
        ({"store": "s", "token": "secret"}, "set PACKWELL_TOKEN on each node"),
        ({"store": "s", "replicas": "0"}, "replicas is '0'"),
        ({"store": "s", "threads": "many"}, "threads is 'many'"),
        ({"store": "s", "threads": 0}, "threads is 0; it must be at least 1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_deployed(arguments, message):
    with pytest.raises(pw.InvalidParameter, match=message):
        build(arguments)


@pytest.mark.parametrize("variable", ["PACKWELL_TOKEN", "PACKWELL_ADMIN_TOKEN"])
def test_an_empty_token_on_a_node_is_an_error(tmp_path, monkeypatch, variable):
    def settings():
        return ray_serve._node_settings({"store": "s", **ray_serve._environment()}, tmp_path)

    monkeypatch.setenv("PACKWELL_MAX_QUEUE", "")
    assert settings().max_queue == 64
    monkeypatch.setenv(variable, "")
    with pytest.raises(pw.InvalidParameter, match=f"{variable} is empty"):
        settings()
