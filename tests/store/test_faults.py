"""An error, a full disk and a kill at each file operation of each kind of write.

The store must then hold what it held before or what it would have held after, and after if the
write was acknowledged. This module is also the program that runs with faults.c preloaded.
"""

import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from packwell.store import KeyRights, Store, verify
from tests.store.samples import Network, Upsampler, in_format_1, noise
from tests.support.encoder import FEEDS, Encoder
from tests.support.paths import ROOT

FAULTS = ("error", "full", "kill")
ONE_THREAD = pw.ThreadPool(1)
ENCODER, TUNED = (
    Encoder().content,
    Encoder(head=1, tensors={"words.weight": noise(1, 500, 40)}).content,
)
NETWORKS = [Network(seed, width=32).content for seed in range(4)]
X = {"model": {"x": Network(0, width=32).input()}, "operator": Upsampler(0).input()}

WRITES = {
    "add an operator": lambda store: Upsampler(2).put(store, "new"),
    "replace an operator": lambda store: Upsampler(2).put(store, "up"),
    "add a version": lambda store: store.put_model("net", NETWORKS[2], version=2),
    "replace a model": lambda store: store.put_model("net", NETWORKS[2]),
    "add a table": lambda store: store.put_model("tuned", TUNED),
    "add an adapter": lambda store: store.put_adapter("tenant", store.path.with_name("adapter")),
    "load files": lambda store: store.load_files("net", {1: NETWORKS[2], 2: NETWORKS[3]}),
    "delete": lambda store: store.delete("net"),
    "unload": lambda store: store.unload("net"),
    "add a cache": lambda store: store.caches.put("new", 1000),
    "bound a cache": lambda store: store.caches.put("default", 1000),
    "delete a cache": lambda store: store.caches.delete("spare"),
    "finalize": lambda store: store.caches.finalize("default", "hard"),
    "prune": lambda store: store.caches.prune("default"),
    "add a key": lambda store: store.keys.put("new", KeyRights(models=["*"])),
    "change a key": lambda store: store.keys.put("acme", KeyRights(models=["up"])),
    "revoke a key": lambda store: store.keys.revoke("acme"),
    "promote": lambda store: store.versions.promote("net", 1),
    "add and prune": lambda store: store.put_model("net", NETWORKS[2], version="auto", keep=1),
    "migrate": None,
}


def answer(store, registration):
    runner = store.get(registration.name, registration.version).runner
    if registration.name in ("encoder", "tuned", "tenant"):
        return runner.run(FEEDS)["logits"].tobytes()
    x = X[registration.kind]
    return (runner.run(x)["y"] if registration.kind == "model" else runner(x)).tobytes()


def contents(path):
    """All that a user can see of a store, after a restart."""
    with Store(path, pool=ONE_THREAD) as store:
        assert store.restore_all() == []
        assert [problem for problem in verify(store) if problem.kind != "entry"] == []
        models = {each.label: each.loaded and answer(store, each) for each in store.registrations()}
        caches = {name: (s.state, s.max_bytes) for name, s in store.caches.all_stats().items()}
        keys = {key.name: key.rights for key in store.keys.page()}, store.keys.find(None)
        promoted = {each.name: each.promoted for each in store.registrations()}
    return models, caches, keys, promoted


def in_child(work):
    """The exit status of `work` in a forked process, which closes nothing."""
    if not (child := os.fork()):
        try:
            os._exit(work())
        except BaseException:
            traceback.print_exc()
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


UNTOUCHED, ACKNOWLEDGED, REFUSED = range(3)


def write_with_fault(path, write, fault, after):
    kind, countdown = (
        ctypes.c_int.in_dll(ctypes.CDLL(None), f"fault_{name}") for name in ("kind", "countdown")
    )
    store = write and Store(path, pool=ONE_THREAD)
    countdown.value, kind.value = after, 1 + FAULTS.index(fault)
    try:
        kept = write(store) if write else Store(path)  # noqa: F841
    except (pw.Error, OSError):
        kind.value = 0
        if store:  # The process goes on serving.
            assert all(answer(store, each) for each in store.registrations() if each.loaded)
        return REFUSED
    return UNTOUCHED if countdown.value >= 0 else ACKNOWLEDGED


def fill(path):
    with Store(path, pool=ONE_THREAD) as store:
        Upsampler(1).put(store, "up")
        for name, content in zip(("net", "sibling"), NETWORKS, strict=False):
            store.put_model(name, content)
        Upsampler(3).put(store, "unused")
        store.delete("unused")
        store.caches.put("spare")


