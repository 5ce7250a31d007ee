"""Times what keys add to a small request, and shows how two keys share a server's compute."""

import statistics
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import orjson

from benchmarks.merging import contest
from benchmarks.merging.inputs import adapter_folder, short_texts
from benchmarks.parts import PartsParser
from benchmarks.service.load_generator import Connection, Request, load
from benchmarks.timing import print_table
from packwell.store import KeyRights, Store
from packwell.wire import tensors
from tests.server.samples import create_upsampler
from tests.server.tenants.support import ADMIN, bearer
from tests.support.server import Server

_MODELS = 100
_WARM_UP_SECONDS = 4
_SMALL = tensors.encode(
    {"parameters": {"binary_data_output": True}},
    "inputs",
    {"input": np.ones((1, 8, 8, 1), np.float32)},
    binary=["input"],
)
# The clients of the key with many models, those of the key with one, and the server's flags.
_CONTESTS = [
    (100, 32, []),
    (100, 8, []),
    (100, 2, []),
    (100, 1, []),
    (100, 8, ["--max-batch-tokens", 1]),
]


def _small_requests(server: Server, tokens: list[str]) -> list[Request]:
    """Return a request of 256 bytes with each token, or one with none."""
    return [
        Request.of(
            server.port, "/v2/models/up/infer", b"".join(_SMALL.chunks), _SMALL.headers | own
        )
        for own in list(map(bearer, tokens)) or [{}]
    ]


def overhead(options: Namespace) -> None:
    """Call the servers in turn, so that the machine's drift cancels. Each key takes its turn."""
    many = f"{options.keys:,} keys"
    cases = {"No keys": None, "No keys, again": None, many: {}}
    cases[f"{many}, each with a rate"] = {"requests_per_second": 1e6}
    with ExitStack() as stack:
        connections = {}
        for number, (case, limits) in enumerate(cases.items()):
            path, tokens = options.work / f"overhead-{time.time_ns()}-{number}", []
            with Store(path) as store:
                for key in range(0 if limits is None else options.keys):
                    rights = KeyRights(models=[f"tenant-{key}.*"], bases=["up"], **limits)
                    tokens.append(store.keys.put(f"tenant-{key}", rights).token)
            server = stack.enter_context(Server(path, env=ADMIN))
            create_upsampler(server.client, "up")
            requests = _small_requests(server, tokens)
            connections[case] = stack.enter_context(closing(Connection(*requests)))
        first, later = (_medians(connections, options.keys * n) for n in (1, 3))
    print("\nOne client, and 256 bytes to an operator (goal: at most 1.05 over no keys)\n")
    rows = [
        [
            case,
            f"{later[case] * 1e3:.3f}",
            f"{later[case] / later['No keys']:.3f}",
            f"{ms * 1e3:.3f}",
        ]
        for case, ms in first.items()
    ]
    print_table(["Server", "ms", "Over no keys", "A key's first, ms"], rows)


def _medians(connections: dict[str, Connection], calls: int) -> dict[str, float]:
    times = {case: [] for case in connections}
    for _ in range(0, calls, 50):
        for case, connection in connections.items():
            for _ in range(50):
                started = time.perf_counter()
                connection()
                times[case].append(time.perf_counter() - started)
    return {case: statistics.median(own) for case, own in times.items()}


def shares(options: Namespace) -> None:
    """Load one key's hundred adapters and another's one, and read their usage."""
    names = {"many": [f"many.{n}" for n in range(_MODELS)], "one": ["one.only"]}
    every_name = [name for own in names.values() for name in own]
    folders = [adapter_folder(options.work, name, n) for n, name in enumerate(every_name)]
    rows = []
    for *clients, flags in _CONTESTS:
        with contest.packwell(
            options.work, "keys", "--max-queue", 256, *flags, env=ADMIN
        ) as server:
            contest.push_adapters(server, folders)
            requests = [_text_requests(server, key, own) for key, own in names.items()]
            spent, answered = _steady_usage(server, requests, clients, options.seconds)
        rows.append(
            [
                f"{clients[0]} and {clients[1]}" + (", unmerged" if flags else ""),
                *(f"{share:.0%}" for share in spent / spent.sum()),
                *(f"{count / options.seconds:.0f}" for count in answered),
            ]
        )
    print(f"\nA key with {_MODELS} busy adapters, and a key with one (goal: 40 to 60% each)\n")
    print_table(["Clients", "Compute: many", "One", "Requests/s: many", "One"], rows)


def _text_requests(server: Server, key: str, models: list[str]) -> list[Request]:
    if any(each["name"] == key for each in server.client.keys()):  # noqa: SIM118
        server.client.revoke_key(key)
    headers = bearer(server.client.create_key(key, [f"{key}.*"])["token"])
    calls = (
        {"model": models[n % len(models)], "input": text}
        for n, text in enumerate(short_texts(1000))
    )
    return [Request.of(server.port, "/v1/classify", orjson.dumps(call), headers) for call in calls]


def _steady_usage(
    server: Server, requests: list[list[Request]], clients: list[int], seconds: float
) -> np.ndarray:
    """Return both keys' compute seconds and their requests, while both are under full load."""

    def usage() -> np.ndarray:
        by_key = [server.client.usage(key=key) for key in ("many", "one")]
        fields = "compute_seconds", "requests"
        return np.array([[sum(row[f] for row in rows) for rows in by_key] for f in fields])

    with ThreadPoolExecutor(len(clients)) as pool:
        loads = pool.map(load, requests, clients, [_WARM_UP_SECONDS + seconds + 1] * len(clients))
        time.sleep(_WARM_UP_SECONDS)
        before = usage()
        time.sleep(seconds)
        used = usage() - before
        list(loads)  # This raises if a request was refused.
    return used


def main() -> None:
    parser = PartsParser(__doc__, {"overhead": overhead, "shares": shares})
    parser.add_argument("--keys", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=20, help="of each contest")
    parser.run(parser.options(sys.argv[1:]))


if __name__ == "__main__":
    main()
