"""Seeded fuzzing of the readers of configurations.

    python -m tests.store.configuration.fuzz_configs FIRST LAST

Each seed mutates a config.pbtxt, its JSON, and the parameters of a `load`. Each must be refused
with a short `pw.Error`, or give a configuration that can be stored and fitted to a model. The
process has a cap on its memory, and each case a cap on its CPU time.
"""

import json
import random
import re
import resource
import signal
import sys
from pathlib import Path

import numpy as np
from google.protobuf import json_format

import packwell as pw
from packwell.operators import TensorSpec
from packwell.server.management.load_request import LoadRequest
from packwell.store.configuration import parsing
from packwell.store.configuration.signature import ModelTensors, fit
from packwell.store.registry.name_record import NameRecord
from tests.store.configuration.costly_configs import COSTLY_JSON, COSTLY_TEXTS, MIB

MOST_BYTES, MOST_SECONDS = 160 * MIB, 5

TEXT = """
name: "net" platform: "onnxruntime_onnx" max_batch_size: 8  # A comment.
version_policy { specific { versions: [1, 2] } }
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NCHW dims: 12 reshape { shape: [3, 4] } } ]
output { name: "y" dims: [1] label_filename: "labels" }
instance_group [ { count: 2 kind: KIND_CPU } ]
parameters { key: "k" value: { string_value: "a\\x41\\101\\n" } }
model_warmup { name: "w" batch_size: 2 count: 3
  inputs { key: "x" value { data_type: TYPE_FP32 dims: [12] input_data_file: "x" } } }
"""
JSON = json_format.MessageToJson(parsing.parse_text(TEXT.encode()))
FILES = {"file:labels": b"a\r\n\xff\nc", "file:warmup/x": bytes(96), "file:1/model.onnx": b""}
F32 = np.dtype(np.float32)
MODEL = ModelTensors([TensorSpec("x", F32, (-1, 3, 4))], [TensorSpec("y", F32, (-1,))], [])

NUMBERS = ["0", "-1", "-2", "1", "1.5", "1e400", "NaN", "0x10", "077", "9" * 5000, "true", "null"]
NUMBERS += [str(2**power + step) for power in (31, 32, 62, 63, 64) for step in (-1, 0)]
STRINGS = ['""', '"x"', '"y"', '"../x"', '"/x"', '"\\0"', '"\\ud800"', '"\\xff"', '"\\777"', '"é"']
MARKS = [*"{}[]<>:,;#\"'\\\n\0", "[]", "{}", "[a.b]", "\\U99999999", "\\N{x}", "\ufeff", "\\\\"]
PIECE = re.compile(r'"[^"]*"|[\w.-]+|\s+|.')


def mutated(text, rng):
    pieces = PIECE.findall(text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(pieces))
        match rng.randrange(6):
            case 0:
                del pieces[at : at + rng.randint(1, 6)]
            case 1:
                pieces.insert(at, rng.choice(MARKS + pieces))
            case 2:
                span = "".join(pieces[at : at + rng.choice([1, 2, 3, 8, 40])])
                times = rng.choice([2, 2, 3, 70, 70, 2000, rng.choice([5, 40_000, 4 * MIB])])
                pieces.insert(at, span * min(times, 4 * MIB // len(span)))
            case 3:
                strings = [n for n, piece in enumerate(pieces) if piece.startswith('"')]
                pieces[rng.choice(strings)] = rng.choice(STRINGS + NUMBERS)
            case _:
                numbers = [n for n, piece in enumerate(pieces) if piece.strip('"').isdigit()]
                pieces[rng.choice(numbers)] = rng.choice(NUMBERS)
    return "".join(pieces)


def mutated_files(rng):
    files = dict(FILES)
    key = rng.choice(list(files))
    match rng.randrange(4):
        case 0:
            files[key] = rng.choice([b"\n", b"ab\n", b"\xf0"]) * rng.choice([0, 5, MIB, 5 * MIB])
        case 1:
            files[key] = rng.choice(["text", 1, None, [b""]])
        case 2:
            files[key + rng.choice(["/", "/..", "\ud800", "0" * 5000])] = files.pop(key)
        case 3:
            files |= {f"file:{n}/model.onnx": b"" for n in range(rng.choice([0, 3, 50_000]))}
    return files


def read(parameters):
    """Return whether the parameters were accepted."""
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # Its signal ends the process.
    try:
        config = LoadRequest(parameters).checked_config(None)
        assert NameRecord.from_json(NameRecord(config).to_json()).config == config
        fit(config, MODEL)
    except pw.Error as error:
        assert len(str(error).encode()) < 1000, str(error)[:2000]
        return False
    return True


def cases(seed):
    rng = random.Random(seed)
    yield FILES | {"file:config.pbtxt": mutated(TEXT, rng).encode()}
    yield FILES | {"config": mutated(JSON, rng)}
    yield mutated_files(rng) | {"config": JSON}


def main(first, last):
    assert read(FILES | {"config": JSON})
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MOST_BYTES, used + MOST_BYTES))
    for kind, text in COSTLY_TEXTS.items():
        print(kind, flush=True)
        assert not read({"file:config.pbtxt": text().encode()})
    for kind, text in COSTLY_JSON.items():
        print(kind, flush=True)
        assert not read({"config": text()})
    accepted = 0
    for seed in range(first, last):
        print("seed", seed, flush=True)
        accepted += sum(map(read, cases(seed)))
    print(json.dumps({"accepted": accepted}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
