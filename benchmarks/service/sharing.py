"""Measures how many copies of the weights a server's workers hold.

Two servers run the same layers, one with 200 MB of weights and one with almost none. The
difference in their proportional set size (PSS) is what the weights cost, heap included.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import packwell as pw
from tests.support.server import Server, wait_until

CHANNELS = 512  # 2 x 2 kernels of 512 by 512 channels: 4 MiB an operator.


def pss_bytes(server: Server) -> Counter[str]:
    """Return the PSS by kind. Libraries are apart, since other processes change their share."""
    sizes: Counter[str] = Counter()
    for pid in {server.process.pid, *server.worker_pids}:
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            label = line.split()[0]
            if not label.endswith(":"):
                kind = _kind_of_mapping(line)
            elif label == "Pss:":
                sizes[kind] += int(line.split()[1]) * 1024
    return sizes


def _kind_of_mapping(line: str) -> str:
    if "/entries/" in line:
        return "entries"
    return "libraries" if "/" in line else "heap"


def mapped_entries(pid: int) -> int:
    return Path(f"/proc/{pid}/maps").read_text().count("/entries/")


def run_everywhere(server: Server, count: int) -> None:
    """Run each operator over new connections, until every worker has run them all."""
    x = np.ones((1, 2, 2, CHANNELS), np.float32)

    def one_more_pass() -> bool:
        with pw.Client(server.url) as client:
            for index in range(count):
                client.run(f"up{index}", x)
        return all(mapped_entries(pid) == count for pid in server.worker_pids)

    wait_until(one_more_pass, "every worker to map every entry")


def measure(count: int, workers: int) -> dict[str, Counter[str]]:
    """Return the PSS with `count` operators, as registered over HTTP and after a restart."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as store:
        with Server(store, "--workers", workers) as server:
            for index in range(count):
                weights = random.standard_normal((CHANNELS, 2, 2, CHANNELS), np.float32)
                server.client.create_operator(f"up{index}", "deconvolution2d", weights, stride=2)
            run_everywhere(server, count)
            registered = pss_bytes(server)
        with Server(store, "--workers", workers) as server:
            run_everywhere(server, count)
            return {"after registering": registered, "after a restart": pss_bytes(server)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--megabytes", type=int, default=200)
    options = parser.parse_args()
    operator_bytes = CHANNELS * 2 * 2 * CHANNELS * 4
    count = round(options.megabytes * 10**6 / operator_bytes)
    # Fills the code cache, so that neither server below compiles more than the other.
    measure(1, 1)
    base, loaded = measure(1, options.workers), measure(1 + count, options.workers)
    print(f"{count * operator_bytes / 1e6:.0f} MB of weights, {options.workers} workers")
    print(f"{'PSS added, MB':18}{'entries':>10}{'heap':>10}{'libraries':>10}{'copies':>10}")
    for moment in base:
        added = [
            loaded[moment][kind] - base[moment][kind] for kind in ("entries", "heap", "libraries")
        ]
        sizes = "".join(f"{size / 1e6:10.1f}" for size in added)
        print(f"{moment:18}{sizes}{sum(added) / (count * operator_bytes):10.2f}")


if __name__ == "__main__":
    main()
