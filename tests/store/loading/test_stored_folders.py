"""A released store with a Hugging Face folder and an adapter, which every release must open.

Never make the fixture again. `python -m tests.store.loading.test_stored_folders FOLDER` writes
another, whose answers are those of `pw.Encoder` on the folders.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import packwell as pw
from packwell.store import pack, verify
from tests.cache.weights import fingerprint
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.store.loading.released import MODES, copy_for, open_in
from tests.store.loading.test_folders import pipeline
from tests.support.paths import STORE_FIXTURES
from tests.tasks.folders import sentence_files, write

FIXTURE = STORE_FIXTURES / "folders-of-format-5"
TEXTS = ["a b c", "", "query: ab " * 30]
LABELS = ("ham", "spam", "scam")


def answers(base, tenant):
    probs = [result.probs for result in tenant.classify(TEXTS)]
    return {"vectors": base.embed(TEXTS).vectors, "probs": np.array(probs)}


@pytest.mark.parametrize("mode", MODES)
def test_it_opens_and_answers(mode, path):
    copy_for(mode, FIXTURE, path)
    before = fingerprint(path)
    with open_in(mode, path) as store:
        assert store.restore_all() == []
        base, tenant = pipeline(store, "encoder"), pipeline(store, "acme")
        assert tenant.labels == LABELS
        expected = np.load(FIXTURE / "outputs.npz")
        for name, actual in answers(base, tenant).items():
            np.testing.assert_allclose(actual, expected[name], rtol=0, atol=1e-5, err_msg=name)
        assert [problem for problem in verify(store) if not problem.repaired] == []
    assert (fingerprint(path) == before) == (mode == "read-only")


def write_fixture(folder):
    with tempfile.TemporaryDirectory() as models:
        base = write(bert_folder(Path(models, "encoder")), sentence_files("Normalize"))
        adapter = write(adapter_folder(Path(models, "acme")), {"packwell.json": {"labels": LABELS}})
        pack(folder / "store", models, finalize="hard", targets=["generic", "avx2"])
        expected = answers(pw.Encoder(base), pw.Encoder(base, adapter=adapter))
    np.savez(folder / "outputs.npz", **expected)


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
