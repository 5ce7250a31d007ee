"""Finds the models in a repository's folders, as Triton and KServe lay them out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from packwell.errors import InvalidParameter
from packwell.store import triton_config
from packwell.store.triton_config import TritonConfig
from packwell.wire import adapter_files
from packwell.wire.documents import brief

_VERSION = re.compile(r"[1-9][0-9]*")


@dataclass(frozen=True)
class ModelFolder:
    """The files that may be each version of a name. None are listed for another runtime's model."""

    name: str
    path: Path
    files: dict[int, list[Path]]
    config: TritonConfig | None = None

    @property
    def has_files(self) -> bool:
        return any(self.files.values())

    @property
    def why_unsupported(self) -> str:
        runtime = self.config and self.config.other_runtime
        needs = f"it needs Triton's {brief(runtime)}, and " if runtime else ""
        named = self.config and self.config.model_file
        lacks = f"file {brief(named)}" if named and not runtime else "ONNX file"
        return f"{needs}its folder has no {lacks}; packwell serves only ONNX models"


def find(folder: Path, only: str | None, override: str | None) -> list[ModelFolder]:
    """`override` is JSON to be read in place of any configuration."""
    found = list(_scan(folder, override))
    # One level deeper if need be: KServe's runtime links its storage into the folder.
    if not any(each.has_files for each in found):
        paths = (path for path in _visible(folder) if path.is_dir())
        inner = [each for path in paths for each in _scan(path, override)]
        found = inner if any(each.has_files for each in inner) else found
    return [each for each in found if only in (None, each.name)]


def is_adapter(path: Path) -> bool:
    return path.name == adapter_files.CONFIG


def _scan(folder: Path, override: str | None) -> Iterator[ModelFolder]:
    own_versions = []
    for path in _visible(folder):
        if not path.is_dir():
            if _is_onnx(path):
                config = _config(path.with_suffix(""), override) if override else None
                yield ModelFolder(path.stem, path, {1: [path]}, config)
        elif versions := list(filter(_is_version, _visible(path))):
            yield _model(path.name, path, {int(each.name): each for each in versions}, override)
        elif _is_version(path):  # The folder is one model's, as KServe mounts it.
            own_versions.append(path)
        elif (model := _model(path.name, path, {1: path}, override)).has_files or model.config:
            yield model
    if own_versions:
        places = {int(each.name): each for each in own_versions}
        yield _model(folder.absolute().name, folder, places, override)


def _model(name: str, path: Path, places: dict[int, Path], override: str | None) -> ModelFolder:
    config = _config(path, override)
    named = config.model_file if config and not config.other_runtime else ""
    files = {version: _files(place, named) for version, place in places.items()}
    return ModelFolder(name, path, files, config)


def _config(folder: Path, override: str | None) -> TritonConfig | None:
    if override is not None:
        return TritonConfig.from_json(override, partial(_read, folder))
    has_file = (folder / triton_config.FILE).exists()
    return TritonConfig.from_file(partial(_read, folder)) if has_file else None


def _files(place: Path, named: str) -> list[Path]:
    every = _visible(place)
    onnx = list(filter(_is_onnx, every))
    files = (
        [file for file in every if file.name == named]
        or [file for file in onnx if file.name == "model.onnx"]
        or onnx
        or list(filter(is_adapter, every))
    )
    # Triton keeps a model with external data as model.onnx/model.onnx.
    return [_within(file) if file.is_dir() else file for file in files]


def _within(folder: Path) -> Path:
    return own if (own := folder / folder.name).exists() else folder / "model.onnx"


def _read(folder: Path, name: str) -> bytes:
    # A configuration may come with a request, and labels are sent back.
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InvalidParameter(f"{brief(name)} is outside the model's folder")
    try:
        with (folder / name).open("rb") as file:
            content = file.read(triton_config.MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidParameter(f"cannot read {brief(name)}: {cause}") from error
    if len(content) > triton_config.MOST_BYTES:
        raise InvalidParameter(f"{brief(name)} is past {triton_config.MOST_BYTES} bytes")
    return content


def _visible(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name != "lost+found"
    )


def _is_version(path: Path) -> bool:
    return bool(_VERSION.fullmatch(path.name)) and path.is_dir()


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"
