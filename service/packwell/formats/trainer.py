"""Recognizes the output folder of transformers' Trainer, whose models lie one level down."""

import re
from pathlib import Path

from packwell.errors import InvalidParameter

_MODEL_FILES = ("config.json", "adapter_*", "*.onnx", "onnx/model.onnx")
_SHOWN = 3


def checkpoints_hint(folder: Path) -> str:
    """Point to a folder's checkpoints if it holds no model itself, or else return nothing."""
    names = [path.name for path in folder.glob("checkpoint-*") if path.is_dir()]
    steps = {name: int(name[11:]) for name in names if re.fullmatch("checkpoint-[0-9]+", name)}
    if not steps or any(any(folder.glob(pattern)) for pattern in _MODEL_FILES):
        return ""
    latest = sorted(steps, key=steps.__getitem__, reverse=True)
    shown = ", ".join(latest[:_SHOWN]) + (", ..." if latest[_SHOWN:] else "")
    return (
        f"the folder holds no model, only a Trainer's checkpoints ({shown}): "
        f"use one of those, such as {folder / latest[0]}"
    )


def check_not_trainer_output(folder: Path) -> None:
    """Refuse a folder that holds only checkpoints. Which of them is best is not ours to guess."""
    if hint := checkpoints_hint(folder):
        raise InvalidParameter(hint)
