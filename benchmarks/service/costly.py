"""Sends a server each of `costly_inputs`, while probes and another tenant go on calling it.

Arguments choose the inputs whose names hold one of them.
"""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc
import httpx
import numpy as np

from benchmarks.service.costly_inputs import INPUTS, CostlyInput
from benchmarks.timing import print_table
from tests.server.costly_clients import MIB, channel_to
from tests.server.grpc.raw import INFERENCE
from tests.server.samples import create_upsampler, npy
from tests.support.server import Server

QUEUE_MIB, THREADS = 64, 2
_KEPT_MIB = 32  # what a worker's allocator keeps for the next requests
_TENANTS_REQUEST = npy(np.ones((1, 200, 200, 1), np.float32))  # large enough to be counted


class _Caller(threading.Thread):
    """Repeats a call, which says whether it succeeded, until `stop`."""

    def __init__(self, call: Callable[[], bool]) -> None:
        super().__init__()
        self._call, self._is_done = call, threading.Event()
        self.calls = self.failures = 0
        self.slowest = 0.0

    def run(self) -> None:
        while not (self.calls and self._is_done.wait(0.02)):
            started = time.perf_counter()
            try:
                succeeded = self._call()
            except (httpx.HTTPError, grpc.RpcError):
                succeeded = False
            self.slowest = max(self.slowest, time.perf_counter() - started)
            self.calls += 1
            if not succeeded:
                self.failures += 1

    def stop(self) -> None:
        self._is_done.set()
        self.join()


@contextmanager
def _callers(server: Server) -> Iterator[list[_Caller]]:
    """Start the probes of liveness over HTTP and over gRPC, and the other tenant."""
    options = {"base_url": server.url, "trust_env": False, "verify": False, "timeout": 30}
    with httpx.Client(**options) as http, channel_to(server) as channel:
        server_live = channel.unary_unary(f"{INFERENCE}/ServerLive")
        calls = [
            lambda: http.get("/v2/health/live").is_success,
            lambda: bool(server_live(b"", timeout=30)),
            lambda: http.post("/v2/models/other/infer", content=_TENANTS_REQUEST).is_success,
        ]
        assert all(call() for call in calls)
        callers = list(map(_Caller, calls))
        for caller in callers:
            caller.start()
        try:
            yield callers
        finally:
            for caller in callers:
                caller.stop()


def _peak_mib(workers: list[Path]) -> float:
    peaks = ((worker / "status").read_text().split("VmHWM:")[1].split()[0] for worker in workers)
    return sum(map(int, peaks)) / 1024


def _measure(costly: CostlyInput) -> list[str]:
    flags = "--max-queue-bytes", QUEUE_MIB * MIB, "--threads", THREADS, "--grpc-port", 0
    with tempfile.TemporaryDirectory() as store, Server(store, *flags, *costly.flags) as server:
        create_upsampler(server.client, "other")
        send = costly.prepare(server)
        workers = [Path(f"/proc/{pid}") for pid in server.worker_pids]
        with _callers(server) as (*probes, tenant):
            for worker in workers:
                (worker / "clear_refs").write_text("5")  # Resets the peak.
            before, started = _peak_mib(workers), time.perf_counter()
            outcome, seconds = send(), time.perf_counter() - started
        added = _peak_mib(workers) - before
        server.kill()  # A run that goes on must not hold up the next input.
    allowed = len(workers) * (QUEUE_MIB + _KEPT_MIB) + costly.request_mib + THREADS * costly.run_mib
    failed_probes = sum(probe.failures for probe in probes)
    slowest = f"{max(probe.slowest for probe in probes):.2f}"
    return [
        costly.name,
        str(outcome),
        f"{seconds:.1f}",
        f"{slowest}, and {failed_probes} failed" if failed_probes else slowest,
        f"{tenant.calls - tenant.failures} of {tenant.calls}",
        f"{tenant.slowest:.2f}",
        f"{added:.0f}",
        f"{allowed}" if added <= allowed else f"{allowed}, exceeded",
    ]


def main() -> None:
    words = sys.argv[1:] or [""]
    rows = [_measure(costly) for costly in INPUTS if any(word in costly.name for word in words)]
    print(f"\nCostly inputs, each to a new server with --max-queue-bytes at {QUEUE_MIB} MiB.")
    print(f"The limit adds one such request, one such run for each thread, and {_KEPT_MIB} MiB.\n")
    header = ["Input", "Outcome", "Seconds", "Slowest probe, s", "Other tenant served"]
    print_table([*header, "Its slowest, s", "Peak MiB added", "Limit, MiB"], rows)


if __name__ == "__main__":
    main()
