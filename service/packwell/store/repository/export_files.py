"""Finds the tokenizer or the image processor beside an ONNX file in a model folder.

A fault in these files never stops the model, which then takes only tensors.
"""

from contextlib import suppress
from pathlib import Path

from packwell.errors import Error
from packwell.formats.contents import side_files
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.sources import setting_files
from packwell.formats.reader_files import READER_FILES


def names(place: Path) -> list[str]:
    """Name the side files in a version's folder. A loose ONNX file is its own place, with none."""
    try:
        present = [path.name for path in place.iterdir() if path.name in READER_FILES]
        if not present:
            return []
        with suppress(Error):
            return side_files(LocalFolder(place))
        # Its modules.json is at fault, which a request for texts will be told.
        return sorted(setting_files([path.name for path in place.iterdir() if path.is_file()]))
    except OSError:
        return []


def read(place: Path) -> dict[str, bytes]:
    """Read all of the side files or none, since only some might give wrong answers."""
    try:
        return {name: (place / name).read_bytes() for name in names(place)}
    except OSError:
        return {}
