"""Finds the models in a repository's folders, as Triton and KServe lay them out."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packwell.errors import Error, InvalidParameter
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.reader import CONFIG as CHECKPOINT_CONFIG
from packwell.formats.huggingface.sources import NESTED_ONNX, is_buildable
from packwell.formats.peft.files import CONFIG
from packwell.formats.reader_files import READER_FILES
from packwell.store.configuration.parsing import MOST_BYTES
from packwell.store.configuration.triton_config import CONFIG_FILE, TritonConfig
from packwell.wire.documents import brief

_VERSION = re.compile(r"0|[1-9][0-9]*")


@dataclass(frozen=True)
class ModelFolder:
    """One model's folder, or a loose ONNX file. Nothing in it is read until it is asked for."""

    name: str
    path: Path
    is_mount: bool = False
    """Whether it is the repository itself, whose name is that of a mount point."""

    @cached_property
    def places(self) -> dict[int, Path]:
        """The folder of each version. Without version folders, it is version 1 itself."""
        if not self.path.is_dir():
            return {1: self.path}
        found = {int(path.name): path for path in _visible(self.path) if _is_version(path)}
        if self.is_mount:  # Its other folders, and any version's that has versions, are models.
            return {number: path for number, path in found.items() if not _has_versions(path)}
        if not found.keys() - {0} and (not found or _model_files(self.path)):
            found[1] = self.path
        return found

    def files(self, named: str = "") -> dict[int, list[Path]]:
        """Return the files that may be each version. `named` is the only file name that will do."""
        return self._files(named) if named else self._usual_files

    @cached_property
    def _usual_files(self) -> dict[int, list[Path]]:
        return self._files("")

    def _files(self, named: str) -> dict[int, list[Path]]:
        if not self.path.is_dir():
            return {1: [self.path]}
        return {version: _model_files(path, named) for version, path in self.places.items()}

    def config(self) -> TritonConfig | None:
        """Parse its configuration, if it has one."""
        if not self.has_config:
            return None
        content = self.read(CONFIG_FILE, MOST_BYTES + 1)
        return TritonConfig.from_text(content, from_folder=True)

    def read(self, name: str, nbytes: int) -> bytes:
        """Read up to `nbytes` of a file that a configuration names."""
        folder = self.path if self.path.is_dir() else self.path.with_suffix("")
        try:
            check_regular(path := _inside(folder, name))
            with path.open("rb") as file:
                return file.read(nbytes)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InvalidParameter(f"cannot read {brief(name)}: {cause}") from error

    @property
    def has_config(self) -> bool:
        # A link that leads nowhere is a configuration that cannot be read, not an absent one.
        return os.path.lexists(self.path / CONFIG_FILE)

    @property
    def has_files(self) -> bool:
        """Whether any of its versions has a file that packwell could serve."""
        with suppress(Error, OSError):
            if any(self.files().values()):
                return True
            config = self.config()
            if config and config.model_file and not config.other_runtime:
                return any(self.files(config.model_file).values())
        return False

    @property
    def is_hugging_face(self) -> bool:
        """Whether it is one such folder, with no versions and no ONNX file at its top."""
        kinds = (self.path / CHECKPOINT_CONFIG, self.path / NESTED_ONNX)
        return any(self.files() == {1: [path]} for path in kinds)

    @property
    def has_adapters(self) -> bool:
        with suppress(OSError):
            return any(is_adapter(path) for paths in self.files().values() for path in paths)
        return False


def find(folder: Path, only: str | None, has_onnx_name: bool = False) -> list[ModelFolder] | None:
    """Return the models, or those named `only`. None means that the folder has no model's file.

    `has_onnx_name` says that the store has a model from the folder whose name is "onnx".
    """
    roots = [folder]
    if not _has_files(folder) or (has_onnx_name and _was_read_deeper(folder)):
        # One level deeper: KServe's runtime links its storage into the folder.
        roots = [path for path in _visible(folder) if _is_folder(path)]
        if not (roots := list(filter(_has_files, roots))):
            return None
    return [model for root in roots for model in scan(root, only)]


