"""Times the 12-layer MiniLM in one process: beside peers, under adapters, and saved in bf16."""

import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

import packwell as pw
from benchmarks.merging.inputs import adapter_folder, base_folder, ctranslate2_folder, kept
from benchmarks.peers.ctranslate2_peer import ctranslate2_runs
from benchmarks.peers.runtimes import onnxruntime_run, openvino_run
from benchmarks.precision.answers import weight_bytes
from benchmarks.timing import print_table, race, summary, threads_label
from tests.models.minilm_adapter import EVERY_LINEAR
from tests.support import published

Feeds = dict[str, np.ndarray]
Runs = Mapping[str, Callable[[], object]]


def _texts(count: int, tokens: int) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 20000, (count, tokens))
    return {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}


def _run(encoder: pw.Encoder, feeds: Feeds) -> Callable[[], np.ndarray]:
    return lambda: next(iter(encoder.model.run(feeds).values()))


def _race(title: str, cases: Iterator[tuple[str, Runs]], rounds: int, ratio: Callable) -> None:
    """Print each case's times, and the `ratio` of them."""
    rows, ratios = [], []
    for size, runs in cases:
        times = race(runs, rounds, seconds=0.1).values()
        ratios.append(ratio(*times))
        rows.append([size, *(f"{1000 * seconds:.2f}" for seconds in times), f"{ratios[-1]:.2f}"])
    print(f"\n{title}: {summary(ratios)}\n")
    print_table(["Texts x tokens", *(f"{name} ms" for name in runs), "Ratio"], rows)


def beside_peers(options: Namespace) -> None:
    """ONNX Runtime gets what its dynamic quantizer writes, and OpenVINO a calibrated file."""
    base = base_folder(options.work)
    steps = "quantized", "optimized.quantized", "calibrated"
    dynamic, fused, static = (published.exported(f"minilm.legacy.eager.{step}") for step in steps)
    wide = pw.Encoder(base)

    def cases(threads: int) -> Iterator[tuple[str, Runs]]:
        ours = pw.Encoder(base, precision="int8", pool=pw.ThreadPool(threads))
        (ctranslate2,) = ctranslate2_runs(str(ctranslate2_folder(options.work)), 1, threads)
        for tokens in (16, 128, 512):
            feeds = _texts(1, tokens)
            runs = {
                "packwell": _run(ours, feeds),
                "CTranslate2": partial(ctranslate2, feeds),
                "ONNX Runtime": onnxruntime_run(dynamic, feeds, threads),
                "ONNX Runtime, fused": onnxruntime_run(fused, feeds, threads),
                "OpenVINO": openvino_run(static, feeds, threads),
            }
            expected = _run(wide, feeds)().ravel()
            cosines = {name: float(np.ravel(run()) @ expected) for name, run in runs.items()}
            assert cosines["packwell"] > 0.99 and min(cosines.values()) > 0.5, cosines
            yield f"1 x {tokens}", runs

    for threads in options.threads:
        title = f"int8, the fastest peer's time over ours, {threads_label(threads)}"
        _race(title, cases(threads), options.rounds, lambda ours, *peers: min(peers) / ours)


def under_adapters(options: Namespace) -> None:
    base = base_folder(options.work)
    adapter = adapter_folder(options.work, "everywhere", 0, rank=16, modules=EVERY_LINEAR)

    def cases(threads: int) -> Iterator[tuple[str, Runs]]:
        shared = {"precision": "int8", "pool": pw.ThreadPool(threads), "cache": pw.WeightsCache()}
        plain = pw.Encoder(base, **shared)
        adapted = pw.Encoder(base, adapter=adapter, allow_other_base=True, **shared)
        for tokens in (16, 128, 512):
            feeds = _texts(1, tokens)
            yield f"1 x {tokens}", {"base": _run(plain, feeds), "adapted": _run(adapted, feeds)}

    for threads in options.threads:
        title = (
            f"int8 with rank 16 on every layer, its time over the base's, {threads_label(threads)}"
        )
        _race(title, cases(threads), options.rounds, lambda plain, adapted: adapted / plain)


def _saved_as(work: Path, dtype: type) -> Path:
    """Return the base with its weights rounded to bf16, and saved in this type."""

    def write(folder: Path) -> None:
        file = shutil.copytree(base_folder(work), folder) / "model.safetensors"
        tensors = {name: x for name, x in load_file(file).items() if x.dtype == np.float32}
        save_file(
            {name: x.astype(ml_dtypes.bfloat16).astype(dtype) for name, x in tensors.items()}, file
        )

    return kept(work / np.dtype(dtype).name, write)


def of_checkpoints(options: Namespace) -> None:
    folders = {"bf16": _saved_as(options.work, ml_dtypes.bfloat16)}
    folders["f32"] = _saved_as(options.work, np.float32)

    def cases(encoders: Mapping[str, pw.Encoder]) -> Iterator[tuple[str, Runs]]:
        for tokens in (4, 12, 128):
            runs = {name: _run(each, _texts(1, tokens)) for name, each in encoders.items()}
            np.testing.assert_allclose(runs["bf16"](), runs["f32"](), rtol=0, atol=1e-6)
            yield f"1 x {tokens}", runs

    for threads in options.threads:
        pool = pw.ThreadPool(threads)
        encoders = {name: pw.Encoder(folder, pool=pool) for name, folder in folders.items()}
        share = weight_bytes(encoders["bf16"]) / weight_bytes(encoders["f32"])
        title = f"A bf16 checkpoint, in {share:.3f} of f32's memory, {threads_label(threads)}"
        _race(title, cases(encoders), options.rounds, lambda narrow, wide: wide / narrow)
