"""What a bucket keeps of one version besides its description: all that a host needs to load it."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from packwell.operators import Source
from packwell.store.blobs import PendingBlobs
from packwell.store.loading.definitions import (
    Definition,
    ModelDefinition,
    from_document,
    to_json,
)
from packwell.store.loading.upgrades.model_definitions import outlasts_refusal
from packwell.store.records import EntryUse, Registration

_NOT_IMPORTED = 0  # as a definition's `importer`


class VersionRecord(NamedTuple):
    """A definition without what an import derives, its blobs' sizes, and its entries."""

    definition: Definition
    sizes: Mapping[str, int]
    entries: tuple[EntryUse, ...]
    tables: tuple[EntryUse, ...]

    @classmethod
    def of(
        cls, registration: Registration, definition: Definition, blobs: PendingBlobs
    ) -> "VersionRecord":
        if isinstance(definition, ModelDefinition) and not outlasts_refusal(definition):
            definition = ModelDefinition(definition.source, _NOT_IMPORTED)
        sizes = {digest: blobs.size(digest) for digest in sorted(definition.blobs)}
        return cls(definition, sizes, registration.entries, registration.tables)

    @classmethod
    def from_blob(cls, blob: np.ndarray) -> "VersionRecord":
        fields = json.loads(blob.tobytes())
        definition = from_document(fields["definition"])
        assert definition
        entries, tables = (tuple(map(EntryUse._make, fields[n])) for n in ("entries", "tables"))
        return cls(definition, fields["sizes"], entries, tables)

    def to_blob(self) -> Source:
        fields = self._asdict() | {"definition": json.loads(to_json(self.definition))}
        return Source.of(np.frombuffer(json.dumps(fields).encode(), np.uint8))
