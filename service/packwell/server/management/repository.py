"""Describes, registers, loads and deletes models and operators, where one store call is not enough.

Every method blocks, so a transport calls it through the worker's read queue or change queue.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import IO, Any, NamedTuple

from packwell.errors import InvalidState, NotFound, UnsupportedParameter
from packwell.models.precision import Precision
from packwell.server.inference.warm_up import WarmUpRunner
from packwell.server.management.load_request import LoadRequest
from packwell.server.model_folder import ModelFolder, has_servable_file, log_ignored_fields
from packwell.server.monitoring.recorder import MetricsRecorder, Series
from packwell.store import Destination, Registered, Registration, Store, check_name


class Description(NamedTuple):
    """One version of a model or an operator, and the numbers of all its versions."""

    registration: Registration
    versions: list[int]


class IndexEntry(NamedTuple):
    """A row of the protocol's repository index. `reason` says why it is not ready."""

    name: str
    version: int
    ready: bool
    reason: str


class ModelRepository:
    """Manages what the store and the model folder hold. A `kind` is "operator" or "model".

    A page has all versions of the `limit` names that follow `after`.
    """

    def __init__(
        self, store: Store, folder: ModelFolder, warm_ups: WarmUpRunner, metrics: MetricsRecorder
    ) -> None:
        self._store = store
        self._folder = folder
        self._warm_ups = warm_ups
        self._metrics = metrics

    # Reading

    def describe_served(self, name: str, version: int | None = None) -> Description:
        """Describe a version, by default the one that would answer, and list those in service."""
        self._folder.scanned.wait()
        registration = self._find(name, version)
        versions = self._store.catalogue.versions(name, only_loaded=registration.loaded)
        return Description(registration, versions)

    def describe_stored(self, kind: str, name: str, version: int | None = None) -> Description:
        """Describe a version, by default the highest, and list all, in service or not."""
        versions = self._store.catalogue.versions(name)
        version = version or max(versions, default=None)
        return Description(self._store.registration(name, version, kind=kind), versions)

    def describe_page(
        self, kind: str, after: str = "", limit: int | None = None
    ) -> list[Description]:
        """Describe the highest version of each name on a page."""
        page = self._store.registrations(kind, after=after, limit=limit)
        descriptions = []
        for _, group in groupby(page, lambda registration: registration.name):
            registrations = list(group)
            versions = [registration.version for registration in registrations]
            descriptions.append(Description(registrations[-1], versions))
        return descriptions

    def check_ready(self, name: str, version: int | None = None) -> None:
        """Raise the reason why a model or an operator cannot answer, if there is one."""
        if not self._folder.scanned.is_set():
            raise InvalidState("the server is still reading --models")
        registration = self._find(name, version)
        if registration.failure:
            raise InvalidState(registration.failure)
        if not registration.ready:
            raise InvalidState(
                f"{registration.kind} {registration.label!r} is unavailable: {registration.reason}"
            )

    def index(self, after: str = "", limit: int | None = None) -> list[IndexEntry]:
        """Return a page of the registrations and of the model folder's refused files."""
        entries = [
            IndexEntry(stored.name, stored.version, stored.ready, stored.reason)
            for stored in self._store.registrations(after=after, limit=limit)
        ]
        entries += [
            IndexEntry(file.name, file.version, False, file.reason)
            for file in self._folder.refused_after(after)
        ]
        if limit is None:
            return entries
        names = set(sorted({entry.name for entry in entries})[:limit])
        return sorted(entry for entry in entries if entry.name in names)

    def statistics(
        self,
        name: str | None = None,
        version: int | None = None,
        *,
        after: str = "",
        limit: int | None = None,
    ) -> list[tuple[Registration, Series]]:
        """Return all workers' counts for one version, for a name's versions, or for a page."""
        if name is not None and version is not None:
            registrations = [self._store.registration(name, version)]
        else:
            registrations = self._store.registrations(name=name, after=after, limit=limit)
        return [
            (registration, self._metrics.series((registration.name, registration.version)))
            for registration in registrations
        ]

    def _find(self, name: str, version: int | None) -> Registration:
        try:
            return self._store.registration(name, version)
        except NotFound as error:
            raise self._folder.explain(error, name, version) from None

    # Changing

    def put_model(
        self, to: Destination, file: IO[bytes], precision: Precision | None
    ) -> tuple[Registered, Description]:
        """Register an ONNX file and close it. Return what that did, and the model."""
        with file:  # Freeing gigabytes of disk would stall the event loop, so it is closed here.
            registered = self._store.put_model(
                to.name,
                file,
                cache=to.cache,
                version=to.version,
                create_only=to.create_only,
                precision=precision,
            )
        return self._describe_new(registered)

    def put_parts(
        self, to: Destination, upload: IO[bytes], max_bytes: int, precision: Precision | None
    ) -> tuple[Registered, Description]:
        """Do as `put_model` does, for an upload of only the parts that the store lacks."""
        with upload:
            registered = self._store.put_parts(to, upload, max_bytes, precision)
        return self._describe_new(registered)

    def put_adapter(
        self, name: str, files: tuple[bytes, bytes], **options: Any
    ) -> tuple[Registered, Description]:
        """Do as `put_model` does, for an adapter with the options of `Store.put_adapter`."""
        return self._describe_new(self._store.put_adapter(name, files, **options))

    def delete(self, kind: str, name: str, version: int | None = None) -> None:
        """Delete one version or all, with their metrics."""
        if version:
            versions = [version]
        else:
            versions = [stored.version for stored in self._store.registrations(kind, name)]
        self._store.delete(name, kind=kind, version=version)
        self._metrics.forget([(name, number) for number in versions])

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
        for registration in self._store.registrations(name=name):
            self._warm_ups.run(registration)

    def _describe_new(self, registered: Registered) -> tuple[Registered, Description]:
        versions = self._store.catalogue.versions(registered.registration.name)
        return registered, Description(registered.registration, versions)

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
