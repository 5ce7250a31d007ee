"""Coverage-guided fuzzing of the tensor decoder: python -m tests.wire.fuzz_decoder CORPUS [FLAGS]

The first byte of an input chooses the content coding, and whether the second gives the JSON's
length. Whatever follows must decode to arrays that can be sent back, or raise a `pw.Error`.
"""

import gzip
import json
import sys
from pathlib import Path

import atheris
import numpy as np

import packwell as pw

with atheris.instrument_imports(include=["packwell.wire", "packwell.server.http.body"]):
    from packwell.wire import npy, tensors
    from tests.server import samples
    from tests.wire.decoder import decode


def one_input(data):
    if len(data) < 2:
        return
    coding = ("", "", "gzip", "deflate")[data[0] & 3]
    try:
        arrays = decode(data[2:], data[1] if data[0] & 4 else None, coding, piece=97)
    except pw.Error as error:
        assert len(str(error).encode()) < 2000
        return
    json.loads(b"".join(tensors.encode({}, "outputs", arrays, binary=()).chunks))
    for array in arrays.values():
        assert array.flags.aligned
        assert len(npy.encode(array)[1]) == array.nbytes


def seeds():
    for dtype in (np.float32, np.float16, np.uint8, np.int64, bool):
        array = np.arange(4).reshape(2, 2).astype(dtype)
        for data in (array.tolist(), ["NaN", 1e3, -1, True]):
            document = json.dumps({"inputs": [samples.tensor("x", array, data=data)]}).encode()
            yield b"\0\0" + document
        yield b"\2\0" + gzip.compress(document, mtime=0)
        yield b"\0\0" + samples.npy(array.T)
        binary = samples.binary_request(array)
        yield bytes([4, int(binary["headers"][samples.JSON_LENGTH])]) + binary["content"]


if __name__ == "__main__":
    for number, seed in enumerate(seeds()):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
