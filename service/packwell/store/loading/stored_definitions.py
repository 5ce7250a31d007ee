"""Reads definitions from the registry, and finds the stored models that are like a new one."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

from packwell.errors import InvalidState
from packwell.store.blobs import BlobStore, DamagedSource, PendingBlobs
from packwell.store.loading.definitions import (
    Definition,
    ModelDefinition,
    ModelSource,
    from_document,
)
from packwell.store.loading.model_loader import is_current
from packwell.store.loading.sources import OpenSource
from packwell.store.loading.upgrades.model_definitions import upgraded
from packwell.store.loading.version_record import VersionRecord
from packwell.store.records import Registration, RegistrationRemoved
from packwell.store.registry.registry import Registry
from packwell.store.registry.rows import LOST, LOST_DEFINITION

_PROBED_PARTS = 8  # of a file, to find the stored models that are most like it


class StoredDefinitions:
    """Gives typed definitions, whichever release stored them. `record_of` fetches a stub's."""

    def __init__(
        self,
        registry: Registry,
        blobs: BlobStore,
        record_of: Callable[[Registration], VersionRecord],
    ) -> None:
        self._registry, self._blobs, self._record_of = registry, blobs, record_of

    def read(self, registration: Registration, blobs: PendingBlobs) -> Definition:
        """Return a definition. `blobs` gains any that an earlier format did not store as blobs."""
        if registration.is_stub:
            return self._record_of(registration).definition
        text = self._registry.definition(registration.serial)
        if text is None:
            raise RegistrationRemoved
        if text == LOST_DEFINITION:
            raise InvalidState(LOST)
        document = json.loads(text)
        return from_document(document) or upgraded(document, blobs)

    def source(self, model: Registration) -> OpenSource:
        """Open what a model was registered from."""
        blobs = PendingBlobs(self._blobs)
        definition = self.read(model, blobs)
        assert isinstance(definition, ModelDefinition)
        return OpenSource.of(definition.source, blobs)

    def is_current(self, model: Registration) -> bool:
        """Return whether a model can load without an import."""
        definition = self._model(model.serial)
        return definition is not None and is_current(definition)

    def is_lost(self, registration: Registration) -> bool:
        """Return whether damage to the registry has taken its definition."""
        return self._registry.definition(registration.serial) == LOST_DEFINITION

    def is_sound(self, registration: Registration) -> bool:
        """Read all of a registration's blobs, and return whether each matches its digest."""
        try:
            for digest in self._registry.blobs(registration.serial):
                self._blobs.load(digest)
        except DamagedSource:
            return False
        return True

    def has_source(self, model: Registration, given: OpenSource) -> bool:
        """Return whether a model was registered from the same bytes, at the same precision."""
        try:
            return given.is_same_model(self.source(model).source)
        except (InvalidState, RegistrationRemoved):  # Only the digest of its file is left.
            return model.digest == given.in_memory(limited=False).digest

    def is_unchanged(self, model: Registration, given: OpenSource) -> bool:
        """Return whether it `has_source`, and any adapter also has the same base and options."""
        if not self.has_source(model, given):
            return False
        if not given.source.adapter or self.is_lost(model):
            return True
        stored = self.source(model).source.adapter
        return stored in (given.source.adapter, replace(given.source.adapter, files={}))

    def like(self, source: ModelSource) -> Iterator[ModelDefinition]:
        """Yield the newest models that have some of a source's parts."""
        step = max(1, len(source.parts) // _PROBED_PARTS)
        serials = self._registry.usage.latest_users(source.parts[::step])
        yield from filter(None, map(self._model, serials))

    def _model(self, serial: int) -> ModelDefinition | None:
        """Return a model's definition, unless it is gone or has an earlier format."""
        definition = from_document(json.loads(self._registry.definition(serial) or "{}"))
        return definition if isinstance(definition, ModelDefinition) else None
