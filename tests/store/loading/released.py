"""Copies a released store's fixture, and opens it in each of the ways that must work."""

import shutil

from packwell.store import Store
from tests.cache.weights import packed_files

MODES = ["writable", "read-only", "generic", "without entries"]


def copy_for(mode, fixture, path):
    shutil.copytree(fixture / "store", path)
    if mode == "without entries":
        for file in packed_files(path):
            file.unlink()


def open_in(mode, path):
    target = "generic" if mode == "generic" else None
    return Store(path, read_only=mode == "read-only", target=target)
