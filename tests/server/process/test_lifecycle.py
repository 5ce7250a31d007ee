"""Workers, restarts, --models, --read-only, and the app inside another program."""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import numpy as np
import pytest

import packwell as pw
from tests.server import samples
from tests.server.grpc.support import message, stub_of
from tests.server.samples import IMAGE, INPUT, OUTPUT, WEIGHTS, scaler
from tests.support.server import Server, wait_until


def client_of_each_worker(server):
    """Clients whose kept connections go to different workers."""
    found = {}

    def connect():
        client, request_id = pw.Client(server.url), os.urandom(8).hex()
        client._http.get("/v2", headers={"X-Request-ID": request_id})
        (line,) = wait_until(
            lambda: [e for e in server.events("request") if e["request_id"] == request_id]
        )
        found.setdefault(line["pid"], client)
        return found.keys() == set(server.worker_pids)

    wait_until(connect, "a connection to each worker")
    return list(found.values())


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("pair") / "store", "--workers", 2) as server:
        yield server


def test_workers_agree_at_once(pair):
    one, other = client_of_each_worker(pair)
    one.create_cache("shared")
    for factor in range(1, 5):
        samples.create_upsampler(one, "up", factor * WEIGHTS, cache="shared")
        for client in (other, one):
            np.testing.assert_array_equal(client.run("up", INPUT), factor * OUTPUT)
        one, other = other, one
    one.finalize("hard", "shared")
    assert other.cache("shared") == one.cache("shared")
    for client in (one, other):
        metrics = client.metrics()
        assert 'packwell_cache_misses_total{cache="shared"} 4.0' in metrics
        assert 'packwell_inferences_total{model="up",outcome="success",version="1"} 8.0' in metrics
        stats = client._http.get("/v2/models/up/stats").json()["model_stats"][0]
        assert stats["inference_stats"]["queue"]["count"] == 8
    one.delete_operator("up")
    with pytest.raises(pw.NotFound):
        other.run("up", INPUT)
    assert 'model="up"' not in other.metrics()


def test_a_deleted_operator_leaves_every_workers_memory(pair):
    def mappers():
        maps = (Path(f"/proc/{pid}/maps").read_text() for pid in pair.worker_pids)
        return sum(key in text for text in maps)

    clients, weights = client_of_each_worker(pair), np.ones((256, 2, 2, 256), np.float32)
    key = clients[0].create_operator("big", "deconvolution2d", weights, stride=2)["cache"]["key"]
    for client in clients:
        client.run("big", np.ones((1, 1, 1, 256), np.float32))
        with pytest.raises(pw.InvalidParameter):
            client.run("big", INPUT)
    assert mappers() == 2
    clients[0].delete_operator("big")
    wait_until(lambda: mappers() == 0, "the weights to be unmapped", timeout=30)


def test_a_dead_worker_is_replaced_and_none_outlives_the_parent(tmp_path):
    with Server(tmp_path, "--workers", 2) as server:
        samples.create_upsampler(server.client, "up")
        for client in client_of_each_worker(server):
            client.run("up", INPUT)
        victim = server.worker_pids[0]
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: len(server.events("ready")) == 3)
        for client in client_of_each_worker(server):
            np.testing.assert_array_equal(client.run("up", INPUT), OUTPUT)
        assert 'packwell_inference_seconds_count{model="up",version="1"} 4.0' in client.metrics()
        workers = server.worker_pids
        server.process.kill()
        wait_until(lambda: all(map(is_gone, workers)), "the workers to end")


