"""Measures what simdjson and orjson buy for tensors in JSON, beside pydantic, which FastAPI brings.

Each contender is the server's own reader or writer, with another library for a block of numbers.
The figures are CPU time, and the rise in resident memory.
"""

import ctypes
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import orjson
import pydantic_core

from benchmarks.timing import print_table
from packwell.wire import elements, tensors
from packwell.wire.documents import Document, loads

# The elements of a tensor, by the approximate length of its text.
SIZES = {"256 B": 12, "4 KB": 200, "64 KB": 3200, "1 MB": 50_000, "60 MB": 3_000_000}
ROUNDS = 3
ELEMENTS_PER_ROUND = 100_000


class Request(Document):
    inputs: list[tensors.Tensor]


def reader_with(parse: Callable[[bytes], Any]) -> Callable[..., np.ndarray | None]:
    """Return a stand-in for `elements._parse_numbers`, which refuses what that refuses."""

    def parse_numbers(_: object, block: bytes, dtype: np.dtype) -> np.ndarray | None:
        with suppress(OverflowError, ValueError):
            values = parse(block)
            if set(map(type, values)) <= {int, float}:  # NumPy would take true or "1" too.
                return np.fromiter(values, dtype, len(values))
        return None

    return parse_numbers


READERS = {
    "simdjson": elements._parse_numbers,
    "orjson": reader_with(orjson.loads),
    "pydantic": reader_with(pydantic_core.from_json),
    "json": reader_with(json.loads),
}
WRITERS = {
    "orjson": elements._format_block,
    "pydantic": lambda block: pydantic_core.to_json(block.tolist()),
    "json": lambda block: json.dumps(block.tolist(), separators=(",", ":")).encode(),
}


def write(array: np.ndarray) -> list[tensors.Chunk]:
    return tensors.encode({}, "inputs", {"x": array}, binary=()).chunks


def read(text: bytes) -> np.ndarray:
    return tensors.decode(loads(text, Request).inputs, memoryview(b""), 1 << 30)["x"]


def cpu_seconds(call: Callable[[], object], repeats: int) -> float:
    started = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - started) / repeats


def peak_mib(call: Callable[[], object]) -> float:
    """Return how far resident memory rises during a call, its result included."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = _status_kib("VmRSS")
    result = call()
    peak = _status_kib("VmHWM")
    del result
    return (peak - before) / 1024


def _status_kib(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def compare(
    function: str, contenders: dict[str, Any], call: Callable[[], object], size: int
) -> list[str]:
    """Return each contender's cell, with it in place of that `function` of `elements`."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            with patch.object(elements, function, contender):
                seconds = cpu_seconds(call, max(1, ELEMENTS_PER_ROUND // (size + 200)))
            best[name] = min(best[name], seconds)
    cells = []
    for name, contender in contenders.items():
        with patch.object(elements, function, contender):
            cells.append(f"{best[name] * 1e3:.3f} ms, {peak_mib(call):.1f} MiB")
    return cells


def main() -> None:
    random = np.random.default_rng(0)
    reads, writes = [], []
    for label, size in SIZES.items():
        floats = random.standard_normal(size, np.float32)
        token_ids = random.integers(0, 30_000, size * 7 // 2)
        for array in (floats, token_ids):
            case, text = f"{label} of {array.dtype}", b"".join(write(array))
            for reader in READERS.values():
                with patch.object(elements, "_parse_numbers", reader):
                    np.testing.assert_array_equal(read(text), array)
            reads.append([case, *compare("_parse_numbers", READERS, partial(read, text), size)])
            writes.append([case, *compare("_format_block", WRITERS, partial(write, array), size)])
    print_table(["Reading", *READERS], reads)
    print()
    print_table(["Writing", *WRITERS], writes)


if __name__ == "__main__":
    main()
