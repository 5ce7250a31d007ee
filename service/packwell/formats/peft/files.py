"""The two files of an adapter, as PEFT saves them and as a client sends them."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from packwell.errors import InvalidParameter, NotFound, TooLarge
from packwell.formats.trainer import check_not_trainer_output

CONFIG, WEIGHTS = FILES = "adapter_config.json", "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
HUB_NAME = r"\w[\w.-]*(/[\w.-]+)?"

_MOST_CONFIG_BYTES = 1 << 20
_MOST_NAMES, _LONGEST_NAME = 4096, 300  # of modules


def read_adapter(folder: Path) -> tuple[bytes, bytes]:
    """Return the bytes of an adapter's configuration, and of its weights."""
    if not folder.is_dir():
        raise NotFound(f"there is no adapter folder {folder}")
    check_not_trainer_output(folder)
    if (folder / PICKLE).exists() and not (folder / WEIGHTS).exists():
        raise only_pickled(str(folder))
    try:
        return (folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes()
    except OSError as error:
        raise InvalidParameter(f"cannot read {error.filename}: {error.strerror}") from error


def only_pickled(place: str) -> InvalidParameter:
    """Make the error for a folder that has an adapter's `PICKLE` in place of its `WEIGHTS`."""
    return InvalidParameter(
        f"{place} holds {PICKLE}, which is a pickle: save the adapter with safe_serialization=True"
    )


def read_config(config: bytes) -> dict[str, Any]:
    """Parse an adapter's configuration."""
    if len(config) > _MOST_CONFIG_BYTES:
        raise TooLarge(f"{CONFIG} is past the limit of {_MOST_CONFIG_BYTES} bytes")
    try:
        options = json.loads(config)
    except (RecursionError, ValueError) as error:
        raise InvalidParameter(f"{CONFIG} is not JSON: {error}") from error
    if not isinstance(options, dict) or "peft_type" not in options:
        raise InvalidParameter(f"{CONFIG} has no peft_type, so PEFT did not write it")
    return options


def check_base(options: Mapping[str, Any], repository: str) -> None:
    """Refuse an adapter that names another model of the Hub than its base's `repository`.

    Their shapes may well fit, and the answers would then be wrong. A path names no model.
    """
    named = str(options.get("base_model_name_or_path") or "")
    if not repository or not re.fullmatch(HUB_NAME, named):
        return
    # The oldest models also go by their last part alone, as `bert-base-uncased` does.
    short, long = sorted((f"/{named}".lower(), f"/{repository}".lower()), key=len)
    if not long.endswith(short):
        raise InvalidParameter(
            f"the adapter was trained on {named[:200]}, and its base here is {repository}: use "
            "that model, or if both have the same weights, allow_other_base (--allow-other-base)"
        )


def module_names(given: str | Iterable[str]) -> tuple[str, ...]:
    """Check the names of the modules to ignore, and sort them. Commas part names too."""
    texts = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(text, str) for text in texts):
        raise InvalidParameter("ignore_modules must hold the names of modules, as strings")
    if sum(1 + text.count(",") for text in texts) > _MOST_NAMES:
        raise TooLarge(f"ignore_modules may hold at most {_MOST_NAMES} names")
    names = {name.strip() for text in texts for name in text.split(",")} - {""}
    for name in names:
        if not name.isprintable() or len(name) > _LONGEST_NAME:
            raise InvalidParameter(f"ignore_modules holds {name!r:.80}, which is no module's name")
    return tuple(sorted(names))


def base_name(options: Mapping[str, Any]) -> str:
    """Return the last part of the base's name or path, or nothing if the adapter gives none."""
    path = str(options.get("base_model_name_or_path") or "")
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
