"""Reads a source, such as a folder or `hf://ORG/NAME`, into what is sent to a store."""

from collections.abc import Mapping
from os import PathLike
from typing import NamedTuple

from packwell.formats.huggingface.archive import FolderArchive, archived
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.reader import CONFIG, read_family
from packwell.formats.huggingface.sentence_modules import MODULES, read_modules
from packwell.formats.huggingface.sources import onnx_file, open_folder, setting_files
from packwell.formats.huggingface.tensors import SHARD_INDEX, weight_files
from packwell.formats.onnx.reader import inline_external_data
from packwell.formats.onnx.stored_file import OnnxFile


class ModelContents(NamedTuple):
    """A model's file in one of the `FORMATS`, and what a task needs beside it, by name."""

    format: str
    content: bytes
    side_files: Mapping[str, bytes]
    repository: str
    """Its name on the Hub, if it came from there."""


def read_folder(source: str | PathLike[str]) -> ModelContents:
    """Read the model in a folder, which may need a download. Nothing is imported."""
    folder = open_folder(source)
    if name := onnx_file(folder):
        folder.map(name)  # This names a file that is empty or a Git LFS pointer.
        format, content = OnnxFile.format, inline_external_data(folder.path / name)
    else:
        files = {name: folder.map(name) for name in graph_files(folder)}
        format, content = FolderArchive.format, archived(files)
    others = {name: folder.map(name).tobytes() for name in side_files(folder)}
    return ModelContents(format, content, others, folder.repository)


def graph_files(folder: LocalFolder) -> list[str]:
    """Name the files from which a folder's graph is built."""
    read_family(folder)  # An unknown family is a better message than a missing file.
    modules = read_modules(folder)
    subfolders = [module.path for module in modules if module.kind == "Dense"]
    settings = [CONFIG, MODULES, SHARD_INDEX, *(f"{module.path}/{CONFIG}" for module in modules)]
    settings += (f"{path}/{SHARD_INDEX}" for path in subfolders)
    weights = [name for path in ("", *subfolders) for name in weight_files(folder, path)]
    return [*filter(folder.has, settings), *weights]


def side_files(folder: LocalFolder) -> list[str]:
    """Name the files that say how texts or pictures become a model's inputs."""
    at_top = setting_files([path.name for path in folder.path.iterdir()])
    of_modules = [f"{module.path}/{CONFIG}" for module in read_modules(folder)]
    return sorted(filter(folder.has, at_top + of_modules))
