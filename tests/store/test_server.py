"""The store under real server processes: workers, crashes, damage and a full disk."""

import contextlib
import itertools
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest

import packwell as pw
from packwell.store import Store, verify
from tests.cache.weights import DAMAGE, fingerprint, flip_a_bit, packed_files
from tests.server.samples import IMAGE, scaler
from tests.server.tenants.support import keyed_server
from tests.store.samples import Network, Upsampler, source_files
from tests.support.server import Server, clean_environment, wait_until


def default_cache(server):
    return server.http.get("/api/v1/caches/default").json()


def mapped_entries(pid):
    return sum("/entries/" in line for line in Path(f"/proc/{pid}/maps").read_text().splitlines())


def descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def connections_to_all_workers(server):
    """New connections, of which each worker is all but sure to get some."""
    for _ in range(20):
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=False) as http:
            yield http


@pytest.mark.breadth
def test_a_thousand_operators_then_a_warm_restart(path):
    operators = {f"up{seed}": Upsampler(seed) for seed in range(1000)}
    with Server(path) as server:
        for name, operator in operators.items():
            assert operator.send(server.http, name).status_code == 201
        for name, operator in operators.items():
            operator.answered(server.http, name)
        stats = default_cache(server)
        assert (stats["hits"], stats["misses"], stats["entries"]) == (0, 1000, 1000)
        assert descriptors(server.process.pid) < 64
    (entries,) = path.glob("caches/*/entries")
    before = fingerprint(entries)
    with Server(path) as server:
        for name, operator in itertools.islice(operators.items(), 0, None, 20):
            operator.answered(server.http, name)
        assert default_cache(server) == {**stats, "restored": 1000}
        assert server.metric("packwell_cache_rebuilt_total") == 0
    assert fingerprint(entries) == before


def test_workers_agree_and_all_free_what_is_deleted(path):
    with Server(path, "--workers", 3) as server:
        for seed, http in enumerate(connections_to_all_workers(server)):
            if seed:
                Upsampler(seed - 1).answered(http, "up")
            assert Upsampler(seed).send(http, "up").is_success
            assert http.get("/api/v1/caches/default").json()["misses"] == seed + 1
        assert Network(1).send(server.http, "net").status_code == 201
        for http in connections_to_all_workers(server):
            Upsampler(seed).answered(http, "up")
            Network(1).answered(http, "net")
            assert Upsampler(seed).call(http, "up", Upsampler(0, 5).input()).status_code == 400
        assert any(map(mapped_entries, server.worker_pids))
        assert server.http.delete("/api/v1/operators/up").status_code == 204
        assert server.http.delete("/api/v1/models/net").status_code == 204
        wait_until(lambda: not any(map(mapped_entries, server.worker_pids)), "unmapping", 30)
        for http in connections_to_all_workers(server):
            assert Upsampler(seed).call(http, "up").status_code == 404


@pytest.mark.breadth
@pytest.mark.parametrize("flags", [[], ["--read-only", "--workers", "2"]], ids=["rw", "read-only"])
def test_damage_and_another_cpu_in_a_hard_store(path, flags):
    operators = {name: Upsampler(seed) for seed, name in enumerate([*DAMAGE, "foreign", "lost"])}
    with Store(path) as store, Store(path, target="generic") as foreign:
        for name, operator in operators.items():
            sources, entries = set(source_files(path)), set(packed_files(path))
            operator.put(foreign if name == "foreign" else store, name)
            (entry,) = set(packed_files(path)) - entries
            if name in DAMAGE:
                DAMAGE[name][0](entry)
        entry.unlink()
        flip_a_bit(max(set(source_files(path)) - sources, key=lambda file: file.stat().st_size))
        store.caches.finalize("default", "hard")
    before = fingerprint(path)
    with Server(path, *flags) as server:
        refusal = operators.pop("lost").call(server.http, "lost")
        assert refusal.status_code == 409
        assert "operator 'lost'" in refusal.json()["error"]
        for name, operator in operators.items():
            operator.answered(server.http, name)
        rebuilt = {
            reason: server.metric("packwell_cache_rebuilt_total", reason=reason)
            for reason in ("damaged", "missing", "layout")
        }
        assert rebuilt == {"damaged": 3, "missing": 1, "layout": 1}
        assert (default_cache(server)["state"], default_cache(server)["misses"]) == ("hard", 6)
    assert (fingerprint(path) == before) == bool(flags)


