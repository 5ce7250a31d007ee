"""Reads a source, such as a folder or `hf://ORG/NAME`, into what is sent to a store."""

import math
from collections.abc import Mapping
from itertools import accumulate
from os import PathLike
from typing import NamedTuple

from packwell.errors import TooLarge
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


def read_folder(source: str | PathLike[str], max_bytes: float = math.inf) -> ModelContents:
    """Read the model in a folder, which may need a download. Nothing is imported.

    Its settings may name one file in many ways, so `max_bytes` is not implied by the folder's size.
    """
    folder = open_folder(source)
    graph = onnx_file(folder)
    own, beside = [graph] if graph else graph_files(folder), side_files(folder)
    # Mapping also names a file that is empty or a Git LFS pointer.
    for size in accumulate(len(folder.map(name)) for name in own + beside):
        _check_size(size, max_bytes)
    if graph:
        format, content = OnnxFile.format, inline_external_data(folder.path / graph)
        _check_size(len(content), max_bytes)
    else:
        format, content = FolderArchive.format, archived({name: folder.map(name) for name in own})
    others = {name: folder.map(name).tobytes() for name in beside}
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


def _check_size(size: int, max_bytes: float) -> None:
    if size > max_bytes:
        raise TooLarge(f"the model is past the limit of {max_bytes} bytes (--max-model-bytes)")
