"""Measures the memory, uploads, loads and restarts of many fine-tunes of MiniLM on one server."""

import argparse
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import helper, numpy_helper

import packwell as pw
from benchmarks.models.memory import pss
from benchmarks.timing import print_table, race
from tests.graph.models import noise, reference
from tests.ops.browser import bytes_of_a_refresh, chromium, console
from tests.ops.console.figures import assert_figures_are_the_apis
from tests.ops.console.user import User
from tests.support import published
from tests.support.server import Server, wait_until

MIB = 1 << 20
_BUDGET = 512 * MIB
_CLASSES = 10
_RERANKER = "reranker.legacy.eager"
_SECONDS_UNTIL_DRAWN = """async (part) => {
    while (!document.querySelector(part)) await new Promise(requestAnimationFrame);
    return performance.now() / 1000;
}"""


def _feeds(tokens: int = 16) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _server_pss(server: Server) -> int:
    return sum(map(pss, {server.process.pid, *server.worker_pids}))


def _disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


def _logged_ms(server: Server, method: str) -> list[float]:
    """Return the server's logged time for each request to /api/v1 with this method."""
    return [
        e["ms"]
        for e in server.events("request")
        if e["method"] == method and "/api/v1/" in e["path"]
    ]


class Heads:
    """MiniLM with a classifier on its first token. Each tenant's file differs in that alone."""

    def __init__(self) -> None:
        model, marks = onnx.load(published.FILES["minilm"].path()), self._head(2**31)
        graph = model.graph
        graph.initializer.extend(map(numpy_helper.from_array, (*marks, np.array(0)), "wbz"))
        graph.node.append(
            helper.make_node("Gather", [graph.output[0].name, "z"], ["first"], axis=1)
        )
        graph.node.append(helper.make_node("Gemm", ["first", "w", "b"], ["logits"], transB=1))
        graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", 1, [None, _CLASSES]))
        self._file = bytearray(model.SerializeToString())
        self._offsets = [self._file.rindex(mark.tobytes()) for mark in marks]

    def file(self, tenant: int) -> memoryview:
        """Return a tenant's ONNX file. The next call overwrites it."""
        for offset, tensor in zip(self._offsets, self._head(tenant), strict=True):
            self._file[offset : offset + tensor.nbytes] = tensor.tobytes()
        return memoryview(self._file)

    @staticmethod
    def _head(tenant: int) -> tuple[np.ndarray, np.ndarray]:
        return noise(_CLASSES, 384, seed=tenant), noise(_CLASSES, seed=tenant)


def _peer(count: int) -> tuple[float, float]:
    """Return the bytes that a tenant adds to ONNX Runtime, and the seconds to open one."""
    import onnxruntime

    heads, sessions, times = Heads(), [], []
    with tempfile.NamedTemporaryFile() as file:
        before = pss()
        for tenant in range(count):
            Path(file.name).write_bytes(heads.file(tenant))
            times.append(_seconds(lambda: sessions.append(onnxruntime.InferenceSession(file.name))))
            sessions[-1].run(None, _feeds())
        return (pss() - before) / count, statistics.median(times)


