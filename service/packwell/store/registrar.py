"""Makes the store's changes to registrations. Each is atomic and durable."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from blake3 import blake3

from packwell.cache import EntrySource
from packwell.cache.sessions import DRY_RUN
from packwell.errors import InvalidState, StorageFull, Unavailable
from packwell.graph import Blueprint, Model
from packwell.operators import Source
from packwell.store.caches import Caches
from packwell.store.definitions import Built, Loader, describe_tensors
from packwell.store.directory import StoreDirectory
from packwell.store.loaded_models import LoadedModels, RegistrationRemoved
from packwell.store.records import Registered, Registration, Served
from packwell.store.registry_rows import LOST


class Registrar:
    """Orders the writes to the blob store, the caches and the registry."""

    def __init__(self, directory: StoreDirectory, caches: Caches, loader: Loader) -> None:
        self.directory = directory
        self.caches = caches
        self.loader = loader
        self.registry = directory.registry
        self.loaded_models = LoadedModels(directory.registry, self.restore)

    def put_operator(
        self,
        name: str,
        type: str,
        parameters: Mapping[str, object],
        sources: Mapping[str, Source],
        cache: str,
    ) -> Registered:
        def build(entries: EntrySource) -> Built:
            return self.loader.operator(type, parameters, sources, entries)

        def is_identical(old: Registration) -> bool:
            definition = self.registry.definition(old.serial)
            if not definition:
                return True  # Its record was lost. Mending it must work in any cache state.
            if (old.type, definition["tensors"]) != (type, describe_tensors(sources)):
                return False
            # Parameters can be spelt in many ways, and only the operator knows their normal form.
            return bool(json.loads(json.dumps(build(DRY_RUN).definition)) == definition)

        with self.directory.write_lock():
            old = next(iter(self._existing(name, "operator")), None)
            identical = old is not None and old.cache == cache and is_identical(old)
            return self._put(name, 1, cache, build, old, identical=identical)

    def put_model(
        self, name: str, version: int | None, content: bytes, cache: str, stamp: str | None = None
    ) -> Registered:
        """Register a file, under the write lock. `stamp` is given for one in a model repository."""
        versions = {each.version: each for each in self._existing(name, "model")}
        version = version or max(versions, default=1)
        old = versions.get(version)
        digest = file_digest(content)
        if stamp is None and old and old.from_folder:
            stamp = ""  # Matches no file, so the folder has the last word at the next start.
        # A lost record has no digest. Mending it must work in any cache state.
        identical = old is not None and old.cache == cache and old.digest in (digest, "")

        def build(entries: EntrySource) -> Built:
            blueprint = Blueprint.from_onnx(content, limited=not identical)
            return self.loader.model(content, blueprint, entries)

        return self._put(
            name, version, cache, build, old, identical=identical, digest=digest, stamp=stamp
        )

    def delete(self, registrations: Collection[Registration]) -> None:
        """Delete registrations and the blobs that only they use, under the write lock."""
        serials = [registration.serial for registration in registrations]
        tensors = {digest for serial in serials for digest in self.registry.tensors(serial)}
        self.registry.delete(serials)
        self.loader.blobs.remove(self.registry.unused(tensors))
        self.loaded_models.synchronize()

    def definition(self, registration: Registration) -> dict[str, Any]:
        definition = self.registry.definition(registration.serial)
        if definition is None:
            raise RegistrationRemoved
        if not definition:
            raise InvalidState(LOST)
        return definition

    def restore(self, registration: Registration, target: str | None = None) -> Served:
        """Build a registration from its stored definition, in any cache state."""
        definition = self.definition(registration)
        loader = replace(self.loader, target=target) if target else self.loader
        with self.caches.using(registration.cache) as cache:
            built = loader.restore(definition, cache.restoring())
        try:
            keys = [entry.key for entry in built.runner.entries]
            if built.sources or keys != [entry.key for entry in registration.entries]:
                registration = self._update_definition(registration, built)
        finally:
            built.release()
        return Served(registration, built.runner)

    def _update_definition(self, old: Registration, built: Built) -> Registration:
        """Record how this release builds a model, so that its new entries are kept."""
        # A restore is no look-up, so the hits and misses stay those of the registration.
        hits = chain((entry.hit for entry in old.entries), repeat(True))
        changes: dict[str, Any] = {
            "entries": tuple(use._replace(hit=next(hits)) for use in built.uses),
            "inputs": built.runner.inputs,
            "outputs": built.runner.outputs,
            "parameters": built.definition.get("parameters", {}),
        }
        if not self.directory.scratch:
            with suppress(StorageFull), self.directory.write_lock():
                current = self.registry.find(old.name, old.version)
                if current and current.serial == old.serial:
                    kept = [] if built.sources else self.registry.tensors(old.serial)
                    return self._commit(replace(current, **changes), built, old, kept)
        return replace(old, **changes)

    def _existing(self, name: str, kind: str) -> list[Registration]:
        found = self.registry.registrations(name)
        if found and found[0].kind != kind:
            raise InvalidState(
                f"the name {name!r} is held by the {found[0].kind} of that name; "
                "delete it, or choose another name"
            )
        return found

    def _put(
        self,
        name: str,
        version: int,
        cache: str,
        build: Callable[[EntrySource], Built],
        old: Registration | None,
        *,
        identical: bool,
        digest: str = "",
        stamp: str | None = None,
    ) -> Registered:
        with (
            self.caches.using(cache) as weights,
            (weights.restoring() if identical else weights).transaction() as entries,
        ):
            built = build(entries)
            runner = built.runner
            is_model = isinstance(runner, Model)
            registration = Registration(
                name=name,
                version=version,
                kind="model" if is_model else "operator",
                type=built.definition.get("type", "onnx"),
                parameters=json.loads(json.dumps(built.definition.get("parameters", {}))),
                cache=cache,
                inputs=runner.inputs,
                outputs=runner.outputs,
                entries=built.uses,
                digest=digest,
                stamp=stamp,
            )
            registration = self._commit(registration, built, old)
        built.release()
        self.loaded_models.synchronize()
        self.loaded_models.add(Served(registration, runner))
        return Registered(old is None, registration)

    def _commit(
        self,
        registration: Registration,
        built: Built,
        old: Registration | None,
        kept: Collection[str] = (),
    ) -> Registration:
        """Write the blobs, then the record. A crash in between leaves only files for `sweep`."""
        digests = {source.digest for source in built.sources}
        replaced = self.registry.tensors(old.serial) if old else []
        doubtful = {*digests, *replaced}
        try:
            self.loader.blobs.add(built.sources)
            return self.registry.put(registration, built.definition, {*digests, *kept})
        except Unavailable:
            doubtful.clear()  # A commit that failed to sync may yet be found after a restart.
            raise
        finally:
            self.loader.blobs.remove(self.registry.unused(doubtful))

    def sweep(self) -> None:
        """Remove what a crash has left."""
        with self.directory.write_lock(frees=True):
            blobs = self.loader.blobs
            blobs.sweep()
            blobs.remove(self.registry.unused(blobs.digests()))
            self.caches.sweep()


def file_digest(content: bytes) -> str:
    return blake3(content).hexdigest()