def try_every_fault(folder, name, stride):
    write, original, path = WRITES[name], folder / "original", folder / "store"
    fill(original)
    if name in ("add a table", "add an adapter"):
        Encoder().adapter(folder / "adapter")
        with Store(original, pool=ONE_THREAD) as store:
            store.put_model("encoder", ENCODER)
    if name in ("change a key", "revoke a key"):
        with Store(original, pool=ONE_THREAD) as store:
            store.keys.put("acme", KeyRights(models=["net"]))
    if not write:
        in_format_1(original)

    def fresh():
        shutil.rmtree(path, ignore_errors=True)
        return shutil.copytree(original, path)

    before = contents(fresh())
    if write:
        with Store(path, pool=ONE_THREAD) as store:
            write(store)
    after, outcomes = contents(path), []
    for offset, fault in enumerate(FAULTS):
        for calls in itertools.count(offset % stride, stride):
            fresh()
            outcome = in_child(lambda: write_with_fault(path, write, fault, calls))  # noqa: B023
            assert outcome in (UNTOUCHED, ACKNOWLEDGED, REFUSED, -signal.SIGKILL), (fault, calls)
            allowed = [after] if outcome in (UNTOUCHED, ACKNOWLEDGED) else [before, after]
            assert contents(path) in allowed, (fault, calls)
            outcomes.append(outcome)
            if outcome == UNTOUCHED:
                break
    assert -signal.SIGKILL in outcomes
    print(f"{name}: {len(outcomes) - len(FAULTS)} faults, {outcomes.count(REFUSED)} refusals")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("injecting faults needs a C compiler")
    built = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", built, source, "-ldl"], check=True)
    return built


@pytest.mark.breadth
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.soak)])
def test_a_fault_at_each_file_operation(library, tmp_path, stride):
    subprocess.run(
        [sys.executable, "-m", __name__, tmp_path, str(stride)],
        env=os.environ | {"LD_PRELOAD": str(library)},
        cwd=ROOT,
        check=True,
    )


def change(step, seed):
    """The name that a step of the writer changes, and its new sample or None."""
    rng = np.random.default_rng([seed, step])
    name, variant = f"{rng.choice(['up', 'net'])}{rng.integers(2)}", int(rng.integers(-1, 4))
    return name, None if variant < 0 else variant


def write_until_killed(path, seed, acknowledgements):
    store = Store(path, pool=ONE_THREAD)
    store.restore_all()
    for step in itertools.count():
        name, variant = change(step, seed)
        if variant is None:
            if name in {each.name for each in store.registrations()}:
                store.delete(name)
            store.caches.prune("default")
        elif name.startswith("up"):
            Upsampler(variant).put(store, name)
        else:
            store.put_model(name, NETWORKS[variant])
        os.write(acknowledgements, b".")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kills", [15, pytest.param(1000, marks=pytest.mark.soak)])
def test_a_writer_killed_at_any_moment_loses_nothing_acknowledged(path, tmp_path, kills):
    answers = {}
    with Store(tmp_path / "reference", pool=ONE_THREAD) as store:
        for variant, content in enumerate(NETWORKS):
            answers["up", variant] = answer(store, Upsampler(variant).put(store, "up")[1])
            answers["net", variant] = answer(store, store.put_model("net", content)[1])
    held, acknowledged = {}, 0
    for seed in range(kills):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                write_until_killed(path, seed, writer)
            finally:
                os._exit(1)
        os.close(writer)
        time.sleep(np.random.default_rng(seed).uniform(0, 0.2))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        with os.fdopen(reader, "rb") as pipe:
            steps = len(pipe.read())
        states = [held]
        for name, variant in (change(step, seed) for step in range(steps + 1)):
            state = states[-1] | {name: answers.get((name[:-1], variant))}
            states.append({key: value for key, value in state.items() if value})
        held = {label.partition(":")[0]: y for label, y in contents(path)[0].items()}
        assert held in states[-2:], f"seed {seed}"
        acknowledged += steps
    print(f"{kills} kills, {acknowledged} acknowledged writes")
    assert acknowledged


if __name__ == "__main__":
    for number, each in enumerate(WRITES):
        try_every_fault(Path(sys.argv[1], str(number)), each, int(sys.argv[2]))
