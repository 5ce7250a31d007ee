"""Mutated adapters load or raise one of packwell's errors, within a cap on memory and CPU time."""

import json
import random
import resource
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from packwell.formats.peft.adapter import Adapter, AdapterSource
from packwell.formats.peft.files import FILES, read_config
from packwell.models.shared_import import SharedImport
from packwell.operators import default_pool, find_target
from tests.support.encoder import Encoder
from tests.support.paths import ROOT

ODD_VALUES = [None, True, 0, -1, 1.5, 2**63, 1e308, float("nan"), "", "\ud800", "x" * 5000, [], {}]
ODD_VALUES += [[0], [2**40, 0], [1] * 100, [[1]], {"(": 1}, {"a{9999999999}": 1}, {"\ud800": None}]
ODD_VALUES += [{"query": 0}, {"query|value": "8"}, "F16", "BF16", "I64", "LORA", "TOKEN_CLS"]
OPTIONS = """r lora_alpha rank_pattern alpha_pattern use_rslora init_lora_weights task_type bias
    auto_mapping peft_type base_model_name_or_path modules_to_save \ud800""".split()  # noqa: SIM905


def mutated(config, weights, rng):
    length = struct.unpack_from("<Q", weights)[0]
    options, header, data = (
        json.loads(config),
        json.loads(weights[8:][:length]),
        weights[8 + length :],
    )
    for _ in range(rng.randint(1, 3)):
        key, odd = rng.choice(list(header)), rng.choice(ODD_VALUES)
        match rng.randrange(5):
            case 0 | 1:
                options[rng.choice(OPTIONS)] = odd
            case 2:
                header[key][rng.choice(["dtype", "shape", "data_offsets"])] = odd
            case 3:
                parts = key.split(".")
                parts[rng.randrange(len(parts))] = rng.choice([*parts, "", "pooler", "a." * 200])
                header[".".join(parts)] = header.pop(key)
            case 4 if isinstance(shape := header[key]["shape"], list):
                header[key]["shape"] = rng.choice([shape[::-1], [1, *shape], shape + [1] * 70])
    text = json.dumps(header).encode()
    files = [
        bytearray(json.dumps(options).encode()),
        bytearray(struct.pack("<Q", len(text)) + text),
    ]
    files[1] += data
    if rng.random() < 0.2:
        file = rng.choice(files)
        file[rng.randrange(min(len(file), len(text)))] = rng.randrange(256)
    return map(bytes, files)


def fuzz(cases):
    """Run in a process of its own. Print how many of the mutated adapters were accepted."""
    rng, accepted = random.Random(cases), 0
    with tempfile.TemporaryDirectory() as folder:
        Encoder().adapter(Path(folder), saved=("classifier", "layer.0.norm"))
        files = [Path(folder, name).read_bytes() for name in FILES]
    serialized = import_onnx(Encoder().content)
    shared = SharedImport(serialized, find_target(None), default_pool())
    shared.checkpoint()
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held + (256 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120 + cases // 20,) * 2)
    for _ in range(cases):
        config, weights = mutated(*files, rng)
        try:
            adapter = Adapter.parse(read_config(config), weights)
            pw.Model(shared.checkpoint(adapter=AdapterSource(lambda: adapter, {})))  # noqa: B023
            accepted += 1
        except pw.Error as error:
            assert len(str(error).encode()) < 10_000
    print(accepted)


@pytest.mark.parametrize("cases", [400, pytest.param(20_000, marks=pytest.mark.soak)])
def test_mutated_adapters(cases):
    command = [sys.executable, "-m", __name__, str(cases)]
    assert 0 < int(subprocess.check_output(command, cwd=ROOT)) < cases


def test_a_long_list_of_tensors_is_refused_unread():
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    text = json.dumps(dict.fromkeys(map(str, range(100_000)), empty)).encode()
    with pytest.raises(pw.TooLarge, match="lists its tensors in"):
        Adapter.parse({"peft_type": "LORA"}, struct.pack("<Q", len(text)) + text)


if __name__ == "__main__":
    fuzz(int(sys.argv[1]))
