"""Times hosts that share a bucket of many adapters: starts, pushes, first calls and changes."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import packwell as pw
from benchmarks.service.load_generator import Connection, Request
from benchmarks.timing import print_table
from packwell.store.registry.values import NAME
from packwell.store.remote.bucket import Bucket
from packwell.store.remote.log import Log
from tests.models.minilm_adapter import MINILM, minilm_adapter
from tests.support import s3
from tests.support.server import Server, wait_until

_BASE, _TEXT = "all-MiniLM-L6-v2", "I was charged twice for one order"
_PUSHED, _TIMED = 110, 21  # The timed pushes are the last, which centre on the hundredth.
_NAMES_PER_ENTRY = 20
_CHANGES = 10

Row = tuple[str, str, str]


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _push(server: Server, work: Path, numbers: range) -> float:
    """Push tenants with weights of their own, and return the median time of the last ones."""
    folders = [minilm_adapter(work / f"tenant-{number}", number) for number in numbers]
    times = [_seconds(partial(server.client.push_adapter, f.name, f)) for f in folders]
    return statistics.median(times[-_TIMED:])


def _add_copies(url: str, count: int) -> None:
    """Write further names into the log, for the same files, since pushing each would take hours."""
    with closing(Bucket(url)) as bucket:
        log = Log(bucket)
        position, state = log.newer_than(0)
        for start in range(0, count, _NAMES_PER_ENTRY):
            numbers = range(start, min(count, start + _NAMES_PER_ENTRY))
            entry = {f"{NAME}copy-{n}": state[f"{NAME}tenant-{n % _PUSHED}"] for n in numbers}
            position += 1
            assert log.append(position, entry)
            log.write_snapshot(position)


def _call(server: Server, name: str) -> Connection:
    return Connection(Request.of_document(server.port, "/v1/classify", model=name, input=_TEXT))


def _first_calls(server: Server) -> Iterator[Row]:
    server.client.embed(_BASE, _TEXT)
    added = []
    for number in range(_PUSHED):
        with closing(_call(server, f"tenant-{number}")) as call:
            added.append(1e3 * (_seconds(call) - _seconds(call)))
    first, *others = added
    median, slowest = statistics.median(others), max(others)
    yield (
        "A tenant's first call over a warm one, ms: median, most",
        f"{median:.0f}, {slowest:.0f}",
        "50",
    )
    yield "The same for a host's first adapter of its kind, ms", f"{first:.0f}", "50"


def _warm_calls(with_remote: Server, without: Server) -> Row:
    with closing(_call(with_remote, "tenant-0")) as one, closing(_call(without, "tenant-0")) as two:
        times = [(_seconds(one), _seconds(two)) for _ in range(2000)]
    ours, other = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
    return "A warm call over one with no remote", f"{ours / other:.2f} ({ours:.2f} ms)", "1.0"


def _delays(first: Server, second: Server, work: Path) -> Iterator[Row]:
    """Time how long a change on one host takes to hold on the other."""

    def is_refused(client: pw.Client) -> bool:
        try:
            return not client.classify("tenant-0", _TEXT)
        except pw.Unauthorized:
            return True

    def answers_as(expected: object) -> bool:
        return second.client.classify("changing", _TEXT).probs == expected

    replaced, revoked = [], []
    for number in range(_CHANGES):
        first.client.push_adapter("changing", work / f"tenant-{number}", version=1)
        expected = first.client.classify("changing", _TEXT).probs
        assert number or answers_as(expected), "a new name must be served at once"
        replaced.append(_seconds(partial(wait_until, partial(answers_as, expected))))
        with pw.Client(second.url, first.client.create_key("key", ["*"])["token"]) as client:
            assert not is_refused(client), "a new key must work at once"
            first.client.revoke_key("key")
            revoked.append(_seconds(partial(wait_until, partial(is_refused, client))))
    yield "Until a replacement answers elsewhere, s: most", f"{max(replaced):.2f}", "2"
    yield "Until a revoked key stops elsewhere, s: most", f"{max(revoked):.2f}", "2"


def _measure(work: Path, url: str, env: dict[str, str], adapters: int) -> Iterator[Row]:
    def host(name: str, *flags: str) -> Server:
        return Server(work / name, *flags, env=env | {"PACKWELL_ADMIN_TOKEN": "admin"})

    base, remote = ("--model", f"hf://{MINILM}"), ("--remote", url)
    with host("first", *base, *remote) as first:
        early = _push(first, work, range(_PUSHED))
    _add_copies(url, adapters - _PUSHED - _TIMED)
    with ExitStack() as stack:
        first, second, alone = host("first", *remote), host("second", *remote), host("alone")
        stack.enter_context(first)  # It loads what is on its disk, beside any pushes.
        wait_until(lambda: first.metric("packwell_model_loads_total") > _PUSHED)
        late = _push(first, work, range(_PUSHED, _PUSHED + _TIMED))
        yield "The last push over the hundredth", f"{late / early:.2f} ({1e3 * late:.0f} ms)", "1.5"
        starts = [_seconds(partial(stack.enter_context, each)) for each in (second, alone)]
        yield (
            "Ready from an empty disk, s (and with no remote)",
            "{:.2f} ({:.2f})".format(*starts),
            "5",
        )
        assert second.metric("packwell_registered", state="ready") == adapters + 1
        yield from _first_calls(second)
        alone.client.push_model(_BASE, f"hf://{MINILM}")
        alone.client.push_adapter("tenant-0", work / "tenant-0")
        yield _warm_calls(second, alone)
        yield from _delays(first, second, work)


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=100_000)
    adapters = parser.parse_args(arguments).adapters
    if not shutil.which("minio"):
        print("\nThe remote benchmark is skipped: it needs minio, from conda-forge's minio-server")
        return
    with tempfile.TemporaryDirectory() as folder, s3.minio(Path(folder, "minio")) as port:
        os.environ.update(env := s3.credentials(port))
        rows = list(_measure(Path(folder), s3.new_url(), env, adapters))
    print()
    print_table([f"{adapters:,} adapters in MinIO, on loopback", "packwell", "Goal"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
