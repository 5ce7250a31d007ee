"""Clients that change three hosts at once and check every outcome, while all else goes wrong."""

import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import numpy as np

import packwell as pw
from packwell.store import collect_garbage
from tests.server.samples import IMAGE, scaler
from tests.server.tenants.support import ADMIN
from tests.support.server import Server, wait_until

CLIENTS, NAMES, SCALES = 4, 3, 6  # Few scales, so that pushes bring back what `gc` is removing.
FAULTS = {None: 92, "delay": 2, "fail": 2, "lose": 2, "cut": 2}
REFUSED = (pw.Unavailable, pw.Overloaded)


class State(NamedTuple):
    """What one name is as a model, as a key and as a cache."""

    scales: tuple[tuple[int, int], ...] = ()
    promoted: int | None = None
    rate: int | None = None
    max_bytes: int | None = None


def is_unknown(error):
    return isinstance(error, pw.OutcomeUnknown) or str(error).startswith("no answer from")


def scale_of(client, name, version=None):
    scaled = client.infer(name, {"x": IMAGE}, version=version)["scaled"]
    np.testing.assert_array_equal(scaled, scaled.flat[1] * IMAGE)
    return int(scaled.flat[1])


def read_state(client, name):
    state = State()
    with suppress(pw.NotFound):
        model = client.model(name)
        scales = tuple((each, scale_of(client, name, each)) for each in model["versions"])
        state = State(scales, model["promoted"])
    rates = {key["name"]: key["requests_per_second"] for key in client.keys()}  # noqa: SIM118
    sizes = {cache["name"]: cache["max_bytes"] for cache in client.caches()}
    return state._replace(rate=rates.get(name), max_bytes=sizes.get(name))


def next_change(rng, name, state, scale):
    """Return a call that takes a client, and the state that it leads to."""
    scales, size = dict(state.scales), rng.randrange(1, 10**6)
    version = rng.choice([*scales, rng.randrange(1, 4)])
    kind = rng.choice(["push"] * 4 + ["delete", "promote", "drop", "key", "cache"])
    if kind == "key":
        if state.rate:
            return lambda client: client.revoke_key(name), state._replace(rate=None)
        create = partial(pw.Client.create_key, name=name, models=[], requests_per_second=size)
        return create, state._replace(rate=size)
    if kind == "cache":
        return lambda client: client.create_cache(name, size), state._replace(max_bytes=size)
    if kind == "drop" and scales:
        return lambda client: client.delete_model(name), state._replace(scales=(), promoted=None)
    if kind == "promote" and version in scales:
        return lambda client: client.promote(name, version), state._replace(promoted=version)
    if kind == "delete" and version in scales and version != state.promoted:
        del scales[version]
        call = partial(pw.Client.delete_model, name=name, version=version)
    else:
        scales[version] = scale
        call = partial(pw.Client.push_model, name=name, model=scaler(scale), version=version)
    return call, state._replace(scales=tuple(sorted(scales.items())))


class Chaos:
    """Each client has names of its own, so that it knows their state. All add to `shared`."""

    def __init__(self, folder, url, proxy):
        self.url, self.proxy = url, proxy
        flags = "--remote", url, "--threads", 1
        self.hosts = [Server(folder / f"{n}", *flags, env=ADMIN | proxy.env) for n in range(3)]
        self.states = {f"net-{number}": State() for number in range(CLIENTS * NAMES)}
        self.shared, self.in_doubt = {}, set()
        self.counts, self.done = Counter(), threading.Event()

    def run(self, changes):
        with ExitStack() as stack, ThreadPoolExecutor(CLIENTS + 3) as threads:
            for host in self.hosts:
                stack.enter_context(host)
            self.clients = [pw.Client(host.url, "admin-secret") for host in self.hosts]
            self.proxy.fault = lambda *_: random.choices([*FAULTS], [*FAULTS.values()])[0]
            others = [threads.submit(task) for task in (self.kill, self.collect, self.call)]
            try:
                list(threads.map(partial(self.change, changes // CLIENTS), range(CLIENTS)))
            finally:
                self.done.set()
            for task in others:
                task.result()
            self.proxy.fault = lambda *_: None
            collect_garbage(self.url, timedelta(0))
            self.restart(0, wipes=True)
            for client in self.clients:
                self.check(client)
        return self.counts

    def check(self, client):
        client.create_cache("fence")
        assert {name: read_state(client, name) for name in self.states} == self.states
        stored = dict(read_state(client, "shared").scales)
        assert stored.items() >= self.shared.items()
        others = [stored[version] for version in stored.keys() - self.shared.keys()]
        assert len(others) == len(self.in_doubt.intersection(others))

    def change(self, changes, index):
        rng = random.Random(index)
        while changes and not self.done.is_set():
            number = index * NAMES + rng.randrange(NAMES)
            if rng.random() < 0.05:
                changes -= self.add_shared(rng.choice(self.clients), 1000 + rng.randrange(10**5))
                continue
            name, scale = f"net-{number}", number * SCALES + rng.randrange(SCALES) + 1
            call, after = next_change(rng, name, self.states[name], scale)
            try:
                call(rng.choice(self.clients))
                changes -= 1
            except REFUSED:
                self.counts["refused"] += 1
                continue
            except pw.Error as error:
                if not is_unknown(error):
                    raise
                self.counts["in doubt"] += 1
                (found,) = wait_until(partial(self.settled, name))
                assert found in (self.states[name], after)
                after = found
            self.states[name] = after

    def add_shared(self, client, scale):
        try:
            version = client.push_model("shared", scaler(scale), version="next")["version"]
        except REFUSED:
            return 0
        except pw.Error as error:
            assert is_unknown(error), error
            self.in_doubt.add(scale)
            return 0
        assert version not in self.shared
        self.shared[version] = scale
        return 1

    def settled(self, name):
        """Read a state after a later change, which no write in doubt can follow."""
        client = random.choice(self.clients)
        try:
            client.create_cache("fence")
            return [read_state(client, name)]
        except pw.Error as error:
            assert isinstance(error, REFUSED) or is_unknown(error), error

    def call(self):
        while not self.done.wait(0.02):
            number = random.randrange(CLIENTS * NAMES)
            try:
                scale = scale_of(random.choice(self.clients), f"net-{number}")
            except pw.Error as error:
                assert isinstance(error, (*REFUSED, pw.NotFound)) or is_unknown(error), error
            else:
                assert (scale - 1) // SCALES == number
                self.counts["answers"] += 1

    def kill(self):
        while not self.done.wait(random.uniform(2, 6)):
            self.restart(random.randrange(3), wipes=self.counts["kills"] % 2 == 0)
            self.counts["kills"] += 1

    def restart(self, index, wipes):
        host = self.hosts[index]
        host.kill()
        if wipes:
            shutil.rmtree(host.store)
        while True:
            try:
                self.clients[index] = pw.Client(host.start().url, "admin-secret")
                return
            except AssertionError:
                assert "a request to the bucket failed" in host.log, host.log

    def collect(self):
        while not self.done.wait(1):
            with suppress(pw.Unavailable):
                self.counts["collected"] += collect_garbage(self.url, timedelta(0)).removed
