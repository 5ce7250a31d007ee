"""Times the service over loopback: python -m benchmarks serving [one of PARTS]..."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np

import packwell as pw
from benchmarks.service.load_generator import Connection, GrpcRequest, Request, connect, load
from benchmarks.timing import print_table, race
from packwell.operators import cpu_quota
from tests.ops.support import free_port, running
from tests.support import zoo
from tests.support.environments import python_with
from tests.support.paths import ROOT
from tests.support.published import Feeds
from tests.support.server import Server

# 64 channels to 16 at twice the size: the answer is as long as the request, like an echo.
WEIGHTS = np.random.default_rng(0).standard_normal((16, 2, 2, 64), np.float32)
ROUNDS = 4


@contextmanager
def packwell(*flags: object) -> Iterator[Server]:
    """Run a server with its default settings. So it logs each request, which the peers do not."""
    with tempfile.TemporaryDirectory() as store, Server(store, *flags) as server:
        server.client.create_operator("up", "deconvolution2d", WEIGHTS, stride=2)
        yield server


@contextmanager
def peer(*arguments: object, module: str = "fastapi_peer") -> Iterator[int]:
    """Run a server of `benchmarks.peers` with these arguments, and yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            f"benchmarks.peers.{module}",
            listener.fileno(),
            *arguments,
        ]
        with subprocess.Popen([*map(str, command)], pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.terminate()


@contextmanager
def mlserver(model: Path, threads: int) -> Iterator[int]:
    """Run `mlserver_peer` in an environment of its own, and yield its gRPC port."""
    python = python_with("mlserver==1.7.1", f"onnxruntime=={version('onnxruntime')}")
    script = ROOT / "benchmarks/peers/mlserver_peer.py"
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-P", script, str(port), model, str(threads)]
        with running(command, Path(folder, "log"), cwd=folder):
            yield port


def image(height: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, height, width, 64), np.float32)


def overhead() -> None:
    print("A binary request, against a bare FastAPI echo of its bytes plus the compute (1 thread)")
    operator = pw.Deconvolution2D(WEIGHTS, stride=2)
    pool = pw.ThreadPool(1)
    rows = []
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
    print_table(["Bytes", "packwell ms", "Echo ms", "Compute ms", "Ratio (goal: 1.5)"], rows)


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
    threads, model = cpu_quota(), zoo.MODELS["resnet18"]
    print(f"ResNet-18, binary bodies, against FastAPI round ONNX Runtime ({threads} threads each)")
    with packwell() as server, peer(model.path(), threads) as peer_port:
        server.client.push_model("net", model.path())
        _compare(_over_http(server.port, peer_port, [model.inputs()]))


def minilm() -> None:
    threads, lengths = cpu_quota(), np.random.default_rng(0).permutation(np.arange(8, 129, 4))
    print(f"MiniLM on 8 to 128 tokens, against ONNX Runtime ({threads} threads each; goal: 1.3)")
    texts = [zoo.tokens((1, int(length))) for length in lengths]
    for text in texts:
        text["attention_mask"][:] = 1
    with (
        packwell("--grpc-port", 0) as server,
        peer(zoo.minilm(), threads) as peer_port,
        mlserver(zoo.minilm(), threads) as mlserver_port,
    ):
        server.client.push_model("net", zoo.minilm())
        _compare(_over_http(server.port, peer_port, texts))
        ports = {"packwell, gRPC": int(server.grpc.split(":")[1]), "MLServer, gRPC": mlserver_port}
        _compare(
            {
                k: [GrpcRequest.of_tensors(port, "net", x) for x in texts]
                for k, port in ports.items()
            }
        )


def _over_http(port: int, peer_port: int, inputs: Sequence[Feeds]) -> dict[str, list[Request]]:
    raw = [b"".join(x.tobytes() for x in feeds.values()) for feeds in inputs]
    return {
        "packwell": [Request.of_tensors(port, "net", feeds) for feeds in inputs],
        "FastAPI, thread pool": [Request.of(peer_port, "/infer", body) for body in raw],
        "FastAPI, on the loop": [Request.of(peer_port, "/infer-on-loop", body) for body in raw],
    }


def _compare(servers: Mapping[str, Sequence[Request]]) -> None:
    """Print each server's best rate and its latencies in all rounds. The first is packwell."""
    ours, *others = (np.frombuffer(connect(r[0])()[-4000:], "f4") for r in servers.values())
    for expected in others:
        np.testing.assert_allclose(ours, expected, atol=2e-3 * np.ptp(expected))
    rows = []
    for clients in (1, 16):
        rates, times = dict.fromkeys(servers, 0.0), {name: [] for name in servers}
        for _ in range(ROUNDS):
            for name, requests in servers.items():
                time.sleep(0.1)  # ONNX Runtime's threads spin for a while after a run.
                rate, round_times = load(requests, clients, seconds=1.5)
                rates[name] = max(rates[name], rate)
                times[name] += round_times
        for name, rate in rates.items():
            ratio = next(iter(rates.values())) / rate
            rows.append(
                [name, str(clients), f"{rate:.1f}", *latencies(times[name]), f"{ratio:.2f}"]
            )
    print_table(["Server", "Clients", "Requests/s", "p50 ms", "p99 ms", "Ours over it"], rows)


def latencies(times: Sequence[float]) -> list[str]:
    return [f"{seconds * 1e3:.1f}" for seconds in np.percentile(times, [50, 99])]


def fairness() -> None:
    """Time tenants beside each other. A refused request ends this with an error."""
    models = {"large": "resnet50", "small": "text-direction", "a": "resnet18", "b": "resnet18"}
    with packwell() as server, ThreadPoolExecutor(1) as background:
        requests = {}
        for name, model in models.items():
            server.client.push_model(name, zoo.MODELS[model].path())
            requests[name] = [Request.of_tensors(server.port, name, zoo.MODELS[model].inputs())]
            load(requests[name], 2, seconds=0.5)

        print("The text direction classifier 20 times a second, and 32 clients of ResNet-50")
        quiet = load(requests["small"], 1, 5, period=0.05)[1]
        busy, alone, beside = [], [], []
        for _ in range(ROUNDS):
            alone.append(load(requests["large"], 32, 5)[0])
            large = background.submit(load, requests["large"], 32, 5)
            time.sleep(0.5)  # They start with 32 bodies at once, and then go on one at a time.
            busy += load(requests["small"], 1, 5, period=0.05)[1]
            beside.append(large.result()[0])
        rows = [
            ["Each alone", *latencies(quiet), f"{np.mean(alone):.1f}"],
            ["Together", *latencies(busy), f"{np.mean(beside):.1f}"],
        ]
        print_table(["", "Small p50 ms", "p99 ms (goal: 20)", "ResNet-50 requests/s"], rows)
        print(f"ResNet-50 keeps {sum(beside) / sum(alone):.0%} of its rate (goal: 90%)")

        crowd = background.submit(load, requests["b"], 31, 8)
        rates = load(requests["a"], 1, 8)[0], crowd.result()[0]
        shares = " and ".join(f"{rate / sum(rates):.0%}" for rate in rates)
        print(f"Two ResNet-18 tenants with 1 and 31 clients get {shares} of the runs (goal: 35%)")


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


PARTS = {part.__name__: part for part in (overhead, scaling, resnet, minilm, fairness, idle)}


def main(parts: Sequence[str] = ()) -> None:
    for name in parts or PARTS:
        PARTS[name]()
        print()


if __name__ == "__main__":
    main(sys.argv[1:])
