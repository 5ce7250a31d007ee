"""Sends a server small inputs that could cost a great deal, while a liveness probe runs."""

import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from benchmarks.timing import print_table
from tests.graph import costly
from tests.server.samples import INPUT, NPY, npy
from tests.support.server import Server, wait_until

_RESIZE = "/api/v1/operators/resize/run"


def _inputs(server: Server) -> dict[str, Callable[[], object]]:
    """Each sends one input, and returns its outcome."""

    def status(method: str, path: str, content: bytes, **headers: str) -> int:
        return server.http.request(method, path, content=content, headers=headers).status_code

    def cut_off(sent: bytes) -> str:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(sent)
            return connection.recv(12)[9:].decode() or "closed"

    def never_read() -> str:
        body = npy(INPUT)
        head = f"POST {_RESIZE}?output_size=14000 HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        with ExitStack() as stack:
            for _ in range(3):
                deaf = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                deaf.sendall(head.encode() + body)
                deaf.recv(1)
            wait_until(lambda: status("POST", f"{_RESIZE}?output_size=2", body) == 200)
        return "freed"

    put, infer = partial(status, "PUT", "/api/v1/models/m"), "/v2/models/padded/infer"
    keys = b"{%b}" % b",".join(b'"%x":0' % n for n in range(2_000_000))
    tensor = b'{"inputs":[{"name":"input","datatype":"FP32","shape":[1,2,%d,1],"data":[%b1]}]}'
    floats = partial(status, "POST", f"{_RESIZE}?output_size=2")
    large = partial(status, "POST", f"{_RESIZE}?output_size=3000", npy(INPUT), **NPY)
    return {
        "24 nested functions": partial(put, costly.nested_functions()),
        "12 folded ranges": partial(put, costly.folded_ranges()),
        "20 pads to 16 million": partial(status, "POST", infer, npy(np.float32([1]))),
        "Two million unknown keys": partial(floats, keys),
        "A tensor of that size": partial(floats, tensor % (950_000, b"0.1234567," * 1_899_999)),
        "A tensor of 60 MB": partial(floats, tensor % (15_000_000, b"1," * 29_999_999)),
        "A 36 MB answer": partial(large, **{"Accept-Encoding": "identity"}),
        "The same, accepting gzip": partial(large, **{"Accept-Encoding": "gzip"}),
        "Three unread answers of 784 MB": never_read,
        "Unfinished headers": partial(cut_off, b"GET / HTTP/1.1\r\n"),
        "An idle connection": partial(cut_off, b""),
    }


def _measure(server: Server, send: Callable[[], object]) -> list[str]:
    process, done, waits = Path(f"/proc/{server.process.pid}"), threading.Event(), [0.0]

    def peak_mib() -> float:
        return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    def probe() -> None:
        with httpx.Client(base_url=server.url, trust_env=False, verify=False, timeout=60) as http:
            while not done.wait(0.01):
                waits.append(http.get("/v2/health/live").elapsed.total_seconds())

    (process / "clear_refs").write_text("5")  # Resets the peak.
    before, prober = peak_mib(), threading.Thread(target=probe)
    prober.start()
    started = time.perf_counter()
    outcome, seconds = send(), time.perf_counter() - started
    done.set()
    prober.join()
    return [str(outcome), f"{seconds:.2f}", f"{peak_mib() - before:.0f}", f"{max(waits):.2f}"]


def main() -> None:
    timeouts = [f"--{stage}-timeout=3" for stage in ("idle", "header", "send")]
    with tempfile.TemporaryDirectory() as store, Server(store, *timeouts) as server:
        server.client.create_operator("resize", "resize_bilinear2d")
        server.client.run("resize", INPUT, output_size=2)
        server.client.push_model("padded", costly.padded_sums())
        rows = [[name, *_measure(server, send)] for name, send in _inputs(server).items()]
    print("\nCostly inputs, with timeouts of 3 seconds\n")
    print_table(["Input", "Outcome", "Seconds", "Peak MiB added", "Slowest probe, seconds"], rows)


if __name__ == "__main__":
    main()
