"""Times single layers beside XNNPACK, ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np
from numpy.typing import NDArray

import packwell as pw
from benchmarks.operators import chart, fma_limit
from benchmarks.operators.workloads import INPUT_SCALE, SETS, WEIGHTS_SCALE, Layer
from benchmarks.peers import onnx_layer, xnnpack
from benchmarks.timing import print_table, race, summary
from packwell_kernels.runtime.program import aligned_empty

_NUMPY = {"f32": np.float32, "f16": np.float16, "qs8": np.int8, "qu8": np.int8}
_FLOAT_PEERS = "XNNPACK", "ONNX Runtime", "OpenVINO"
_INTEGER_PEER = "XNNPACK qs8"
_RUNS = 5  # A ratio is their median.


@dataclass(frozen=True)
class Result:
    """The times of every contender on one layer."""

    layer: Layer
    runs: Sequence[dict[str, float]]  # each contender's seconds
    limit: float  # multiply-adds a second

    @property
    def seconds(self) -> dict[str, float]:
        return {name: median(run[name] for run in self.runs) for name in self.runs[0]}

    def ratio(self, dtype: str) -> float:
        """Return the fastest peer's time over ours. Where no peer has `dtype`, take their f32."""
        raced = dtype == "qs8" and _INTEGER_PEER in self.seconds
        peers = [_INTEGER_PEER] if raced else self.seconds.keys() & _FLOAT_PEERS
        return median(min(run[peer] for peer in peers) / run[dtype] for run in self.runs)


def operator_for(
    layer: Layer, dtype: str, weights: NDArray, bias: NDArray, **extra: object
) -> Callable:
    """Create the packwell operator that computes a layer."""
    window = {"stride": layer.stride, "padding": layer.padding, "dtype": dtype}
    if layer.kind == "max_pooling":
        return pw.MaxPooling2D(layer.kernel, **window)
    if layer.kind == "resize_bilinear":
        return pw.ResizeBilinear2D(output_size=layer.size, dtype=dtype)
    extra["groups"] = layer.groups
    if layer.kind == "deconvolution":
        return pw.Deconvolution2D(weights, bias, adjustment=layer.adjustment, **window, **extra)
    return pw.Convolution2D(weights, bias, **window, **extra)


def packwell_call(
    layer: Layer, dtype: str, pool: pw.ThreadPool, expected: NDArray
) -> Callable[[], object]:
    """Set up packwell on a layer, check its output, and return the call to time."""
    x, weights, bias = layer.tensors(_NUMPY[dtype])
    extra = {}
    zero = 0
    if dtype in ("qs8", "qu8"):
        extra = {"input_scale": INPUT_SCALE, "weights_scale": WEIGHTS_SCALE}
        extra["output_scale"] = layer.output_scale
    if dtype == "qu8":
        zero = 127  # off the middle, which is the slower case
        x, weights = ((array.astype(np.int16) + zero).astype(np.uint8) for array in (x, weights))
        extra |= {f"{tensor}_zero_point": zero for tensor in ("input", "weights", "output")}
    plan = operator_for(layer, dtype, weights, bias, **extra).setup(x.shape, pool=pool)
    x, unaligned = aligned_empty(x.shape, x.dtype), x  # as the buffers that the peers allocate
    x[...] = unaligned
    y = plan.run(x)
    if extra:
        limits = np.iinfo(y.dtype)
        wanted = np.clip(expected / layer.output_scale + zero, limits.min, limits.max)
        assert np.abs(y - wanted).max() < 0.7, (layer.name, dtype)
    else:
        tolerance = {"f32": 1e-4, "f16": 2e-3}[dtype]
        assert np.abs(y - expected).max() < tolerance * np.ptp(expected), (layer.name, dtype)
    return partial(plan.run, x, out=y)


def measure(layer: Layer, dtypes: Sequence[str], pool: pw.ThreadPool, rounds: int) -> Result:
    """Time packwell at each data type, and every peer that has the layer."""
    threads = pool.threads
    onnx_runtime, expected = onnx_layer.onnx_runtime(layer, threads)
    limit, multiply_adds = fma_limit.prepare(pool)
    contenders = {dtype: packwell_call(layer, dtype, pool, expected) for dtype in dtypes} | {
        "ONNX Runtime": onnx_runtime,
        "OpenVINO": onnx_layer.open_vino(layer, threads, channels_last=False),
        "OpenVINO NHWC": onnx_layer.open_vino(layer, threads, channels_last=True),
        "limit": limit,
    }
    if xnnpack.supports(layer):
        contenders["XNNPACK"] = xnnpack.prepare(layer, np.float32, threads)
        if "qs8" in dtypes:
            contenders[_INTEGER_PEER] = xnnpack.prepare(layer, np.int8, threads)
    runs = [race(contenders, rounds, 0.01) for _ in range(_RUNS)]
    for seconds in runs:
        seconds["OpenVINO"] = min(seconds["OpenVINO"], seconds.pop("OpenVINO NHWC"))
    return Result(layer, runs, multiply_adds / median(seconds.pop("limit") for seconds in runs))


def _cells(result: Result) -> dict[str, str]:
    seconds = result.seconds
    share = result.layer.multiply_adds / seconds["f32"] / result.limit
    cells = {"Layer": result.layer.name, "f32 ms": f"{seconds['f32'] * 1e3:.3f}"}
    cells |= {
        peer: f"{seconds[peer] / seconds['f32']:.2f}" if peer in seconds else "-"
        for peer in _FLOAT_PEERS
    }
    cells |= {
        "Fastest": f"{result.ratio('f32'):.2f}",
        "FMA limit": f"{share:.0%}" if share else "-",
    }
    if "f16" in seconds:
        cells |= {dtype: f"{result.ratio(dtype):.2f}" for dtype in ("f16", "qs8")}
        cells["f16 / f32"] = f"{seconds['f16'] / seconds['f32']:.2f}"
        cells["qu8 / qs8"] = f"{seconds['qu8'] / seconds['qs8']:.2f}"
    return cells


def report(title: str, results: Sequence[Result]) -> None:
    rows = [_cells(result) for result in results]
    print(f"\n{title}; FMA limit {2e-9 * max(result.limit for result in results):.0f} GFLOP/s\n")
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    print()
    for dtype in ("f32", "f16", "qs8"):
        if dtype in results[0].seconds:
            print(f"{dtype}: {summary(result.ratio(dtype) for result in results)}", flush=True)


@click.command()
@click.argument("only", nargs=-1)
@click.option("--threads", type=int, multiple=True, default=(1, 2))
@click.option("--rounds", default=3)
@click.option("--chart", "chart_path", type=click.Path(path_type=Path), help="A picture to write.")
def main(only: Sequence[str], threads: Sequence[int], rounds: int, chart_path: Path | None) -> None:
    """Time every layer, or ONLY these sets and layers."""
    ratios = {}
    for count in threads:
        pool = pw.ThreadPool(count)
        dtypes = list(_NUMPY) if count == 1 else ["f32"]
        for name, layers in SETS.items():
            chosen = [layer for layer in layers if not only or {name, layer.name} & set(only)]
            results = [measure(layer, dtypes, pool, rounds) for layer in chosen]
            if results:
                report(f"{name}, {count} thread(s), the peer's time over ours", results)
            if results and count == 1 and name != "others":
                ratios[name] = {
                    dtype: {result.layer.name: result.ratio(dtype) for result in results}
                    for dtype in ("f32", "qs8")
                }
    if chart_path:
        chart.draw(ratios, chart_path)


if __name__ == "__main__":
    main()
