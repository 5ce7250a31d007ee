"""The service over loopback HTTP: python -m benchmarks.serving [overhead|scaling|resnet|idle]..."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import packwell as pw
from benchmarks.serving_load import Connection, Request, load
from benchmarks.timing import print_table, race
from packwell.operators import cpu_quota
from tests.support import zoo
from tests.support.server import Server

# 64 channels to 16 at twice the size: the answer is as long as the request, like an echo.
WEIGHTS = np.random.default_rng(0).standard_normal((16, 2, 2, 64), np.float32)
ROUNDS = 4


@contextmanager
def packwell(*flags: object) -> Iterator[Server]:
    """With its default settings, so it logs each request, which the peers do not."""
    with tempfile.TemporaryDirectory() as store, Server(store, *flags) as server:
        server.client.create_operator("up", "deconvolution2d", WEIGHTS, stride=2)
        yield server


@contextmanager
def peer(*arguments: object) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "benchmarks.serving_peer", listener.fileno(), *arguments]
        with subprocess.Popen([*map(str, command)], pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.terminate()


def image(height: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, height, width, 64), np.float32)


def overhead() -> None:
    print("A binary request, against a bare FastAPI echo of its bytes plus the compute (1 thread)")
    operator, pool, rows = pw.Deconvolution2D(WEIGHTS, stride=2), pw.ThreadPool(1), []
    with packwell("--threads", 1) as server, peer() as echo_port:
        for x in (image(1, 1), image(16, 16), image(48, 49), image(152, 155)):
            plan = operator.setup(x.shape, pool=pool)
            out = plan.run(x)
            ours = Connection(Request.of_tensors(server.port, "up", {"input": x}))
            echo = Connection(Request.of(echo_port, "/echo", x.tobytes()))
            assert ours()[-out.nbytes :] == out.tobytes()
            contenders = {"ours": ours, "echo": echo}
            contenders["compute"] = lambda plan=plan, x=x, out=out: plan.run(x, out=out)
            t = race(contenders, seconds=0.1)
            ratio = t["ours"] / (t["echo"] + t["compute"])
            rows.append([f"{x.nbytes:,}", *(f"{s * 1e3:.3f}" for s in t.values()), f"{ratio:.2f}"])
    print_table(["Bytes", "packwell ms", "Echo ms", "Compute ms", "Ratio (goal: 1.3)"], rows)


def scaling() -> None:
    print("A request of 0.6 MB of floats, and one of ten times that")
    rows = []
    with packwell("--threads", 1) as server:
        for form, make in (("binary", Request.of_tensors), ("JSON", Request.of_json)):
            sizes = {"usual": image(48, 49), "tenfold": image(480, 49)}
            calls = {k: Connection(make(server.port, "up", {"input": x})) for k, x in sizes.items()}
            t = race(calls, rounds=2)
            growth = t["tenfold"] / t["usual"]
            rows.append([form, *(f"{s * 1e3:.1f}" for s in t.values()), f"{growth:.1f}"])
    print_table(["Form", "0.6 MB ms", "6 MB ms", "Growth"], rows)


def resnet() -> None:
    """The rate is the best round's, and the latencies are of all rounds."""
    threads, model, rows = cpu_quota(), zoo.MODELS["resnet18"], []
    print(f"ResNet-18, binary bodies, against FastAPI round ONNX Runtime ({threads} threads each)")
    inputs = model.inputs()
    (x,) = inputs.values()
    with packwell() as server, peer(model.path(), threads) as peer_port:
        server.client.push_model("resnet", model.path())
        requests = {
            "packwell": Request.of_tensors(server.port, "resnet", inputs),
            "peer, thread pool": Request.of(peer_port, "/infer", x.tobytes()),
            "peer, on the loop": Request.of(peer_port, "/infer-on-loop", x.tobytes()),
        }
        found, *expected = (np.frombuffer(Connection(r)()[-4000:], "f4") for r in requests.values())
        np.testing.assert_allclose(found, expected[0], atol=2e-3 * np.ptp(expected[0]))
        for clients in (1, 16):
            rates, times = dict.fromkeys(requests, 0.0), {name: [] for name in requests}
            for _ in range(ROUNDS):
                for name, request in requests.items():
                    time.sleep(0.1)  # ONNX Runtime's threads spin for a while after a run.
                    rate, some = load(request, clients, seconds=1)
                    rates[name] = max(rates[name], rate)
                    times[name] += some
            for name, rate in rates.items():
                latencies = (f"{s * 1e3:.1f}" for s in np.percentile(times[name], [50, 99]))
                ratio = rates["packwell"] / rate
                rows.append([name, str(clients), f"{rate:.1f}", *latencies, f"{ratio:.2f}"])
    print_table(["Server", "Clients", "Requests/s", "p50 ms", "p99 ms", "Ours over it"], rows)


def idle(seconds: int = 5) -> None:
    def cpu_seconds(pids: set[int]) -> float:
        fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
        return sum(int(f[11]) + int(f[12]) for f in fields) / os.sysconf("SC_CLK_TCK")

    with packwell() as server:
        server.client.run("up", image(64, 64))
        pids = {server.process.pid, *server.worker_pids}
        before = cpu_seconds(pids)
        time.sleep(seconds)
        share = (cpu_seconds(pids) - before) / seconds
    print(f"Idle for {seconds} s after a run: {share:.1%} of a core (goal: under 1%)")


PARTS = {part.__name__: part for part in (overhead, scaling, resnet, idle)}


def main(parts: Sequence[str] = ()) -> None:
    for name in parts or PARTS:
        PARTS[name]()
        print()


if __name__ == "__main__":
    main(sys.argv[1:])
