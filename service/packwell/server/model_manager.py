"""One worker's store, below `InferenceService`: it restores models, and finds them by name.

In the background it reads `--models`, restores what is registered, and frees what other workers
delete or evict. Every method may block.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from packwell.errors import Error, InvalidState, NotFound
from packwell.operators import ThreadPool, target_name
from packwell.server.logs import event
from packwell.server.settings import Settings
from packwell.store import DEFAULT_CACHE, Registration, Scanned, Served, Store, check_name
from packwell.store.memory_budget import MemoryBudget
from packwell.store.records import choose_version

# How long an idle worker may keep in memory what another has deleted.
_REFRESH_SECONDS = 0.5
_REFRESH_SECONDS_UNDER_BUDGET = 0.05
# With more models the server is ready at once, and loads them on demand or in the background.
_RESTORED_BEFORE_READY = 100


class Description(NamedTuple):
    """One version of a model or an operator, and the numbers of all its versions."""

    registration: Registration
    versions: list[int]

    @classmethod
    def of(cls, versions: list[Registration], version: int | None = None) -> "Description":
        return cls(choose_version(versions, version), [each.version for each in versions])


class IndexEntry(NamedTuple):
    """A row of the protocol's repository index. `reason` says why it is not ready."""

    name: str
    version: int
    ready: bool
    reason: str


class ModelManager:
    """Opens the store. `tick` is called on a background thread, at least twice a second."""

    def __init__(
        self,
        settings: Settings,
        pool: ThreadPool,
        tick: Callable[[], None],
        budget: MemoryBudget | None,
    ) -> None:
        self.store = Store(
            settings.store,
            read_only=settings.read_only,
            scratch=settings.scratch,
            pool=pool,
            memory_budget=budget or settings.memory_budget,
        )
        self._folder, self._threads, self._tick = settings.models, pool.threads, tick
        self._failure: Exception | None = None
        self._refused: list[Scanned] = []
        self._scanned, self._ready, self._restored, self._closed = (
            threading.Event() for _ in range(4)
        )

    def start(self) -> None:
        for name, work in {
            "packwell-start": self._start,
            "packwell-maintenance": self._maintain,
        }.items():
            threading.Thread(target=work, name=name, daemon=True).start()

    @property
    def ready(self) -> bool:
        return self._ready.is_set() and not self._failure

    def wait_until_ready(self) -> None:
        self._ready.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        if self._restored.is_set():  # Otherwise the thread still uses it, and exit will close it.
            self.store.close()

    @contextmanager
    def running(
        self,
        name: str,
        version: int | None,
        waited: Callable[[int], None],
        only_operator: bool = False,
    ) -> Iterator[Served]:
        """Keep a model or an operator loaded. At start, first wait for `--models` to be read."""
        if not (only_operator or self._scanned.is_set()):
            self._scanned.wait()
        with ExitStack() as stack:
            try:
                served = stack.enter_context(self.store.running(name, version, waited))
            except NotFound as error:
                raise self._explained(error, name, version) from None
            if only_operator and served.registration.kind != "operator":
                raise NotFound(f"{name!r} is a model: call it at /v2/models/{name}/infer")
            yield served

    def describe(self, name: str, version: int | None) -> Description:
        self._scanned.wait()
        try:
            versions = self.store.registrations(name=name)
        except NotFound as error:
            raise self._explained(error, name, None) from None
        return Description.of(versions, version)

    def check_ready(self, name: str, version: int | None) -> None:
        if not self._scanned.is_set():
            raise InvalidState("the server is still reading --models")
        record = self.describe(name, version).registration
        if not record.ready:
            raise InvalidState(record.failure or f"{record.kind} {record.name!r} is unloaded")

    def index(self, after: str = "", limit: int | None = None) -> list[IndexEntry]:
        """A page has all versions of the `limit` names that follow `after`."""
        entries = [
            IndexEntry(r.name, r.version, r.ready, r.failure or ("" if r.loaded else "unloaded"))
            for r in self.store.registrations(after=after, limit=limit)
        ]
        entries += [
            IndexEntry(file.name, file.version, False, str(file.error))
            for file in self._refused_files()
            if file.name > after
        ]
        if limit is None:
            return entries
        names = set(sorted({each.name for each in entries})[:limit])
        return sorted(each for each in entries if each.name in names)

    def load(self, name: str, files: Mapping[int, bytes]) -> None:
        """Serve a name: from ONNX `files` by version, or else after looking in `--models`."""
        check_name(name)
        if files:
            self._replace_versions(name, files)
        elif self._folder:
            for result in self.store.sync_models(self._folder, only=name):
                if result.error:
                    raise result.error
        self.store.load(name)

    def _replace_versions(self, name: str, files: Mapping[int, bytes]) -> None:
        before = self.store.registrar.registry.registrations(name)
        cache = before[-1].cache if before else DEFAULT_CACHE
        for version, content in sorted(files.items()):
            self.store.put_model(name, content, cache=cache, version=version)
        for record in before:
            if record.version not in files:
                self.store.delete(name, kind="model", version=record.version)

    def _refused_files(self) -> list[Scanned]:
        """The files of `--models` that failed at start, and that nothing serves in place of."""
        if not self._refused:
            return []
        registered = self.store.registrar.registry.existing(
            [(f.name, f.version) for f in self._refused]
        )
        return [file for file in self._refused if (file.name, file.version) not in registered]

    def _explained(self, error: NotFound, name: str, version: int | None) -> NotFound:
        """Add the reason why that name's file in `--models` was refused."""
        for file in self._refused_files():
            if file.name == name and version in (None, file.version):
                return NotFound(f"{error}; its file in --models was refused at start: {file.error}")
        return error

    def _start(self) -> None:
        try:
            self._restore()
        except Exception as error:
            unforeseen, is_ready = not isinstance(error, Error), self._ready.is_set()
            message = "cannot restore" if is_ready else "cannot become ready"
            event(logging.ERROR, message, exc_info=unforeseen, error=str(error))
            self._failure = None if is_ready else error
        for each in (self._scanned, self._restored, self._ready):
            each.set()

    def _maintain(self) -> None:
        self._ready.wait()
        seconds = _REFRESH_SECONDS_UNDER_BUDGET if self.store.budget else _REFRESH_SECONDS
        while not self._closed.wait(seconds):
            self._tick()
            try:
                self.store.refresh()
            except Exception:
                event(logging.ERROR, "cannot refresh", exc_info=True)

    def _restore(self) -> None:
        if self._folder:
            results = self.store.sync_models(self._folder)
            self._refused = [result for result in results if result.error]
            _log_scan(results)
            if not any(result.path for result in results):
                event(logging.WARNING, "no models found", folder=str(self._folder))
        self._scanned.set()
        if is_large := self.store.states()["model", "ready"] > _RESTORED_BEFORE_READY:
            self._announce_ready()
            self._ready.set()
        # One damaged operator must not take the others out of service, so it is only logged.
        for failed in self.store.restore_all():
            event(logging.ERROR, "cannot restore", name=failed.name, error=failed.failure)
        if not is_large:
            self._announce_ready()

    def _announce_ready(self) -> None:
        self._tick()
        event(logging.INFO, "ready", threads=self._threads, target=target_name())


def _log_scan(results: Iterable[Scanned]) -> None:
    for result in results:
        fields = {"name": result.name, "version": result.version, "file": str(result.path)}
        if result.error:
            event(logging.ERROR, "model failed", error=str(result.error), exc_info=False, **fields)
        elif result.action != "unchanged":
            event(logging.INFO, f"model {result.action}", exc_info=False, **fields)
