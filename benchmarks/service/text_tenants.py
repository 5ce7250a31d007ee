"""Measures many adapters that take texts, on MiniLM's folder: pushes, memory and tokenizers."""

import argparse
import mmap
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import packwell as pw
from benchmarks.timing import print_table
from packwell.store import Store
from tests.models.minilm_adapter import MINILM, minilm_adapter
from tests.support.server import Server

_MIB = 1 << 20
_BASE, _SOURCE = "all-MiniLM-L6-v2", f"hf://{MINILM}"
_TEXT = "I was charged twice for one order"


def _resident_bytes(server: Server) -> int:
    """Return the server's RSS. Its PSS would change whenever another process maps its libraries."""
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * mmap.PAGESIZE


def _served(folder: Path, names: Sequence[str]) -> Iterator[Sequence[str]]:
    """Push each tenant to a server and call it. Yield the rows for its time and its memory."""
    seconds, probs, memory = [], [], []
    with Server(folder / "store", "--model", _SOURCE) as server:
        server.client.embed(_BASE, _TEXT)
        for seed, name in enumerate(names):
            adapter = minilm_adapter(folder / name, seed)
            started = time.perf_counter()
            pushed = server.client.push_adapter(name, adapter, labels=["no", "yes"])
            seconds.append(time.perf_counter() - started)
            probs.append(server.client.classify(name, _TEXT).probs)
            if name in (names[0], names[-1]):
                memory.append(_resident_bytes(server))
        assert not server.metric("packwell_model_evictions_total")
    for tenant in (0, -1):
        expected = pw.Encoder(_SOURCE, adapter=folder / names[tenant]).classify(_TEXT).probs
        np.testing.assert_allclose(probs[tenant], expected, rtol=0, atol=1e-6)
    first, last = memory
    own = pushed["cache"]["bytes"] - pushed["cache"]["bytes_shared"]
    yield "The server's RSS with one tenant, and with all, MiB", _both(first / _MIB, last / _MIB)
    yield "Added by each further tenant, MiB", f"{(last - first) / (len(names) - 1) / _MIB:.2f}"
    yield "Of that, its own packed weights, MiB", f"{own / _MIB:.2f}"
    pushes = 1000 * seconds[0], 1000 * statistics.median(seconds[1:])
    yield "The first push, and the median of the others, ms", _both(*pushes)


def _both(one: float, other: float) -> str:
    return f"{one:.0f} and {other:.0f}"


def _count_tokenizers(path: Path, names: Sequence[str]) -> int:
    """Load these models of a store at once, as its server does, and count their tokenizers."""
    with Store(path) as store:
        readers = [store.get(name).runner.task_and_reader()[1] for name in names]
        return len({id(reader.shared.backend) for reader in readers})


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=1000, help="each takes 1 MB of disk")
    count = parser.parse_args(arguments).tenants
    if count < 2:
        parser.error("--tenants must be 2 or more")
    names = [f"tenant-{number}" for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        rows = list(_served(Path(folder), names))
        tokenizers = _count_tokenizers(Path(folder, "store"), [_BASE, *names])
    rows.insert(0, ["Tokenizers in memory, with the base's", str(tokenizers)])
    print()
    print_table([f"{count} tenants that take texts", "packwell"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
