"""An upload is counted before anything is built from it."""

import io
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import packwell as pw
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.operators import Source
from packwell.store.blobs import BlobStore, PendingBlobs
from packwell.store.loading.parts_upload import read_upload
from tests.graph import costly
from tests.support.paths import ROOT


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def received(folder, upload):
    blobs = BlobStore(folder)
    return read_upload(blobs, io.BytesIO(upload), 1 << 31, blobs.lacking).files


@pytest.mark.parametrize(
    "make", [lambda: costly.many_holes_upload(500_000), costly.nested_manifest_upload]
)
def test_long_lists_are_refused_unread(make, tmp_path, peak_bytes):
    upload = make()
    tracemalloc.reset_peak()
    with pytest.raises(pw.TooLarge, match="lists more than"):
        received(tmp_path, upload)
    assert peak_bytes() < 3 * len(upload)


@pytest.mark.parametrize("kind", ["nodes", "initializers", "value lists"])
def test_a_whole_file_is_counted_while_it_is_cut(kind, tmp_path):
    with pytest.raises(pw.TooLarge, match="more than 200,000"):
        OnnxFile.cut(PendingBlobs(BlobStore(tmp_path)), costly.SWARMS[kind](210_000))


def test_a_stored_part_that_is_named_many_times_is_held_once(tmp_path, peak_bytes):
    frame, part = costly.frame_of_holes(500, 1 << 16), bytes(range(256)) * 256
    BlobStore(tmp_path).add([Source.of(np.frombuffer(part, np.uint8))])
    file = received(tmp_path, costly.parts_upload([frame, *[part] * 500], [frame])).content()
    assert peak_bytes() < 1.3 * len(file)
    assert file == part * 500


@pytest.mark.parametrize("cases", [400, pytest.param(30_000, marks=pytest.mark.soak)])
def test_fuzzing(cases, tmp_path):
    command = [sys.executable, "-m", "tests.store.loading.fuzz_parts", tmp_path, "0", str(cases)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert json.loads(done.stdout).keys() == {
        "read",
        "invalid_parameter",
        "missing_parts",
        "too_large",
    }