class Writer(threading.Thread):
    """Registers, replaces and deletes until the server dies, and knows what may be there after."""

    def __init__(self, url, states, seed):
        super().__init__()
        self.url, self.states, self.random = url, states, random.Random(seed)
        self.acknowledged = 0
        self.refusal = None

    def run(self):
        with httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False) as http:
            while not self.refusal:
                name = self.random.choice(list(self.states))
                kind = Network if name.startswith("models") else Upsampler
                deletes = self.states[name] != [None] and self.random.random() < 0.3
                new = None if deletes else kind(self.random.randrange(10**6))
                self.states[name].append(new)
                try:
                    if new:
                        response = new.send(http, name.split("/")[1])
                    else:
                        response = http.delete(f"/api/v1/{name}")
                except httpx.TransportError:
                    return
                self.states[name] = [new]
                self.acknowledged += 1
                self.refusal = None if response.is_success else response.text


def surviving_state(http, name, candidates):
    if http.get(f"/api/v1/{name}").status_code == 404:
        assert None in candidates, f"{name} was acknowledged, and is gone"
        return None
    for candidate in filter(None, candidates):
        try:
            candidate.answered(http, name.split("/")[1])
            return candidate
        except AssertionError:
            continue
    pytest.fail(f"{name} is there, but is neither the old nor the new one")


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("kills", "seed"),
    [(3, 0), *(pytest.param(10, seed, marks=pytest.mark.soak) for seed in range(1, 6))],
)
def test_kill_9_loses_no_acknowledged_write_and_leaves_nothing_half_done(path, kills, seed):
    moments = random.Random(seed)
    groups = [
        {f"{kind}/{kind[0]}{index}": [None] for index in range(count)}
        for kind, count in (("operators", 12), ("models", 3))
    ]
    for kill in range(kills + 1):
        with Server(path, "--workers", 1 + kill % 2) as server:
            for states in groups:
                for name, candidates in states.items():
                    states[name] = [surviving_state(server.http, name, candidates)]
            if kill < kills:
                writers = [Writer(server.url, states, moments.random()) for states in groups]
                for writer in writers:
                    writer.start()
                wait_until(lambda writers=writers: all(w.acknowledged for w in writers), "writes")
                time.sleep(moments.uniform(0, 0.3))
                server.kill()
                for writer in writers:
                    writer.join()
                    assert writer.refusal is None
    with Store(path) as store:
        assert verify(store) == []
        for registration in store.registrations():
            store.delete(registration.name)
        store.restore_all()
        store.caches.prune("default")
    assert source_files(path) == packed_files(path) == []


