"""The formats in which a store keeps models."""

from packwell.formats.huggingface.archive import FolderArchive
from packwell.formats.model_files import ModelFiles
from packwell.formats.onnx.stored_file import OnnxFile

FORMATS: dict[str, type[ModelFiles]] = {row.format: row for row in (OnnxFile, FolderArchive)}
