"""Reads the files of one version in a model folder, and tells whether they have changed."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packwell.errors import NotFound
from packwell.formats.contents import ModelContents, graph_files, read_folder, side_files
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.onnx.parts import external_files
from packwell.formats.onnx.reader import inline_external_data
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.formats.peft import beside
from packwell.formats.peft.files import FILES, read_adapter
from packwell.formats.reader_files import TOKENIZER
from packwell.store.adapters import AdapterRequest
from packwell.store.loading.sources import OpenSource
from packwell.store.records import DEFAULT_CACHE, Registration
from packwell.store.registrar import Registrar
from packwell.store.registry.registry import Registry
from packwell.store.repository import export_files, folder_options
from packwell.store.repository.model_folders import check_regular, is_adapter, is_checkpoint

_BASE = "/base"  # among an adapter's `file_stats`, where no file can have this name
_BESIDE = "/beside"  # likewise among an ONNX file's, for those of its side files and options


class VersionFile(NamedTuple):
    """The file that stands for a version, and that version's folder, which may lie further up."""

    path: Path
    place: Path


class Contents(NamedTuple):
    """A version's source, the sizes and times of its files, and the cache that it goes in."""

    opened: OpenSource
    file_stats: str
    cache: str


def reader(registrar: Registrar, file: VersionFile) -> Callable[[], Contents]:
    """Return a function that reads a model, or an adapter and its base, under the write lock."""
    path, place = file

    def model() -> Contents:
        side_stats = _side_stats(place)
        # A model's folder may have options for those of its versions that are adapters.
        precision = folder_options.read_options(place).precision if place.is_dir() else None
        content, recorded = read(path)
        if side_stats:
            recorded = json.dumps(json.loads(recorded) | {_BESIDE: side_stats})
        contents = ModelContents(OnnxFile.format, content, export_files.read(place), "")
        opened = OpenSource.of_contents(registrar.blobs, contents)
        return Contents(opened.with_precision(precision), recorded, DEFAULT_CACHE)

    def folder() -> Contents:
        found = LocalFolder(path.parent)
        recorded = _file_stats(found.path, folder_options.places(found.path))
        precision = folder_options.read_options(found.path).whole_model_precision()
        # The folder's own times tell of a file that is added.
        recorded |= _file_stats(found.path, [".", *graph_files(found), *side_files(found)])
        opened = OpenSource.of_contents(registrar.blobs, read_folder(found.path))
        return Contents(opened.with_precision(precision), json.dumps(recorded), DEFAULT_CACHE)

    def adapter() -> Contents:
        base = request.base()
        recorded = json.dumps(file_stats | {_BASE: [base.name, base.digest, options.base_version]})
        return Contents(request.on(base), recorded, base.cache)

    if not is_adapter(path):
        check_regular(path)
        return folder if is_checkpoint(path) else model
    for name in FILES:
        check_regular(path.parent / name)
    above = [f"../{name}" for name in TOKENIZER] if path.parent.name.isdigit() else []
    names = [*FILES, *folder_options.places(path.parent), *beside.NAMES, *above]
    file_stats = _file_stats(path.parent, names)
    options = folder_options.read_options(path.parent)
    others = beside.read_beside(path.parent, options.labels, options.problem_type)
    if above and others.keys().isdisjoint(TOKENIZER):  # Its model's folder may hold it for all.
        common = beside.read_beside(path.parent.parent)
        others |= {name: content for name, content in common.items() if name in TOKENIZER}
    request = AdapterRequest(
        registrar,
        *read_adapter(path.parent),
        options.base,
        options.base_version,
        options.ignore_modules,
        beside=others,
        allow_other_base=options.allow_other_base,
        precision=options.precision,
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


def looks_unchanged(registry: Registry, old: Registration | None, file: VersionFile) -> bool:
    """Return whether the files' sizes and times, and any base, are as they were recorded."""
    path, place = file
    file_stats = json.loads(old.file_stats) if old and old.file_stats else {}
    is_export = not is_adapter(path) and not is_checkpoint(path)
    if is_export and file_stats.pop(_BESIDE, {}) != _side_stats(place):
        return False
    if (base := file_stats.pop(_BASE, None)) and not _is_same_base(registry, *base):
        return False
    if not is_export:  # A file of options that the record does not mention was absent.
        file_stats = dict.fromkeys(folder_options.places(path.parent)) | file_stats
    return path.name in file_stats and file_stats == _file_stats(path.parent, file_stats)


def is_registered(registrar: Registrar, old: Registration, contents: Contents) -> bool:
    """Return whether a version was made from these contents.

    Options that name no modules to ignore leave those that a `load` has named. A version
    that can no longer be replaced does without side files that it never had.
    """
    if not registrar.definitions.has_source(old, contents.opened):
        return only_lacks_side_files(registrar, old, contents) and _is_fixed(registrar, old)
    adapter = contents.opened.source.adapter
    if not adapter or not adapter.ignore_modules:
        return True
    stored = registrar.definitions.source(old).source.adapter
    return stored is not None and stored.ignore_modules == adapter.ignore_modules


def only_lacks_side_files(registrar: Registrar, old: Registration, contents: Contents) -> bool:
    """Return whether a version was made from the ONNX file of these contents, and nothing else."""
    opened, source = contents.opened, contents.opened.source
    if source.format != OnnxFile.format or source.adapter or not source.side_files:
        return False
    bare = replace(opened, source=replace(source, side_files={}))
    return registrar.definitions.has_source(old, bare)


def could_bring_back(registrar: Registrar, registration: Registration) -> bool:
    """Return whether a version would come back with its file, were it deleted.

    It would not if its cache is finalized, or if an upload has replaced what the file held.
    """
    if not registration.file_stats:
        return False
    return registrar.caches.stats(registration.cache).state == "open"


def _is_fixed(registrar: Registrar, old: Registration) -> bool:
    return bool(registrar.directory.scratch) or registrar.caches.stats(old.cache).state == "hard"


def _is_same_base(registry: Registry, name: str, digest: str, version: int | None = None) -> bool:
    try:
        base = registry.named(name, None, version)[0] if version else registry.default_version(name)
    except NotFound:
        return False
    return base.digest == digest


def _side_stats(place: Path) -> dict[str, list[int] | None]:
    """Return the sizes and times of the side files and the options that an ONNX file has."""
    options = [name for name in folder_options.places(place) if (place / name).exists()]
    return _file_stats(place, export_files.names(place) + options)


def _file_stats(folder: Path, names: Iterable[str]) -> dict[str, list[int] | None]:
    def file_stat(path: Path) -> list[int] | None:
        if not path.exists():
            return None
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    return {name: file_stat(folder / name) for name in names}
