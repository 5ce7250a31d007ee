"""A real `packwell serve` process on a free loopback port.

with Server(tmp_path / "store", "--workers", "2", env={"PACKWELL_TOKEN": "t"}) as server:
    server.client.operators()       # a pw.Client
    server.http.get("/metrics")     # an httpx.Client

It reads the port from the log, so the log level must be `info` or `debug`.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

import packwell as pw

PATIENCE = 120


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Poll until `condition()` gives something true, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return result


def clean_environment(**extra):
    """This process's environment, less the settings of whoever runs the tests."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PACKWELL_", "OTEL_"))}
    if "PACKWELL_CODE_CACHE" in os.environ:
        kept["PACKWELL_CODE_CACHE"] = os.environ["PACKWELL_CODE_CACHE"]
    return kept | extra


class Server:
    """`start` may be called again after `stop` or `kill`. Other options go to `Popen`."""

    def __init__(self, store, *flags, env=None, command=None, ca_file=None, **popen):
        self.store = Path(store)
        self.env = dict(env or {})
        self.command = list(command or [sys.executable, "-m", "packwell"])
        self.flags = [str(flag) for flag in flags]
        self.ca_file = ca_file
        self.process = None
        self._popen = popen

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self, *, ready=True):
        with tempfile.TemporaryFile("a") as log:
            self.process = subprocess.Popen(
                [*self.command, "serve", "--store", str(self.store), "--port", "0", *self.flags],
                env=clean_environment(**self.env),
                stderr=log,
                **self._popen,
            )
            self._log, self._text = os.dup(log.fileno()), ""
        token = self.env.get("PACKWELL_ADMIN_TOKEN") or self.env.get("PACKWELL_TOKEN")
        try:
            listening = self._wait(lambda: self.events("listening"), "the address")[0]
            self.port = httpx.URL(listening["url"]).port
            self.grpc = listening.get("grpc")
            self.url = f"{httpx.URL(listening['url']).scheme}://127.0.0.1:{self.port}"
            self.client = pw.Client(self.url, token, ca_file=self.ca_file)
            self.http = httpx.Client(
                base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False
            )
            if ready:
                self._wait(self.client.ready, "readiness")
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """Send SIGTERM, wait, and give the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.kill()

    def kill(self):
        """`kill -9` the server and its workers."""
        if self.process.poll() is None:
            for pid in dict.fromkeys([self.process.pid, *self.worker_pids]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()
        if self._log is not None:
            self._text = self.log
            os.close(self._log)
            self._log = None
        for name in ("client", "http"):
            if hasattr(self, name):
                getattr(self, name).close()

    @property
    def log(self):
        if self._log is None:
            return self._text
        return os.pread(self._log, os.fstat(self._log).st_size, 0).decode()

    def events(self, message):
        """The log's JSON lines with this message."""
        lines = (line for line in self.log.split("\n")[:-1] if line.startswith("{"))
        return [event for event in map(json.loads, lines) if event["message"] == message]

    @property
    def worker_pids(self):
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [int(child) for child in children] or [pid]

    def samples(self):
        """The samples of one scrape, by their names."""
        samples = defaultdict(list)
        for family in text_string_to_metric_families(self.client.metrics()):
            for sample in family.samples:
                samples[sample.name].append(sample)
        return samples

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        named = self.samples()[name]
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    def _wait(self, condition, what):
        def alive_and_met():
            assert self.process.poll() is None, f"the server ended:\n{self.log}"
            return condition()

        return wait_until(alive_and_met, what)
