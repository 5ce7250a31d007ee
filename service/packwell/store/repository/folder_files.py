"""Reads the files of one version in a model folder, and tells whether they have changed."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from packwell.errors import NotFound
from packwell.formats.onnx.parts import external_files
from packwell.formats.onnx.reader import inline_external_data
from packwell.formats.peft import files as adapter_files
from packwell.store.adapters import AdapterRequest
from packwell.store.loading.model_loader import AdapterFiles
from packwell.store.loading.model_parts import ModelParts
from packwell.store.records import DEFAULT_CACHE, Registration
from packwell.store.registrar import Registrar
from packwell.store.registry.registry import Registry
from packwell.store.repository import folder_options
from packwell.store.repository.model_folders import check_regular, is_adapter

_BASE = "/base"  # in an adapter's stamp, where no file can have this name


class Contents(NamedTuple):
    file: ModelParts
    adapter: AdapterFiles | None
    stamp: str
    cache: str


def reader(registrar: Registrar, path: Path) -> Callable[[], Contents]:
    """Return a function that reads a model, or an adapter and its base, under the write lock."""

    def model() -> Contents:
        content, stamp = read(path)
        return Contents(ModelParts.of(registrar.blobs, content), None, stamp, DEFAULT_CACHE)

    def adapter() -> Contents:
        base = request.base()
        stamp = json.dumps(file_stats | {_BASE: [base.name, base.digest, options.base_version]})
        return Contents(*request.on(base), stamp, base.cache)

    if not is_adapter(path):
        check_regular(path)
        return model
    for name in adapter_files.FILES:
        check_regular(path.parent / name)
    names = [*adapter_files.FILES, *folder_options.places(path.parent)]
    file_stats = _file_stats(path.parent, names)
    options = folder_options.read_options(path.parent)
    request = AdapterRequest(
        registrar,
        *adapter_files.read_adapter(path.parent),
        options.base,
        options.base_version,
        options.ignore_modules,
    )
    return adapter


def read(path: Path) -> tuple[bytes, str]:
    """Return a model with its external data inlined, and its files' sizes and times."""
    file_stats = _file_stats(path.parent, [path.name])
    content = path.read_bytes()
    if external := external_files(content):
        file_stats |= _file_stats(path.parent, external)
        content = inline_external_data(path)
    return content, json.dumps(file_stats)


def looks_unchanged(registry: Registry, old: Registration | None, path: Path) -> bool:
    """Whether the files' sizes and times, and any base, are as recorded: they need no reading."""
    file_stats = json.loads(old.stamp) if old and old.stamp else {}
    if base := file_stats.pop(_BASE, None):
        if not _is_same_base(registry, *base):
            return False
        # Earlier releases read no options, so their stamps do not say that there were none.
        file_stats = dict.fromkeys(folder_options.places(path.parent)) | file_stats
    return path.name in file_stats and file_stats == _file_stats(path.parent, file_stats)


def is_registered(registrar: Registrar, old: Registration, contents: Contents) -> bool:
    """Return whether a version was made from these contents.

    Options that name no modules to ignore leave those that a `load` has named.
    """
    file, adapter, _, _ = contents
    if adapter and adapter.ignore_modules:
        stored = AdapterFiles.stored(
            registrar.blobs, registrar.registry.definition(old.serial) or {}
        )
        if not stored or stored.ignore_modules != adapter.ignore_modules:
            return False
    return registrar.is_same(old, file, adapter)


def could_bring_back(registrar: Registrar, registration: Registration) -> bool:
    """Whether a version would return with its file, were it deleted.

    It would not if its cache is finalized, or if an upload has replaced what the file held.
    """
    return bool(registration.stamp) and registrar.caches.stats(registration.cache).state == "open"


def _is_same_base(registry: Registry, name: str, digest: str, version: int | None = None) -> bool:
    try:
        base = registry.named(name, None, version)[0] if version else registry.default_version(name)
    except NotFound:
        return False
    return base.digest == digest


def _file_stats(folder: Path, names: Iterable[str]) -> dict[str, list[int] | None]:
    def file_stat(path: Path) -> list[int] | None:
        if not path.exists():
            return None
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    return {name: file_stat(folder / name) for name in names}
