"""Starts packwell's servers, and puts contenders under load in turn."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import orjson

import packwell as pw
from benchmarks.merging.inputs import BASE, base_folder
from benchmarks.service.load_generator import Request, load
from benchmarks.service.serving import latencies
from benchmarks.timing import print_table
from tests.support.server import Server

UNMERGED = "packwell, --max-batch-tokens 1"
OWN_TOLERANCE, PEER_TOLERANCE = 1e-6, 1e-4
INT8_PEER_TOLERANCE = 0.05
_HISTOGRAMS = [f"packwell_run_{x}" for x in ("tokens_count", "tokens_sum", "tenants_sum")]


@contextmanager
def packwell(
    work: Path, store: str, *flags: object, precision: str | None = None, **options: object
) -> Iterator[Server]:
    """Run a server that has the base model. It logs each request, which the peers do not."""
    with Server(work / "stores" / store, *flags, **options) as server:
        if BASE not in model_names(server):
            server.client.push_model(BASE, base_folder(work), precision=precision)
        yield server


def model_names(server: Server) -> set[str]:
    return {model["name"] for model in server.client.models()}


def push_adapters(server: Server, folders: Sequence[Path]) -> None:
    """Push those that the store lacks, each under its folder's name."""
    known = model_names(server)
    for folder in folders:
        if folder.name not in known:
            server.client.push_adapter(folder.name, folder, base=BASE, allow_other_base=True)


def adapted(work: Path, adapter: Path, cache: pw.WeightsCache) -> pw.Encoder:
    return pw.Encoder(base_folder(work), adapter=adapter, allow_other_base=True, cache=cache)


@dataclass
class Contender:
    """A server's requests, and what they have measured. With `server`, its runs are counted."""

    requests: Sequence[Request]
    server: Server | None = None
    rates: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    answers: dict[Request, bytes] = field(default_factory=dict)
    runs: np.ndarray = field(default_factory=lambda: np.zeros(len(_HISTOGRAMS)))

    def play(self, clients: int, seconds: float) -> None:
        """Time one round, in which each client goes on from about where it had stopped."""
        start = len(self.times) // clients % len(self.requests)
        requests = [*self.requests[start:], *self.requests[:start]]
        before = self._histograms()
        time.sleep(0.1)  # The threads of the last contender spin for a while.
        rate, times = load(requests, clients, seconds, answers=self.answers)
        self.runs += self._histograms() - before
        self.rates.append(rate)
        self.times += times

    def _histograms(self) -> np.ndarray:
        # A thousand tenants have too many metrics to parse them all between rounds.
        lines = self.server.client.metrics().splitlines() if self.server else []
        return np.array(
            [sum(float(x.split()[-1]) for x in lines if x.startswith(name)) for name in _HISTOGRAMS]
        )

    def answered(self) -> Iterator[tuple[int, dict]]:
        """Yield the place of each request that was answered under load, and its result."""
        for place, request in enumerate(self.requests):
            if request in self.answers:
                yield place, orjson.loads(self.answers[request])["data"][0]


def print_rates(title: str, contenders: Mapping[str, Contender]) -> None:
    """Print each one's best rate, and its latencies in all rounds. The first is packwell."""
    ours, rows = max(next(iter(contenders.values())).rates), []
    for name, each in contenders.items():
        runs, *sums = each.runs
        means = [f"{total / runs:.1f}" if runs else "-" for total in sums]
        rate = max(each.rates)
        rows.append([name, f"{rate:.1f}", *latencies(each.times), *means, f"{ours / rate:.2f}"])
    print(f"\n{title}\n")
    columns = ["Requests/s", "p50 ms", "p99 ms", "Tokens a run", "Tenants a run", "Ours over it"]
    print_table(["Server", *columns], rows)
