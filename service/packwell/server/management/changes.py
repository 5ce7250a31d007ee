"""Makes the changes that one request asks for, and logs each with who made it.

Every method blocks, so a transport calls it through the worker's change queue.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import IO, Any

import numpy as np

from packwell.cache import CacheStats
from packwell.errors import UnsupportedParameter
from packwell.models.precision import Precision
from packwell.server.context import RequestContext
from packwell.server.inference.warm_up import WarmUpRunner
from packwell.server.logs import record_change
from packwell.server.management.load_request import LoadRequest
from packwell.server.management.repository import Description
from packwell.server.model_folder import ModelFolder, has_servable_file, log_ignored_fields
from packwell.server.monitoring.recorder import MetricsRecorder
from packwell.store import (
    Destination,
    Issued,
    KeyRights,
    Registered,
    Registration,
    Store,
    check_name,
)
from packwell.wire.tar import TarFolder


class Management:
    """Changes the store on behalf of a request's principal. A `kind` is "operator" or "model"."""

    def __init__(
        self,
        store: Store,
        folder: ModelFolder,
        warm_ups: WarmUpRunner,
        metrics: MetricsRecorder,
        request: RequestContext,
    ) -> None:
        self._store = store
        self._folder = folder
        self._warm_ups = warm_ups
        self._metrics = metrics
        self._by, self._request_id = request.principal, request.id

    # A key may make these, to its own names.

    def put_operator(
        self,
        name: str,
        type: str,
        parameters: Mapping[str, object],
        tensors: Mapping[str, np.ndarray],
        **options: Any,
    ) -> Registered:
        """Register an operator, with the options of `Store.put_operator`."""
        put = self._store.put_operator(name, type, parameters, tensors, by=self._by, **options)
        self._log("put operator", name, replaced=not put.created)
        return put

    def put_model(
        self, to: Destination, file: IO[bytes], precision: Precision | None
    ) -> tuple[Registered, Description]:
        """Register an ONNX file. Return what that did, and the model."""
        return self._pushed(self._store.uploads.put_model(self._with_sender(to), file, precision))

    def put_archive(
        self, to: Destination, folder: TarFolder, max_bytes: int, precision: Precision | None
    ) -> tuple[Registered, Description]:
        """Do as `put_model` does, for a folder."""
        uploads = self._store.uploads
        return self._pushed(
            uploads.put_archive(self._with_sender(to), folder, max_bytes, precision)
        )

    def put_parts(
        self, to: Destination, upload: IO[bytes], max_bytes: int, precision: Precision | None
    ) -> tuple[Registered, Description]:
        """Do as `put_model` does, for only the parts that the store lacks."""
        uploads = self._store.uploads
        return self._pushed(uploads.put_parts(self._with_sender(to), upload, max_bytes, precision))

    def put_adapter(
        self, name: str, files: tuple[bytes, bytes], **options: Any
    ) -> tuple[Registered, Description]:
        """Do as `put_model` does, for an adapter with the options of `Store.put_adapter`."""
        return self._pushed(self._store.put_adapter(name, files, by=self._by, **options))

    def promote(self, name: str, version: int | None) -> Description:
        """Make a version the default, or with None the highest, and describe that one."""
        default = self._store.versions.promote(name, version, self._by)
        self._log("promote", name, version=version)
        return self._described(default)

    def rollback(self, name: str) -> Description:
        """Promote the version that answered before the default did, and describe it."""
        default = self._store.versions.rollback(name, self._by)
        self._log("rollback", name, version=default.version)
        return self._described(default)

    def delete(
        self, kind: str, name: str, version: int | None = None, among: Collection[int] | None = None
    ) -> None:
        """Delete one version or all, as `Store.delete` does."""
        deleted = self._store.delete(name, kind=kind, version=version, among=among, by=self._by)
        self._deleted(name, deleted)

    def prune(self, name: str, keep: int) -> None:
        """Delete all versions but the default and the `keep` highest."""
        self._deleted(name, self._store.versions.prune(name, keep, self._by))

    # The routes of these are closed to keys.

    def load(self, name: str, parameters: Mapping[str, str | bytes]) -> None:
        """Serve a name and warm it up: from the files that are sent, the folder, or the store.

        The parameters are the protocol's: `config` as JSON, and each `file:PATH`.
        """
        check_name(name)
        request = LoadRequest(parameters)
        if request.ignore_modules is not None:
            self._store.load(name, ignore_modules=request.ignore_modules)
        if request.models or not self._load_from_folder(name, request):
            self._load_from_store(name, request)
        self._log("load", name)
        for registration in self._store.registrations(name=name):
            self._warm_ups.run(registration)

    def unload(self, name: str) -> None:
        self._store.unload(name)
        self._log("unload", name)

    def put_cache(self, name: str, max_bytes: int | None, create_only: bool) -> CacheStats:
        """Change a cache and read it back in one job, so that no full queue can hide the change."""
        self._store.caches.put(name, max_bytes, create_only=create_only)
        self._log("put cache", name, max_bytes=max_bytes)
        return self._store.caches.stats(name)

    def finalize_cache(self, name: str, kind: str) -> CacheStats:
        stats = self._store.caches.finalize(name, kind)
        self._log("finalize cache", name, kind=kind)
        return stats

    def prune_cache(self, name: str) -> CacheStats:
        stats = self._store.caches.prune(name)
        self._log("prune cache", name)
        return stats

    def delete_cache(self, name: str) -> None:
        self._store.caches.delete(name)
        self._log("delete cache", name)

    def put_key(self, name: str, rights: KeyRights, **conditions: bool) -> Issued:
        issued = self._store.keys.put(name, rights, **conditions)
        action = "create key" if issued.token else "update key"
        self._log(action, name, rights=rights.model_dump(mode="json"))
        return issued

    def revoke_key(self, name: str) -> None:
        self._store.keys.revoke(name)
        self._log("revoke key", name)

    def _log(self, action: str, name: str, **details: object) -> None:
        by, request_id = self._by.name, self._request_id
        record_change(by=by, action=action, name=name, **details, request_id=request_id)

    def _with_sender(self, to: Destination) -> Destination:
        return to._replace(by=self._by)

    def _pushed(self, registered: Registered) -> tuple[Registered, Description]:
        model = registered.registration
        self._log("push", model.name, version=model.version, replaced=not registered.created)
        self._deleted(model.name, registered.pruned)
        return registered, self._described(model)

    def _deleted(self, name: str, versions: Sequence[int]) -> None:
        """Log that these versions are gone, and drop their metrics."""
        if versions:
            self._log("delete", name, versions=versions)
            self._metrics.forget([(name, number) for number in versions])

    def _described(self, model: Registration) -> Description:
        return Description(model.seen_by(self._by), self._store.catalogue.versions(model.name))

    def _load_from_folder(self, name: str, request: LoadRequest) -> bool:
        """Serve a name as the model folder has it. Return False if that has no file for it."""
        results = self._folder.scan_model(name, request.config)
        for result in results:
            if result.error:
                raise result.error
        if has_servable_file(results):
            self._store.load(name)
            return True
        if results and not self._store.catalogue.versions(name):
            raise UnsupportedParameter(f"model {name!r}: {results[0].reason}")
        return False

    def _load_from_store(self, name: str, request: LoadRequest) -> None:
        """Serve the request's files if it has any, and otherwise the name's stored versions."""
        config = request.checked_config(self._store.catalogue.config(name))
        if request.models:  # The configuration came with them, so it is theirs whatever its name.
            self._store.load_files(name, request.models, config, request.precision)
        else:
            if request.config:
                request.config.parsed.check_name(name)
            self._store.load(name, config)
        if request.config:
            log_ignored_fields(name, request.config.parsed.ignored)
