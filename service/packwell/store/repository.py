"""Synchronizes the store with a model repository: the ONNX files and adapters of `--models`."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packwell.errors import Error, InvalidParameter, InvalidState, NotFound
from packwell.graph import inline_external_data
from packwell.progress import Progress, reporting
from packwell.store import model_folders
from packwell.store.adapters import AdapterRequest
from packwell.store.model_folders import ModelFolder, is_adapter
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

_BASE = "/base"  # in an adapter's stamp, where no file can have this name


def sync(
    registrar: Registrar,
    folder: Path,
    only: str | None,
    progress: Progress | None,
    config: str | None,
) -> list[Scanned]:
    """Register new and changed files, and delete the models whose files are gone."""
    try:
        models = model_folders.find(folder, only, config)
    except OSError as error:
        raise NotFound(f"cannot read the model folder {folder}: {error}") from error
    files: dict[tuple[str, int], list[Path]] = defaultdict(list)
    for model in models:
        for version in filter(model.files.get, model.files):
            files[model.name, version] += model.files[version]
    known = [each for each in registrar.registry.registrations(only) if each.from_folder]
    adapters = {place for place, paths in files.items() if is_adapter(paths[0])}
    adapters.update((each.name, each.version) for each in known if "adapter" in each.parameters)
    # Adapters follow their bases. Removals go last, so that a renamed file finds its sources.
    places = {*files, *((each.name, each.version) for each in known)}
    steps = sorted(places, key=lambda place: (place in adapters, place not in files, place))
    results: dict[str, list[Scanned]] = defaultdict(list)
    for name, version in reporting(steps, progress, lambda step: f"{step[0]}:{step[1]}"):
        paths = files.get((name, version), [])
        action, failure = "failed", None
        try:
            action = _sync_one(registrar, name, version, paths)
        except Error as error:
            failure = error
        except OSError as error:
            failure = InvalidParameter(f"cannot read the model: {error}")
        results[name].append(Scanned(name, version, paths[0] if paths else None, action, failure))
    configured = {each.name for each in known if each.config}
    for model in models:
        own = results[model.name]
        results[model.name] = _configured(registrar, model, own, model.name in configured)
    return [each for own in results.values() for each in own]


def _configured(
    registrar: Registrar, model: ModelFolder, results: list[Scanned], had_config: bool
) -> list[Scanned]:
    """Apply a name's configuration, and add what came of that to its results."""
    config, errors = model.config, []
    if not model.has_files:
        first = Scanned(model.name, max(model.files), model.path, "unsupported")
        results = [*results, replace(first, reason=model.why_unsupported)]
    elif config or had_config:
        try:
            versions = registrar.registry.registrations(model.name)
            registrar.configure([each for each in versions if each.from_folder], config)
        except Error as error:
            errors = [f"it cannot be stored: {error}"]
    if config:
        errors += config.problems
    ignored = tuple(config.ignored if config and model.has_files else ())
    return [replace(results[0], config_errors=tuple(errors), ignored_fields=ignored), *results[1:]]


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

    if not is_adapter(path):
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