def heads(folder: Path, count: int) -> Iterator[Sequence[str]]:
    """Yield the table's rows for `count` tenants that differ only in their classifier."""
    files, feeds, names = Heads(), _feeds(), [f"head-{n}" for n in range(count)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        peer_bytes, peer_seconds = pool.apply(_peer, [10])
    with Server(folder / "heads") as server:
        empty = _server_pss(server)
        answers = [server.client.push_model(name, files.file(n)) for n, name in enumerate(names)]
        outputs = [server.client.infer(name, feeds)["logits"] for name in names]
        for tenant in (0, 1, count - 1):
            expected = reference(bytes(files.file(tenant)), feeds)["logits"]
            assert published.relative_error(outputs[tenant], expected) < 1e-3
        base = answers[-1]["cache"]["bytes_shared"]
        head = answers[-1]["cache"]["bytes"] - base
        added = _server_pss(server) - empty
        asking, putting = (statistics.median(_logged_ms(server, m)[1:]) for m in ("POST", "PUT"))
    yield "One base, MiB", f"{base / MIB:.1f}", ""
    yield "A tenant's own packed bytes, KiB", f"{head / 1024:.1f}", ""
    yield f"PSS added by {count} tenants, MiB", f"{added / MIB:.0f}", f"{peer_bytes / MIB:.0f} each"
    yield (
        "Of that for each, beyond the base and its own bytes, MiB",
        f"{((added - base) / count - head) / MIB:.3f}",
        "",
    )
    yield (
        "The store on disk, MiB",
        f"{_disk_bytes(folder / 'heads') / MIB:.0f}",
        f"{len(files.file(0)) / MIB:.0f} each",
    )
    yield "A further upload, KiB", f"{answers[-1]['bytes_sent'] / 1024:.0f}", ""
    yield (
        "Both its requests in the server, or opening it, ms",
        f"{asking + putting:.1f}",
        f"{peer_seconds * 1e3:.0f}",
    )
    with Server(folder / "none", "--workers", 2) as server:
        wait_until(lambda: len(server.events("ready")) == 2)
        empty = _server_pss(server)
    with Server(folder / "heads", "--workers", 2) as server, ThreadPoolExecutor(4) as threads:
        wait_until(lambda: server.metric("packwell_model_loads_total") >= 2 * count, timeout=600)
        list(threads.map(partial(_call_anew, server.url, feeds), names))
        yield (
            "PSS added with all loaded in each of two workers, MiB",
            f"{(_server_pss(server) - empty) / MIB:.0f}",
            "",
        )


def _call_anew(url: str, feeds: dict[str, np.ndarray], name: str) -> None:
    with pw.Client(url) as client:  # A new connection may reach either worker.
        client.infer(name, feeds)


def write_adapter(folder: Path, tenant: int) -> Path:
    """Write the reranker's adapter to `folder`, with noise that depends on the tenant."""
    model, rng = published.adapter("reranker"), np.random.default_rng(tenant)
    tensors = safetensors.numpy.load_file(model / "adapter_model.safetensors")
    changed = {
        name: x + 0.01 * rng.standard_normal(x.shape, np.float32) for name, x in tensors.items()
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(changed, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_bytes((model / "adapter_config.json").read_bytes())
    return folder


def _console(browser: object, server: Server) -> Iterator[Sequence[str]]:
    """Yield the console's load times. The first visit makes the server read its catalogue."""
    for visit in ("first", "later"):
        with console(browser, server.url) as page:
            times = []
            for part in ("#registrations td", ".map .name"):
                times.append(f"{page.evaluate(_SECONDS_UNTIL_DRAWN, part):.2f}")
            size = bytes_of_a_refresh(page)
            if visit == "later":
                assert_figures_are_the_apis(User(page, "mouse"), server)
        yield (
            f"The console's totals and table, then its families, {visit} visit, s",
            " and ".join(times),
        )
    yield "A refresh of it, KB", f"{size / 1000:.1f}"


def adapters(folder: Path, count: int) -> Iterator[Sequence[str]]:
    """Yield the table's rows for `count` adapters under a memory budget."""
    base, feeds, flags = published.exported(_RERANKER), _feeds(), ["--memory-budget", _BUDGET]
    browsing = chromium() if shutil.which("chromium") else nullcontext()
    with browsing as browser, Server(folder / "adapters", *flags) as server:
        empty, client = _server_pss(server), server.client
        client.push_model("reranker", base)
        for tenant in range(count):
            client.push_adapter(
                f"a{tenant}", write_adapter(folder / "own", tenant), base="reranker"
            )
        times = _logged_ms(server, "PUT")[1:]
        early, late = statistics.median(times[75:125]), statistics.median(times[-50:])
        yield f"Registering the 100th and the {count}th, ms", f"{early:.1f} and {late:.1f}"

        weights = 1 / np.arange(1, count + 1)
        drawn = np.random.default_rng(0).choice(count, count, p=weights / weights.sum())
        peak, cold, warm, outputs = 0, [], [], {}
        for turn, tenant in enumerate([*drawn, *range(count)]):
            outputs[tenant] = client.infer(f"a{tenant}", feeds)["logits"]
            if turn % 200 == 0:
                peak = max(peak, _server_pss(server))
        yield (
            "Requests, by Zipf's law and then each once",
            f"{server.metric('packwell_inferences_total', outcome='success'):.0f}",
        )
        yield "Failed", f"{server.metric('packwell_inferences_total', outcome='failure'):.0f}"
        yield (
            "Loads and evictions",
            " and ".join(
                f"{server.metric(f'packwell_model_{n}_total'):.0f}" for n in ("loads", "evictions")
            ),
        )
        yield "Peak PSS above an empty server, MiB", f"{(peak - empty) / MIB:.0f}"
        for tenant in range(min(count // 10, 500)):
            for times in (cold, warm):
                times.append(_seconds(partial(client.infer, f"a{tenant}", feeds)) * 1e3)
        for label, summarize in {
            "median": np.median,
            "99th percentile": partial(np.percentile, q=99),
        }.items():
            yield (
                f"A cold and a warm request, {label}, ms",
                f"{summarize(cold):.1f} and {summarize(warm):.1f}",
            )
        if browser:
            yield from _console(browser, server)
        last = reversed(range(count))
        for label, call in {
            "A scrape": client.metrics,
            "A cache's statistics": client.cache,
            "A page of 100 models": partial(
                server.http.get, f"/api/v1/models?limit=100&after=a{count // 2}"
            ),
            "Deleting": lambda: client.delete_model(f"a{next(last)}"),
        }.items():
            yield f"{label}, ms", f"{statistics.median(_seconds(call) for _ in range(9)) * 1e3:.1f}"
        process = Path(f"/proc/{server.process.pid}")
        mappings, files = (process / "maps").read_text().splitlines(), [*(process / "fd").iterdir()]
        yield "Mappings and open files", f"{len(mappings)} and {len(files)}"
    for tenant in (0, count // 2):
        expected = pw.Model(base, adapter=write_adapter(folder / "own", tenant)).run(feeds)
        np.testing.assert_allclose(outputs[tenant], expected["logits"], atol=1e-4)
    yield "The store on disk, MiB", f"{_disk_bytes(folder / 'adapters') / MIB:.0f}"
    starts = {name: list[float]() for name in ("adapters", "empty")}
    for name in [*starts] * 3:
        server = Server(folder / name, *flags)
        starts[name].append(_seconds(server.start))
        server.stop()
    yield (
        "Ready after a restart, and when empty, s",
        " and ".join(f"{min(times):.2f}" for times in starts.values()),
    )


def overheads(threads: int) -> Iterator[Sequence[str]]:
    """Yield the time of a run with an adapter over the time without."""
    pool, cache = pw.ThreadPool(threads), pw.WeightsCache()
    for name in (_RERANKER, f"{_RERANKER}.quantized"):
        for adapter in ("reranker", "reranker-everywhere"):
            models = [
                pw.Model(published.exported(name), cache=cache, pool=pool, adapter=folder)
                for folder in (None, published.adapter(adapter))
            ]
            runs = (
                {str(n): partial(m.run, _feeds(size)) for n, m in enumerate(models)}
                for size in (16, 128, 512)
            )
            times = [race(pair, 9, 0.1).values() for pair in runs]
            yield (
                f"{name} with {adapter}",
                str(threads),
                *(f"{adapted / base:.2f}" for base, adapted in times),
            )


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=1000)
    parser.add_argument("--adapters", type=int, default=10_000, help="each takes 0.7 MB of disk")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if options.heads:
            print_table(
                ["Own heads", "packwell", "ONNX Runtime"], heads(Path(folder), options.heads)
            )
        if options.adapters:
            print()
            print_table(
                ["Adapters, under 512 MiB", "packwell"], adapters(Path(folder), options.adapters)
            )
    print()
    rows = (row for threads in options.threads for row in overheads(threads))
    print_table(["Time over the base's", "Threads", "16 tokens", "128", "512"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