@pytest.fixture
def small_disk(tmp_path, request):
    """A 6 MB file system in a mount namespace of its own, and the command that enters it."""
    kind = getattr(request, "param", "tmpfs")
    script = f'mount -t {kind} -o size=6m {kind} "$0" && echo mounted && exec cat'
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("a small file system needs unshare and nsenter")
    with subprocess.Popen(
        ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no mount namespace, which a small file system needs")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield Path(f"/proc/{holder.pid}/root{tmp_path}"), enter


def fill_up(folder):
    with (folder / "filler").open("ab", buffering=0) as filler, pytest.raises(OSError):
        while True:
            filler.write(bytes(4096))


@pytest.mark.breadth
def test_a_full_disk_gives_507_and_loses_nothing(path, small_disk):
    disk, enter = small_disk
    command = [*enter, sys.executable, "-m", "packwell"]
    kept = {"up": Upsampler(1), "net": Network(1), "large": Upsampler(2, channels=128)}
    with Server(path, "--workers", 2, command=command) as server:
        for name, sample in kept.items():
            assert sample.send(server.http, name).status_code == 201
        sources = source_files(disk / "store")
        assert Network(2, width=1024).send(server.http, "net").status_code == 507
        fill_up(disk)
        for name, sample in [("new", Upsampler(3)), ("up", Upsampler(4)), ("net", Network(2))]:
            response = sample.send(server.http, name)
            assert (response.status_code, response.json()["code"]) == (507, "storage_full")
        assert source_files(disk / "store") == sources
        for http in connections_to_all_workers(server):
            for name, sample in kept.items():
                sample.answered(http, name)
        assert server.metric("packwell_cache_entries") == 4
        # This one spends the reserve and frees nothing, and the next must still find room.
        assert server.http.post("/api/v1/caches/default/prune").status_code == 200
        fill_up(disk)
        assert server.http.delete("/api/v1/operators/large").status_code == 204
        assert server.http.post("/api/v1/caches/default/prune").json()["entries"] == 3
        (disk / "filler").unlink()
        assert Upsampler(3).send(server.http, "new").status_code == 201
    fill_up(disk)
    with Server(path, command=command) as server:
        for name, sample in [("up", kept["up"]), ("net", kept["net"]), ("new", Upsampler(3))]:
            sample.answered(server.http, name)


@pytest.mark.breadth
def test_a_full_disk_still_revokes_and_rolls_back_and_loses_no_key_or_usage(path, small_disk):
    disk, enter = small_disk
    with keyed_server(path, command=[*enter, sys.executable, "-m", "packwell"]) as server:
        admin = server.client
        for factor in (2, 3):
            admin.push_model("net", scaler(factor))
        tokens = {name: admin.create_key(name, ["net"])["token"] for name in ("kept", "revoked")}
        fill_up(disk)
        with contextlib.suppress(pw.StorageFull):  # The log may have room for it.
            tokens["late"] = admin.create_key("late", ["net"])["token"]
        admin.revoke_key("revoked")
        del tokens["revoked"]
        admin.rollback("net")
        fill_up(disk)
        admin.infer("net", {"x": IMAGE})
        wait_until(lambda: server.events("cannot write usage"))
        (disk / "filler").unlink()
        assert [row["requests"] for row in admin.usage()] == [1]
        fill_up(disk)
        server.kill()
        server.start()
        assert {key["name"] for key in server.client.keys()} == tokens.keys()  # noqa: SIM118
        for token in tokens.values():
            with pw.Client(server.url, token) as client:
                assert client.infer("net", {"x": IMAGE})["scaled"].flat[1] == 2


@pytest.mark.breadth
def test_deleting_works_however_often_the_disk_fills(path, small_disk):
    disk, enter = small_disk
    with Server(path, command=[*enter, sys.executable, "-m", "packwell"]) as server:
        for number in range(30):
            assert Upsampler(1).send(server.http, f"up{number}").status_code == 201
        for number in range(30):
            fill_up(disk)
            assert server.http.delete(f"/api/v1/operators/up{number}").status_code == 204
            assert server.http.post("/api/v1/caches/default/prune").status_code == 200


@pytest.mark.breadth
@pytest.mark.parametrize("small_disk", ["ramfs"], indirect=True)
def test_a_file_system_without_fallocate(path, small_disk):
    with Server(path, command=[*small_disk[1], sys.executable, "-m", "packwell"]) as server:
        assert Upsampler(1).send(server.http, "up").status_code == 201
        Upsampler(1).answered(server.http, "up")


def test_a_store_removed_under_its_server(path):
    with Server(path) as server:
        Upsampler(1).send(server.http, "up")
        shutil.rmtree(path)
        for response in (
            Upsampler(2).send(server.http, "new"),
            Network(1).send(server.http, "net"),
            server.http.delete("/api/v1/operators/up"),
            server.http.get("/api/v1/caches/default"),
            server.http.get("/api/v1/operators"),
        ):
            assert (response.status_code, response.json()["code"]) == (503, "unavailable")
            assert str(path) in response.json()["error"]
        assert server.http.get("/v2/health/live").status_code == 200


@pytest.mark.breadth
@pytest.mark.parametrize("inner", ["net/1/model.onnx", "linked/net/1/model.onnx", None])
def test_a_model_folder_as_kserve_gives_it(path, tmp_path, inner):
    (models := tmp_path / "models").mkdir()
    if inner:
        Network(1).save(models / inner)
    with Server(path, "--models", models) as server:
        warned = [event["folder"] for event in server.events("no models found")]
        assert warned == ([] if inner else [str(models)])
        if inner:
            Network(1).answered(server.http, "net")


@pytest.mark.breadth
def test_the_log_tells_of_compiling_and_a_packed_store_needs_none(path, tmp_path):
    Network(1).save(tmp_path / "models/net.onnx")
    environment = {"PACKWELL_CODE_CACHE": str(tmp_path / "code")}
    command = [sys.executable, "-m", "packwell", "pack", "--store", path]
    command += ["--models", tmp_path / "models"]
    subprocess.run(command, env=clean_environment(**environment), check=True)
    with Server(path, "--threads", 2, env=environment) as server:
        Network(1).answered(server.http, "net")
        assert server.events("compiling") == []
        server.client.create_operator("pool", "max_pooling2d", pool_size=2)
        server.client.run("pool", Upsampler(1).input())
        assert server.events("compiling")
        wait_until(lambda: server.events("compiled"))