def test_models_folder_restart_and_read_only(tmp_path):
    models, store = tmp_path / "models", tmp_path / "store"
    (models / "net" / "2").mkdir(parents=True)
    (models / "net" / "2" / "model.onnx").write_bytes(scaler(2))
    (models / "broken.onnx").write_bytes(b"junk")
    with Server(store, "--models", models) as server:
        assert [(m["name"], m["version"]) for m in server.client.models()] == [("net", 2)]
        assert [event["name"] for event in server.events("model failed")] == ["broken"]
        with pytest.raises(pw.NotFound, match="refused at start: the model is"):
            server.client.infer("broken", {"x": IMAGE})
        assert "refused at start" in server.http.get("/v2/models/broken/ready").json()["error"]
        index = server.http.post("/v2/repository/index").json()
        assert {m["name"]: m["state"] for m in index} == {"net": "READY", "broken": "UNAVAILABLE"}
        (models / "late.onnx").write_bytes(scaler(3))
        server.client.load("late")
        samples.create_upsampler(server.client, "up")
        server.client.finalize("hard")
        assert server.metric("packwell_pack_seconds_total") > 0

    def files():
        return {path: path.stat().st_mtime_ns for path in store.rglob("*")}

    before = files()
    with Server(store, "--read-only", "--workers", 2, "--shutdown-delay", 60) as server:
        for client in client_of_each_worker(server):
            np.testing.assert_array_equal(client.run("up", INPUT), OUTPUT)
            np.testing.assert_array_equal(client.infer("late", IMAGE)["scaled"], 3 * IMAGE)
            with pytest.raises(pw.InvalidState, match="read-only"):
                client.delete_operator("up")
        assert server.metric("packwell_pack_seconds_total") == 0
        assert server.metric("packwell_cache_rebuilt_total") == 0
        assert server.metric("packwell_cache_restored_total") >= 3

        server.process.terminate()
        wait_until(lambda: server.http.get("/v2/health/ready").status_code == 503)
        assert server.http.post("/api/v1/operators/up/run", content=samples.npy(INPUT)).is_success
        server.kill()
    assert files() == before


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        (["--read-only", "--workers", "2"], {}, "store"),
        ([], {"PACKWELL_TARGET": "z80"}, "z80"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, flags, environment, words):
    command = [sys.executable, "-m", "packwell", "serve", "--port", "0", *flags]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 3
    assert words in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_the_client_says_when_nothing_answers():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pw.Client(f"127.0.0.1:{unheard.getsockname()[1]}") as client:
            assert not client.ready()
            with pytest.raises(pw.Error, match="no answer from"):
                client.caches()


def test_the_app_runs_inside_another_program(tmp_path):
    import uvicorn

    from packwell.server import Settings, create_app
    from packwell.store import Store

    with Store(tmp_path) as store:
        store.put_operator("up", "deconvolution2d", {"stride": 2}, {"weights": WEIGHTS})
    app = create_app(
        Settings(store=tmp_path, threads=1, host="0.0.0.0"), refuse_changes="roll out a new store"
    )
    host = uvicorn.Server(uvicorn.Config(app, port=0, http="h11", log_config=None))
    thread = threading.Thread(target=host.run)
    thread.start()
    try:
        wait_until(lambda: host.started or not thread.is_alive())
        url = f"http://127.0.0.1:{host.servers[0].sockets[0].getsockname()[1]}"
        assert httpx.get(f"{url}/v2/health/ready", trust_env=False).json() == {"ready": True}
        with pw.Client(url) as client:
            x = np.ones((1, 100, 100, 1), np.float32)
            np.testing.assert_array_equal(client.run("up", x), samples.upsampled(x))
            with pytest.raises(pw.InvalidState, match="roll out a new store"):
                client.prune()
    finally:
        host.should_exit = True
        thread.join()


def test_grpc_is_served_without_grpcio_and_tritonclient(tmp_path):
    script = """if True:
        import sys
        sys.modules["grpc"] = sys.modules["tritonclient"] = None
        from packwell.cli import main
        main()"""
    command = [sys.executable, "-c", script]
    with Server(tmp_path, "--grpc-port", 0, command=command) as server, stub_of(server) as stub:
        samples.create_upsampler(server.client, "up")
        answer = stub.ModelInfer(message("up", "input", samples.INPUT))
    assert answer.raw_output_contents == [samples.OUTPUT.tobytes()]
