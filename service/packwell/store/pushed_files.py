"""Gives back the files that a model was pushed as."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from packwell.formats.onnx.stored_file import OnnxFile
from packwell.formats.parts import file_size
from packwell.formats.peft import beside
from packwell.formats.peft.files import CONFIG, WEIGHTS
from packwell.store.loading.definitions import ModelSource
from packwell.store.loading.sources import ADAPTER_LABELS, OpenSource
from packwell.store.records import Registration, RegistrationRemoved
from packwell.store.registrar import Registrar
from packwell.wire.documents import Reserve


class PushedFiles(NamedTuple):
    """One version's files by name. Unless they are a folder, there is just an ONNX file."""

    registration: Registration
    files: Mapping[str, np.ndarray]
    is_folder: bool


def read_pushed_files(
    registrar: Registrar, name: str, version: int | None, reserve: Reserve
) -> PushedFiles:
    """Read and check a version's files, by default the promoted or the highest one's.

    An adapter has only its own, and none of its base's. `reserve` is told of the memory first.
    """
    registry = registrar.registry
    registration = registry.named(name, "model", version or registry.promoted_or_highest(name))[-1]
    try:
        if registration.is_stub:  # Its files are then read from the disk, and their sizes known.
            registration = registrar.restore(registration).registration
        opened = registrar.definitions.source(registration)
    except RegistrationRemoved:  # It was replaced meanwhile.
        return read_pushed_files(registrar, name, version, reserve)
    source = opened.source
    if not source.adapter:
        files = _load(opened, source.side_files, reserve) | _model_files(opened, reserve)
    elif source.adapter.files:
        files = _load(opened, source.adapter.files, reserve)
    else:
        config = json.dumps(source.adapter.options, indent=2).encode()
        files = _load(opened, _adapter_blobs(registrar, source), reserve)
        files[CONFIG] = np.frombuffer(config, np.uint8)
    return PushedFiles(registration, files, len(files) > 1 or source.format != OnnxFile.format)


def _load(opened: OpenSource, blobs: Mapping[str, str], reserve: Reserve) -> dict[str, np.ndarray]:
    reserve(sum(map(opened.blobs.size, blobs.values())))
    return {name: opened.blobs.load(digest) for name, digest in blobs.items()}


def _model_files(opened: OpenSource, reserve: Reserve) -> dict[str, np.ndarray]:
    size = file_size(opened.files.frame)
    reserve(2 * size)  # The parts are read, and then joined.
    files = opened.files.named_files()
    reserve(-size)
    return files


def _adapter_blobs(registrar: Registrar, source: ModelSource) -> dict[str, str]:
    """Tell an adapter's files from its base's, where a store before format 7 did not list them."""
    assert source.adapter
    blobs = {name: source.side_files[name] for name in beside.NAMES if name in source.side_files}
    blobs.pop(beside.LABELS, None)  # That one is the base's.
    base = registrar.registry.find(source.adapter.base, source.adapter.base_version)
    if base and blobs.items() <= registrar.definitions.source(base).source.side_files.items():
        blobs = {}
    if ADAPTER_LABELS in source.side_files:
        blobs[beside.LABELS] = source.side_files[ADAPTER_LABELS]
    return blobs | {WEIGHTS: source.side_files[WEIGHTS]}
