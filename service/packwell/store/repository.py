"""Synchronizes the store with a model repository: the ONNX files and adapters of `--models`."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packwell.errors import Error, InvalidParameter, InvalidState, NotFound
from packwell.graph import inline_external_data
from packwell.progress import Progress, reporting
from packwell.store.adapters import AdapterRequest
from packwell.store.model_loader import AdapterFiles
from packwell.store.model_parts import ModelParts
from packwell.store.records import (
    DEFAULT_CACHE,
    Registration,
    Scanned,
    check_name,
    check_version,
)
from packwell.store.registrar import Destination, Registrar
from packwell.wire import adapter_files
from packwell.wire.onnx_parts import external_files

_VERSION = re.compile(r"[1-9][0-9]*")
_BASE = "/base"  # in an adapter's stamp, where no file can have this name


def sync(
    registrar: Registrar, folder: Path, only: str | None, progress: Progress | None
) -> list[Scanned]:
    """Register new and changed files, and delete the models whose files are gone."""
    files: dict[tuple[str, int], list[Path]] = defaultdict(list)
    try:
        for name, version, path in _find(folder):
            if only in (None, name):
                files[name, version].append(path)
    except OSError as error:
        raise NotFound(f"cannot read the model folder {folder}: {error}") from error
    known = [each for each in registrar.registry.registrations(only) if each.from_folder]
    adapters = {place for place, paths in files.items() if _is_adapter(paths[0])}
    adapters.update((each.name, each.version) for each in known if "adapter" in each.parameters)
    # Adapters follow their bases. Removals go last, so that a renamed file finds its sources.
    places = {*files, *((each.name, each.version) for each in known)}
    steps = sorted(places, key=lambda place: (place in adapters, place not in files, place))
    results = []
    for name, version in reporting(steps, progress, lambda step: f"{step[0]}:{step[1]}"):
        paths = files.get((name, version), [])
        action, failure = "failed", None
        try:
            action = _sync_one(registrar, name, version, paths)
        except Error as error:
            failure = error
        except OSError as error:
            failure = InvalidParameter(f"cannot read the model: {error}")
        results.append(Scanned(name, version, paths[0] if paths else None, action, failure))
    return results


def _find(folder: Path) -> list[tuple[str, int, Path]]:
    """Look one level deeper if need be: KServe's runtime links its storage into the folder."""
    inner = (found for path in _visible(folder) if path.is_dir() for found in _scan(path))
    return list(_scan(folder)) or list(inner)


def _scan(folder: Path) -> Iterator[tuple[str, int, Path]]:
    for path in _visible(folder):
        if not path.is_dir():
            if _is_onnx(path):
                yield path.stem, 1, path
            continue
        versions = [sub for sub in _visible(path) if sub.is_dir() and _VERSION.fullmatch(sub.name)]
        if versions:
            places = [(path.name, int(sub.name), sub) for sub in versions]
        elif _VERSION.fullmatch(path.name):  # The folder is one model's, as KServe mounts it.
            places = [(folder.absolute().name, int(path.name), path)]
        else:
            places = [(path.name, 1, path)]
        for name, version, place in places:
            files = list(filter(_is_onnx, _visible(place))) or list(
                filter(_is_adapter, _visible(place))
            )
            for file in [file for file in files if file.name == "model.onnx"] or files:
                # Triton keeps a model with external data as model.onnx/model.onnx.
                yield name, version, file / file.name if file.is_dir() else file


def _visible(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name != "lost+found"
    )


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _is_adapter(path: Path) -> bool:
    return path.name == adapter_files.CONFIG


def _sync_one(registrar: Registrar, name: str, version: int, paths: list[Path]) -> str:
    check_name(name, "model name")
    check_version(version)
    if len(paths) > 1:
        shown = " and ".join(str(path) for path in paths)
        raise InvalidParameter(f"{shown} are each version {version} of {name!r}; keep one")
    old = registrar.registry.find(name, version)
    if paths and old and old.loaded and _looks_unchanged(registrar, old, paths[0]):
        return "unchanged"
    contents = _reader(registrar, paths[0]) if paths else None
    if contents and old and registrar.directory.scratch and registrar.is_same(old, *contents()[:2]):
        return "unchanged"
    with registrar.directory.write_lock(frees=not paths):
        old = registrar.registry.find(name, version)  # Another worker may have been here first.
        if not contents:
            if old and old.from_folder:
                registrar.delete([old])
            return "removed"
        if old and old.loaded and _looks_unchanged(registrar, old, paths[0]):
            return "unchanged"
        file, adapter, stamp, cache = contents()
        if old and registrar.is_same(old, file, adapter):
            registrar.registry.update(replace(old, loaded=True, stamp=stamp))
            return "unchanged"
        if old and old.kind == "model" and not old.from_folder:
            raise InvalidState(
                f"version {version} of {name!r} was uploaded and differs from this file; "
                "delete it, or give the file another version"
            )
        to = Destination(name, version, old.cache if old else cache, stamp=stamp)
        registrar.put_model(to, file, adapter)
        return "replaced" if old else "added"


class _Contents(NamedTuple):
    file: ModelParts
    adapter: AdapterFiles | None
    stamp: str
    cache: str


def _reader(registrar: Registrar, path: Path) -> Callable[[], _Contents]:
    """A function that reads a model, or an adapter and its base, under the write lock."""

    def model() -> _Contents:
        content, stamp = read(path)
        return _Contents(ModelParts.of(registrar.blobs, content), None, stamp, DEFAULT_CACHE)

    def adapter() -> _Contents:
        base = request.base()
        stamp = json.dumps(file_stats | {_BASE: [base.name, base.digest]})
        return _Contents(*request.on(base), stamp, base.cache)

    if not _is_adapter(path):
        return model
    file_stats = _file_stats(path.parent, adapter_files.FILES)
    request = AdapterRequest(registrar, *adapter_files.read_adapter(path.parent))
    return adapter


def read(path: Path) -> tuple[bytes, str]:
    """Return a model with its external data inlined, and its files' sizes and times."""
    file_stats = _file_stats(path.parent, [path.name])
    content = path.read_bytes()
    if external := external_files(content):
        file_stats |= _file_stats(path.parent, external)
        content = inline_external_data(path)
    return content, json.dumps(file_stats)


def _looks_unchanged(registrar: Registrar, old: Registration, path: Path) -> bool:
    """Whether the files' sizes and times, and any base, are as recorded: they need no reading."""
    file_stats = json.loads(old.stamp or "{}")
    if base := file_stats.pop(_BASE, None):
        versions = registrar.registry.registrations(base[0])
        if not versions or versions[-1].digest != base[1]:
            return False
    return path.name in file_stats and file_stats == _file_stats(path.parent, file_stats)


def _file_stats(folder: Path, names: Iterable[str]) -> dict[str, list[int] | None]:
    def file_stat(path: Path) -> list[int] | None:
        if not path.exists():
            return None
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    return {name: file_stat(folder / name) for name in names}
