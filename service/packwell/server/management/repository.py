"""Describes the models and operators that exist for one principal.

Every method blocks, so a transport calls it through the worker's read queue.
"""

from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from packwell.errors import Error, InvalidState, NotFound
from packwell.server.model_folder import ModelFolder
from packwell.server.monitoring.recorder import MetricsRecorder, Series
from packwell.store import (
    Principal,
    PushedFiles,
    Registration,
    Store,
    UsageHour,
    UsageLog,
    UsagePage,
    UsageQuery,
)
from packwell.wire.documents import Reserve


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
    """Reads what the store and the model folder hold, as `by` may see it.

    A `kind` is "operator" or "model". A page has all versions of the `limit` names after `after`.
    """

    def __init__(
        self, store: Store, folder: ModelFolder, metrics: MetricsRecorder, by: Principal
    ) -> None:
        self._store = store
        self._folder = folder
        self._metrics = metrics
        self._by = by

    def describe_served(self, name: str, version: int | None = None) -> Description:
        """Describe a version, by default the one that would answer, and list those in service."""
        self._folder.scanned.wait()
        registration = self._find(name, version)
        versions = self._store.catalogue.versions(name, only_loaded=registration.loaded)
        return Description(registration, versions)

    def describe_stored(self, kind: str, name: str, version: int | None = None) -> Description:
        """Describe a version, by default the promoted or highest, and list all that are stored."""
        catalogue = self._store.catalogue
        version = version or catalogue.promoted_or_highest(name)
        registration = self._store.registration(name, version, kind=kind, by=self._by)
        return Description(registration, catalogue.versions(name))

    def describe_page(
        self, kind: str, after: str = "", limit: int | None = None
    ) -> list[Description]:
        """Describe the promoted or the highest version of each name on a page."""
        page = self.registrations(kind, after, limit)
        descriptions = []
        for _, group in groupby(page, lambda registration: registration.name):
            versions = {registration.version: registration for registration in group}
            highest = versions[max(versions)]
            descriptions.append(
                Description(versions.get(highest.promoted or 0, highest), [*versions])
            )
        return descriptions

    def registrations(
        self, kind: str | None = None, after: str = "", limit: int | None = None
    ) -> list[Registration]:
        """Return every version of each name on a page."""
        return self._store.registrations(kind, after=after, limit=limit, by=self._by)

    def files(self, name: str, version: int | None, reserve: Reserve) -> PushedFiles:
        """Return a model's files as they were pushed. `reserve` is told of their memory first."""
        return self._store.versions.files(name, version, self._by, reserve)

    def version_before_default(self, name: str) -> int:
        """Return the version that a rollback would promote."""
        return self._store.versions.before_default(name, self._by)

    def usage(self, query: UsageQuery) -> UsagePage:
        """Return a page of usage, which has all that this worker has counted."""
        return self._flushed_usage().page(query, self._by)

    def hourly_usage(self, query: UsageQuery) -> list[UsageHour]:
        """Return the sums of that usage for each hour."""
        return self._flushed_usage().hourly(query, self._by)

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
            for stored in self.registrations(None, after, limit)
        ]
        entries += [
            IndexEntry(file.name, file.version, False, file.reason)
            for file in self._folder.refused_after(after)
            if self._by.sees(file.name)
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
        """Return all workers' counts for one version, for a name's versions, or for a page.

        A key's bases have none, since other tenants call them too.
        """
        if name is not None and version is not None:
            registrations = [self._store.registration(name, version, by=self._by)]
        else:
            registrations = self._store.registrations(
                name=name, after=after, limit=limit, by=self._by
            )
        return [(registration, self._series(registration)) for registration in registrations]

    def _flushed_usage(self) -> UsageLog:
        with suppress(Error):  # On a full disk, what was written before can still be read.
            self._store.usage.flush()
        return self._store.usage

    def _series(self, registration: Registration) -> Series:
        if not self._by.owns(registration.name):
            return Series()
        return self._metrics.series((registration.name, registration.version))

    def _find(self, name: str, version: int | None) -> Registration:
        try:
            return self._store.registration(name, version, by=self._by)
        except NotFound as error:
            if not self._by.sees(name):
                raise
            raise self._folder.explain(error, name, version) from None
