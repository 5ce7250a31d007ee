"""Stand-alone weights for a cache that knows no operator."""

import numpy as np
from blake3 import blake3


class Weights:
    def __init__(self, seed, nbytes=1000):
        self.key = blake3(str(seed).encode()).hexdigest()
        self.content = np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)
        self.packs = 0

    def pack(self, out):
        assert out.ctypes.data % 64 == 0
        assert not out.any()
        self.packs += 1
        out[:] = self.content

    def acquire(self, source, layout="v1"):
        entry = source.acquire(self.key, layout, self.content.nbytes, self.pack)
        np.testing.assert_array_equal(entry.data, self.content)
        return entry


def counts(cache):
    stats = cache.stats()
    return stats.hits, stats.misses, stats.rejected, stats.entries


def packed_files(folder):
    return sorted(folder.glob("**/entries/*/*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:100]), "damaged"),
    "emptied": (lambda path: path.write_bytes(b""), "damaged"),
    "bit-flipped": (flip_a_bit, "damaged"),
    "deleted": (lambda path: path.unlink(), "missing"),
}


def fingerprint(folder):
    """Return a value that changes if anything under the folder is written, added or removed."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes())
        for path in folder.rglob("*")
        if path.is_file()
    }
