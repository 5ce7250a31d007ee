"""Synchronizes the store with a model repository: the ONNX files and adapters of `--models`."""

from collections import defaultdict
from pathlib import Path

from packwell.errors import NotFound
from packwell.progress import Progress, reporting
from packwell.store.adapters import follow_base
from packwell.store.configuration.triton_config import GivenConfig
from packwell.store.records import Scanned, Withheld
from packwell.store.registrar import Registrar
from packwell.store.repository import model_folders
from packwell.store.repository.model_folders import ModelFolder
from packwell.store.repository.name_sync import NameSync


class FolderAbsent(NotFound):
    """The model folder cannot be read, or has lost all its models, as a missing mount would."""


def sync(
    registrar: Registrar,
    folder: Path,
    only: str | None,
    progress: Progress | None,
    config: GivenConfig | None,
) -> list[Scanned]:
    """Register new and changed files, and stop serving the versions whose files are gone."""
    known = dict.fromkeys(
        each.name
        for each in registrar.registry.registrations(only)
        if each.from_folder and Withheld.FILE_GONE not in each.withheld
    )
    by_name: dict[str, list[ModelFolder]] = defaultdict(list)
    has_onnx_name = any(each.from_folder for each in registrar.registry.registrations("onnx"))
    for model in _find(folder, only, next(iter(known), None), has_onnx_name):
        by_name[model.name].append(model)

    def order(name: str) -> tuple[bool, str]:
        return any(model.has_adapters for model in by_name[name]), name  # Bases go first.

    results = []
    for name in reporting(sorted({*by_name, *known}, key=order), progress, str):
        results += NameSync(registrar, name, by_name[name], config, is_load=bool(only)).run()
    for replaced in (each for each in results if each.action == "replaced"):
        # This is for the adapters that the scan has not met. On a full disk they stay as they are.
        if base := registrar.registry.find(replaced.name, replaced.version):
            follow_base(registrar, base)
    return results


def _find(
    folder: Path, only: str | None, known_name: str | None, has_onnx_name: bool
) -> list[ModelFolder]:
    try:
        if (models := model_folders.find(folder, only, has_onnx_name)) is not None:
            return models
        if known_name is None:
            return list(model_folders.scan(folder, only))  # Those of other runtimes, if any.
    except OSError as error:
        raise FolderAbsent(f"cannot read the model folder {folder}: {error}") from error
    raise FolderAbsent(
        f"the model folder {folder} holds no model, though {known_name!r} came from it; "
        "mount it again, or delete the models that came from it"
    )