def scan(folder: Path, only: str | None) -> Iterator[ModelFolder]:
    """Yield what may be the models directly in a folder, whether or not they have files."""
    own_name, has_own_versions = folder.absolute().name, False
    for entry in _visible_names(folder):
        may_be_own = only in (None, own_name) and _VERSION.fullmatch(entry)
        if not may_be_own and only not in (None, entry, entry[: -len(".onnx")]):
            continue
        path = folder / entry
        if not _is_folder(path):
            if _is_onnx(path) and only in (None, path.stem):
                yield ModelFolder(path.stem, path)
        elif _is_version(path) and not _has_versions(path):
            has_own_versions = True  # The folder is one model's, as KServe mounts it.
        elif only in (None, entry):
            yield ModelFolder(entry, path)
    if has_own_versions and only in (None, own_name):
        yield ModelFolder(own_name, folder, is_mount=True)


def list_model_files(folder: Path) -> list[tuple[Path, int, int]]:
    """Return each model file's path, size and time, which change while a folder is filled."""
    with suppress(OSError):
        models = [model for model in find(folder, None) or () if model.has_files]
        versions = (paths for model in models for paths in model.files().values())
        places = {path.parent for paths in versions for path in paths}
        places.update(place for m in models for place in m.places.values() if place.is_dir())
        stats = {file: file.lstat() for place in sorted(places) for file in _visible(place)}
        return [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
    return []


def is_adapter(path: Path) -> bool:
    return path.name == CONFIG


def is_checkpoint(path: Path) -> bool:
    """Return whether a model's file stands for the Hugging Face folder that it lies in."""
    return path.name == CHECKPOINT_CONFIG


def check_regular(path: Path) -> None:
    """Refuse a pipe or a device, whose reading might never end."""
    if path.exists() and not path.is_file():
        raise InvalidParameter(f"{brief(path.name)} is not a regular file")


def _has_files(folder: Path) -> bool:
    with suppress(OSError):
        return any(model.has_files for model in scan(folder, None))
    return False


def _was_read_deeper(folder: Path) -> bool:
    """Return whether a release that knew no Hugging Face folders found a model "onnx" in one."""
    models = [model for model in scan(folder, None) if model.has_files]
    return all(model.is_hugging_face for model in models) and any(
        (model.path / NESTED_ONNX).exists() for model in models
    )


def _model_files(place: Path, named: str = "") -> list[Path]:
    """Return the files in a version's folder that may be its model. More than one is a fault."""
    if named:
        path = _inside(place, named)
        files = [path] if os.path.lexists(path) else []
    else:
        every = _visible(place)
        onnx = list(filter(_is_onnx, every))
        usual = [file for file in onnx if file.name == "model.onnx"]
        files = usual or onnx or list(filter(is_adapter, every)) or _folder_model(place, every)
    # Triton keeps a model with external data as model.onnx/model.onnx.
    return [_within(file) if file.is_dir() else file for file in files]


def _folder_model(place: Path, files: list[Path]) -> list[Path]:
    """Return a folder's config.json if packwell can build that model, or else its nested export."""
    names = {file.name for file in files}
    if "model.py" in names:  # That is Triton's Python backend.
        return []
    with suppress(Error):
        if CHECKPOINT_CONFIG in names and is_buildable(LocalFolder(place)):
            return [place / CHECKPOINT_CONFIG]
    # With none of these files, it may be a repository that holds a model named "onnx".
    is_one_model = not names.isdisjoint((CHECKPOINT_CONFIG, *READER_FILES))
    return [place / NESTED_ONNX] if is_one_model and (place / NESTED_ONNX).exists() else []


def _within(folder: Path) -> Path:
    namesake = folder / folder.name
    return namesake if namesake.exists() else folder / "model.onnx"


def _inside(folder: Path, name: str) -> Path:
    # A configuration may come with a request, and labels are sent back.
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InvalidParameter(f"{brief(name)} is outside the model's folder")
    return folder / name


def _visible(folder: Path) -> list[Path]:
    return [folder / name for name in _visible_names(folder)]


def _visible_names(folder: Path) -> list[str]:
    names = os.listdir(folder)  # noqa: PTH208 - Making a path of each takes ten times as long.
    return sorted(name for name in names if not name.startswith(".") and name != "lost+found")


def _is_folder(path: Path) -> bool:
    """Say whether a path is a folder. One that cannot be looked at counts, and fails by itself."""
    try:
        return path.is_dir()
    except OSError:
        return not _is_onnx(path)


def _is_version(path: Path) -> bool:
    return bool(_VERSION.fullmatch(path.name)) and _is_folder(path)


def _has_versions(folder: Path) -> bool:
    with suppress(OSError):
        return any(map(_is_version, _visible(folder)))
    return False


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"
