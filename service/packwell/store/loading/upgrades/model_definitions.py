"""Reads the definitions of models in stores of formats 1 to 4, which could only hold ONNX.

They stay in the registry as they are, until the model is next loaded. It is then imported again.
"""

from collections.abc import Mapping
from typing import Any

from packwell.formats.onnx.stored_file import OnnxFile
from packwell.formats.peft.files import WEIGHTS
from packwell.store.blobs import PendingBlobs
from packwell.store.loading.definitions import AdapterDefinition, ModelDefinition, ModelSource
from packwell.wire import protobuf

_FIRST_IMPORTER_WITH_KNOWN_FAULTS = 3


def upgraded(document: Mapping[str, Any], blobs: PendingBlobs) -> ModelDefinition:
    """Convert an earlier definition."""
    parts = document["parts"] if "parts" in document else _parts_from_skeleton(document, blobs)
    side_files, adapter = {}, None
    if stored := document.get("adapter"):
        side_files[WEIGHTS] = stored["weights"]
        ignored = tuple(stored.get("ignore_modules", ()))
        adapter = AdapterDefinition(
            stored["options"], stored["base"], stored["base_version"], ignored
        )
    source = ModelSource(OnnxFile.format, tuple(parts), side_files, adapter)
    return ModelDefinition(source, document.get("importer", 1), document.get("blueprint", ""))


def outlasts_refusal(definition: ModelDefinition) -> bool:
    """Return whether an outdated graph serves on, if a new import refuses its file.

    The first importers only checked less than today's. A file that a later one accepted is refused
    now because it was answered wrongly.
    """
    return bool(definition.graph) and definition.importer < _FIRST_IMPORTER_WITH_KNOWN_FAULTS


def _parts_from_skeleton(document: Mapping[str, Any], blobs: PendingBlobs) -> tuple[str, ...]:
    """Cut anew a file that was kept as a skeleton, with its large tensors by their offsets."""
    skeleton = blobs.load(document["skeleton"])
    pieces, position = list[memoryview](), 0
    for offset, digest in document["pieces"]:
        pieces += skeleton[position:offset].data, blobs.load(digest).data
        position = offset
    content = protobuf.joined([*pieces, skeleton[position:].data])
    return OnnxFile.cut(blobs, content, limited=False).parts
