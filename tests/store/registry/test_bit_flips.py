"""One flipped bit in any file of a store gives the right answer, or a refusal that names it."""

import shutil
from collections import Counter

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store, verify
from tests.store.samples import Network, Upsampler, source_files

SAMPLES = {
    ("up", 1): Upsampler(1),
    ("tenant", 1): Upsampler(2),
    ("net", 1): Network(1, width=32),
    ("net", 2): Network(2, width=32),
}
# The registry holds the most that can go wrong unseen, so it gets the most flips.
PATTERNS = [
    *["registry.sqlite"] * 6,
    *["caches/*/ledger.sqlite"] * 2,
    "sources/*",
    "caches/*/entries/*/*",
    "**/*.sqlite-wal",
    "**/*.sqlite-shm",
    "generation",
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A store as a killed server leaves it, and as one that stopped in good order."""
    folder = tmp_path_factory.mktemp("originals")
    with Store(folder / "closed") as store:
        store.caches.put("tenant", 10**6)
        store.put_model("doomed", Network(3, width=32).content)
        for (name, version), sample in SAMPLES.items():
            if isinstance(sample, Network):
                store.put_model(name, sample.content, version=version)
            else:
                sample.put(store, name, cache="tenant" if name == "tenant" else "default")
        store.caches.finalize("default", "hard")
        shutil.copytree(store.path, folder / "killed")
    return folder / "killed", folder / "closed"


def flip(file, bit):
    with file.open("r+b") as opened:
        opened.seek(bit // 8)
        (byte,) = opened.read(1)
        opened.seek(bit // 8)
        opened.write(bytes([byte ^ 1 << bit % 8]))


def choose_bit(file, rng):
    """Most of a database is padding, so prefer bytes that are in use, and the heads of pages."""
    content = np.frombuffer(file.read_bytes(), np.uint8)
    everywhere = np.arange(len(content))
    places = [everywhere, everywhere[everywhere % 4096 < 24], *[np.flatnonzero(content)] * 3]
    chosen = places[rng.integers(len(places))]
    return int(rng.choice(chosen if len(chosen) else everywhere)) * 8 + int(rng.integers(8))


def use(path, read_only, damaged):
    """Restart, answer and change. Return whether anything was refused."""
    refusals = []

    def attempt(action, *arguments):
        try:
            return action(*arguments)
        except pw.Error as error:
            assert damaged in str(error)
            refusals.append(error)

    if store := attempt(lambda: Store(path, read_only=read_only)):
        with store:
            attempt(store.restore_all)
            for (name, version), sample in SAMPLES.items():
                attempt(sample.check, store, name, *[version] * (name == "net"))
            attempt(SAMPLES["net", 2].check, store, "net")
            attempt(store.caches.all_stats)
            if not read_only:
                attempt(lambda: Upsampler(4).put(store, "new", cache="tenant"))
                attempt(store.delete, "doomed")
                attempt(store.caches.prune, "default")
            attempt(verify, store)
    return bool(refusals)


def check_flip(originals, path, seed):
    rng = np.random.default_rng(seed)
    pattern = str(rng.choice(PATTERNS))
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(originals[0 if "sqlite-" in pattern else seed % 2], path)
    file = rng.choice(sorted(path.glob(pattern)))
    bit, sources = choose_bit(file, rng), source_files(path)
    flip(file, bit)
    if pattern == "sources/*":  # Or no source is read.
        for entries in path.glob("caches/*/entries"):
            shutil.rmtree(entries)
    damaged = file.name.removesuffix("-wal")
    refused = use(path, seed % 5 == 0, damaged)

    assert len(set(sources) - set(source_files(path))) <= 1  # The skeleton of "doomed".
    if damaged == "ledger.sqlite":
        for ledger in file.parent.glob("ledger.sqlite*"):
            ledger.unlink()  # The remedy that the manual gives.
    elif refused and file.exists():
        flip(file, bit)
    with Store(path) as store:
        for (name, version), sample in SAMPLES.items():
            sample.check(store, name, *[version] * (name == "net"))
    return pattern, refused


@pytest.mark.breadth
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 2040), marks=pytest.mark.soak)], ids=len
)
def test_single_bit_flips(originals, path, seeds):
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[check_flip(originals, path, seed)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(sorted(outcomes.items()))
    assert outcomes["registry.sqlite", False] > 10 * outcomes["registry.sqlite", True]
