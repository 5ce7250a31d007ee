"""Times many adapters under load, merged and not, beside one tenant and PEFT's mixed batches."""

import json
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import packwell as pw
from benchmarks.merging import contest
from benchmarks.merging.contest import UNMERGED, Contender
from benchmarks.merging.inputs import adapter_folder, base_folder, short_texts
from benchmarks.service.load_generator import Request, load
from packwell.operators import cpu_quota
from tests.models.minilm_adapter import EVERY_LINEAR, QUERY_AND_VALUE
from tests.support.server import Server

_CLIENTS = 32
_PEFT_TENANTS = 32  # Each further adapter makes PEFT's loading and its every layer slower.
_CHECKED_TENANTS = 8
_ONE_TENANT, _PEFT = "packwell, all calls to one tenant", "PEFT, mixed batches"

Call = tuple[str, str]
"""A tenant's name and a text."""


def _settings(number: int) -> dict[str, object]:
    """Return a tenant's adapter. The first is typical, and the first eight have every kind."""
    return {
        "rank": (8, 4, 16)[number % 3],
        "modules": EVERY_LINEAR if number % 10 == 3 else QUERY_AND_VALUE,
        "use_dora": number % 11 == 5,
        "labels": 2 + (number // 3 + 4) % 9,
    }


def _calls(folders: Sequence[Path]) -> list[Call]:
    """Return 4,096 calls or more, in which each tenant has the same share, in a random order."""
    names = [folder.name for folder in folders] * -(-4096 // len(folders))
    shuffled = np.random.default_rng(0).permutation(names).tolist()
    return list(zip(shuffled, short_texts(len(names)), strict=True))


def _warm(server: Server, calls: Sequence[Call]) -> Contender:
    """Return a contender whose tenants are all loaded, and whose runs are planned."""
    names = sorted({name for name, _ in calls})
    for start in range(0, len(names), 50):
        body = {"model": names[start : start + 50], "input": "hello"}
        server.http.post("/v1/classify", json=body).raise_for_status()
    requests = [
        Request.of_document(server.port, "/v1/classify", model=name, input=text)
        for name, text in calls
    ]
    load(requests, _CLIENTS, 0.5)
    return Contender(requests, server)


@contextmanager
def _peft(work: Path, folders: Sequence[Path]) -> Iterator[Callable[[Sequence[Call]], list]]:
    """Run `peft_peer`, and yield a function that gives the probabilities for a batch."""
    arguments = [base_folder(work), str(cpu_quota()), *folders]
    command = [sys.executable, "-m", "benchmarks.peers.peft_peer", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as own:

        def classify(batch: Sequence[Call]) -> list:
            print(json.dumps(batch), file=own.stdin, flush=True)
            return json.loads(own.stdout.readline())

        yield classify


@dataclass
class _Batches(Contender):
    """Plays full batches, of one call for each client, with no server in between."""

    classify: Callable[[Sequence[Call]], list] | None = None

    def play(self, clients: int, seconds: float) -> None:
        times, started = [], time.perf_counter()
        while (sent := time.perf_counter()) < started + seconds or not times:
            start = len(self.times + times) % (len(self.requests) - clients)
            self.classify(self.requests[start : start + clients])
            times += [time.perf_counter() - sent] * clients
        self.rates.append(len(times) / (time.perf_counter() - started))
        self.times += times


def _check(work: Path, served: Sequence[tuple[Sequence[Call], Contender]]) -> None:
    """Compare answers that were given under load with `pw.Encoder`'s, for the first tenants."""
    cache, encoders = pw.WeightsCache(), {}
    for calls, contender in served:
        by_tenant = {}
        for place, result in contender.answered():
            name, text = calls[place]
            assert result["model"] == name
            by_tenant.setdefault(name, []).append((text, result["probs"]))
        assert by_tenant
        for name in sorted(by_tenant)[:_CHECKED_TENANTS]:
            if name not in encoders:
                encoders[name] = contest.adapted(work, work / "adapters" / name, cache)
            for text, probs in by_tenant[name][:8]:
                expected = encoders[name].classify(text).probs
                np.testing.assert_allclose(probs, expected, rtol=0, atol=contest.OWN_TOLERANCE)


def main(options: Namespace) -> None:
    work, numbers = options.work, range(options.tenants)
    folders = [adapter_folder(work, f"tenant-{n:04}", n, **_settings(n)) for n in numbers]
    plain = [folders[n] for n in numbers if not _settings(n)["use_dora"]][:_PEFT_TENANTS]
    with ExitStack() as stack:
        server = stack.enter_context(contest.packwell(work, "tenants"))
        contest.push_adapters(server, folders)
        plays = {"packwell": (server, _calls(folders))}
        if "unmerged" in options.contenders:
            other = stack.enter_context(contest.packwell(work, "tenants", "--max-batch-tokens", 1))
            plays[UNMERGED] = other, _calls(folders)
        if "one-tenant" in options.contenders:
            plays[_ONE_TENANT] = server, _calls(folders[:1])
        contenders = {name: _warm(*play) for name, play in plays.items()}
        if "peft" in options.contenders:
            classify, calls = stack.enter_context(_peft(work, plain)), _calls(plain)
            for call, probs in zip(calls, classify(calls[:_CLIENTS]), strict=False):
                ours = server.client.classify(*call).probs
                np.testing.assert_allclose(probs, ours, rtol=0, atol=contest.PEER_TOLERANCE)
            contenders[_PEFT] = _Batches(calls, classify=classify)
        for _ in range(options.rounds):
            for contender in contenders.values():
                contender.play(_CLIENTS, options.seconds)
        evictions = server.metric("packwell_model_evictions_total")
    _check(work, [(calls, contenders[name]) for name, (_, calls) in plays.items()])
    title = f"{len(folders):,} adapters, {_CLIENTS} clients, texts of 4 to 12 words"
    contest.print_rates(f"{title} (goals: 2.0 over unmerged, 0.8 over one tenant)", contenders)
    print(
        "\nRanks are 4, 8 and 16, with 2 to 10 labels. One adapter in 10 is on every linear layer,"
        "\nand the others on query and value. One in 11 is DoRA. The one tenant has rank 8, on"
        f"\nquery and value. Models evicted: {evictions:.0f}."
    )
    if _PEFT in contenders:
        print(
            f"PEFT is spared HTTP and DoRA, holds only {len(plain)} of the adapters, and always has"
            f"\na full batch of {_CLIENTS}. It tokenizes, and the heads are applied outside it."
        )
