"""Reads the settings of tokenizers, processors and exports, in which null means the default."""

from collections.abc import Mapping
from typing import Any

from packwell.formats.huggingface.config import Record, read_settings


def parse_settings(record: type[Record], settings: Mapping[str, Any], file: str) -> Record:
    """Make a record of those settings of `file` that are not null."""
    return read_settings(record, {k: v for k, v in settings.items() if v is not None}, file)
