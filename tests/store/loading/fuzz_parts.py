"""Feeds damaged uploads to the readers of parts and of ONNX files, under caps on memory and time.

    python -m tests.store.loading.fuzz_parts FOLDER FIRST_SEED CASES

It prints how the cases ended. Any error that is not packwell's ends it, and so does a cap.
"""

import io
import json
import random
import resource
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import packwell as pw
from packwell.formats import parts as file_parts
from packwell.formats.onnx import parts as onnx_parts
from packwell.formats.onnx.model_file import ModelFile
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.graph.load_meter import LoadMeter
from packwell.operators import Source
from packwell.store.blobs import BlobStore, PendingBlobs
from packwell.store.loading.parts_upload import read_upload
from tests.graph import costly
from tests.graph.models import Net, noise

MAX_MODEL_BYTES = 32 << 20
MOST_ADDED_BYTES = 400 << 20  # of address space
MOST_CPU_SECONDS = 30  # for one case
EXTREMES = [0, 1, -1, 4095, 4096, 16384, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]


def sound_file():
    """A model with large and small initializers, typed values, a Constant and a branch."""
    net = Net()
    x = net.Add(net.MatMul(net.input(noise(2, 40)), noise(40, 40)), noise(40))
    x = net.Mul(x, net.Constant(value=numpy_helper.from_array(noise(30, 1, 40))))
    net.initializers.append(helper.make_tensor("axes", onnx.TensorProto.INT64, [1], [-1]))
    body = net.body([], lambda: [net.ReduceSum(x, "axes")])
    return net.file(net.If(np.True_, then_branch=body, else_branch=body))


def damaged(rng, content):
    """Overwrite, insert, remove or repeat a few bytes."""
    at, count = rng.randrange(len(content) + 1), rng.choice([1, 1, 2, 8])
    before, own, after = content[:at], content[at : at + count], content[at + count :]
    middle = rng.choice([rng.randbytes(count), own + rng.randbytes(count), b"", own * 3000])
    return before + middle + after


def damage_file(rng, parts):
    file = file_parts.join([np.frombuffer(part, np.uint8) for part in parts])
    spans = file_parts.spans_of(np.frombuffer(parts[0], np.uint8))
    # Most of a file is weights, so choose among the stretches between them.
    starts = [0, *(span.offset + span.nbytes for span in spans)]
    start, end = rng.choice([*zip(starts, [*(h.offset for h in spans), len(file)], strict=True)])
    return parts_of(file[:start] + damaged(rng, file[start:end]) + file[end:])


def add_swarm(rng, parts):
    count = 8_000_000 if rng.random() < 0.02 else rng.choice([1, 100, 5000])
    return [bytes(8) + rng.choice([*costly.SWARMS.values()])(count)]


def damage_spans(rng, parts):
    words = np.frombuffer(parts[0][:8], "<i8").item() * 2 + 1
    header = np.frombuffer(parts[0], "<i8", words).copy()
    place = rng.randrange(words)
    header[place] = rng.choice([*EXTREMES, int(header[place]) + 1, int(rng.choice(header))])
    return [header.tobytes() + parts[0][8 * words :], *parts[1:]]


def reorder_parts(rng, parts):
    return rng.choices(parts, k=rng.choice([1, len(parts), len(parts) + 1, 5000]))


def repeat_one_part(rng, parts):
    part, times = rng.choice(parts[1:]), rng.choice([1, 300, 20_000])
    return [costly.frame_of_holes(times, rng.choice([len(part), 1, 1 << 40])), *[part] * times]


def damage_manifest(rng, upload):
    length = int.from_bytes(upload[:8], "little")
    text = upload[8 : 8 + length]
    if rng.random() < 0.5:
        text = damaged(rng, text)
    else:
        manifest, junk = json.loads(text), rng.choice([*EXTREMES, None, 1.5, "", [[]], {"": {}}])
        manifest[rng.choice(["parts", "sent", "other"])] = rng.choice(
            [junk, [junk] * rng.choice([1, 1000]), dict.fromkeys(manifest["parts"], junk)]
        )
        text = json.dumps(manifest).encode()
    return len(text).to_bytes(8, "little") + text + upload[8 + length :]


def parts_of(file):
    return [part.tobytes() for part in onnx_parts.split(file)]


def make_upload(rng, parts):
    if rng.random() < 0.75:
        changes = [damage_file] * 4 + [add_swarm, damage_spans, reorder_parts, repeat_one_part]
        parts = rng.choice(changes)(rng, parts)
        return costly.parts_upload(parts, [p for p in dict.fromkeys(parts) if rng.random() < 0.9])
    return rng.choice([damaged, damage_manifest])(rng, costly.parts_upload(parts, parts))


def read(blobs, upload):
    """Read it as a store does. What is accepted must be what the protobuf library finds in it."""
    content = read_upload(blobs, io.BytesIO(upload), MAX_MODEL_BYTES, blobs.lacking).files.content()
    assert len(content) <= MAX_MODEL_BYTES
    cut = OnnxFile.cut(PendingBlobs(blobs), content)
    assert cut.content() == file_parts.join(onnx_parts.split(content))
    names = onnx_parts.tensor_names(memoryview(content))
    assert names == onnx_parts.tensor_names(file_parts.without_values(cut.frame))
    onnx_parts.external_files(content)
    file, expected = ModelFile(content, LoadMeter()), onnx.ModelProto.FromString(content)
    assert file.proto.graph.node == expected.graph.node
    for tensor, twin in zip(file.proto.graph.initializer, expected.graph.initializer, strict=True):
        array = file.array(tensor, file.raw_data.get(tensor.name))
        if twin.data_type == onnx.TensorProto.FLOAT and twin.HasField("raw_data"):
            assert array.tobytes() == twin.raw_data or twin.name in repeated_names(expected)


def repeated_names(model):
    """Of initializers. The importer refuses them."""
    counts = Counter(tensor.name for tensor in model.graph.initializer)
    return {name for name, count in counts.items() if count > 1}


def main(folder, first_seed, cases):
    blobs, parts, endings = BlobStore(Path(folder)), parts_of(sound_file()), Counter()
    blobs.add([Source.of(np.frombuffer(parts[1], np.uint8))])
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    most = pages * resource.getpagesize() + MOST_ADDED_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    for seed in range(int(first_seed), int(first_seed) + int(cases)):
        print("seed", seed, file=sys.stderr, flush=True)
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # It kills, even under the GIL.
        try:
            read(blobs, make_upload(random.Random(seed), parts))
            endings["read"] += 1
        except pw.Error as error:
            endings[error.code] += 1
    print(json.dumps(endings))


if __name__ == "__main__":
    main(*sys.argv[1:])
