"""One worker's store, below `InferenceService`: it restores models, and finds them by name.

In the background it reads `--models`, restores what is registered, and frees what other workers
delete or evict. Every method may block.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from packwell.errors import Error, InvalidState, NotFound, UnsupportedParameter
from packwell.operators import target_name
from packwell.server.inference.execution import Executor
from packwell.server.inference.warm_up import warm_up
from packwell.server.logs import event
from packwell.server.management.load_request import LoadRequest
from packwell.server.settings import Settings
from packwell.store import (
    FolderAbsent,
    LoadWaits,
    MemoryBudget,
    Registration,
    Scanned,
    Servable,
    Store,
    check_name,
    choose_version,
    list_model_files,
)

# How long an idle worker may keep in memory what another has deleted.
_REFRESH_SECONDS = 0.5
_REFRESH_SECONDS_UNDER_BUDGET = 0.05
# With more models the server is ready at once, and loads them on demand or in the background.
_RESTORED_BEFORE_READY = 100
# Warm-ups that take longer go on behind a server that is ready.
_WARM_UP_SECONDS_BEFORE_READY = 10
_RESCAN_SECONDS = 1  # while the model folder is absent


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
        executor: Executor,
        tick: Callable[[], None],
        budget: MemoryBudget | None,
        worker: int,
    ) -> None:
        self.store = Store(
            settings.store,
            read_only=settings.read_only,
            scratch=settings.scratch,
            pool=executor.pool,
            memory_budget=budget or settings.memory_budget,
        )
        self._folder, self._executor, self._tick = settings.models, executor, tick
        self._max_request_bytes, self._is_first_worker = settings.max_request_bytes, worker == 0
        self._failure: Exception | None = None
        self._refused: dict[str, list[Scanned]] = {}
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
        """Wait for the start, and raise the reason if it has left the server not ready."""
        self._ready.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        if self._restored.is_set():  # Otherwise the thread still uses it, and exit will close it.
            self.store.close()

    def peek(self, name: str, version: int | None, only_operator: bool) -> Servable | None:
        """What `running` would give, if that takes no work. It never blocks."""
        served = self.store.peek(name, version) if self._scanned.is_set() else None
        return None if served and only_operator and served.registration.kind == "model" else served

    @contextmanager
    def running(
        self,
        name: str,
        version: int | None,
        waits: LoadWaits,
        only_operator: bool = False,
    ) -> Iterator[Servable]:
        """Keep a model or an operator loaded. At start, first wait for `--models` to be read."""
        if not (only_operator or self._scanned.is_set()):
            self._scanned.wait()
        with ExitStack() as stack:
            try:
                served = stack.enter_context(self.store.running(name, version, waits))
            except NotFound as error:
                raise self._explained(error, name, version) from None
            if only_operator and served.registration.kind != "operator":
                raise NotFound(f"{name!r} is a model: call it at /v2/models/{name}/infer")
            yield served

    def describe(self, name: str, version: int | None) -> Description:
        """Describe a version, by default the one that would answer, and list those in service."""
        self._scanned.wait()
        record = self._registration(name, version)
        return Description(record, self.store.catalogue.versions(name, only_loaded=record.loaded))

    def check_ready(self, name: str, version: int | None) -> None:
        if not self._scanned.is_set():
            raise InvalidState("the server is still reading --models")
        record = self._registration(name, version)
        if record.failure:
            raise InvalidState(record.failure)
        if not record.ready:
            raise InvalidState(f"{record.kind} {record.label!r} is unavailable: {record.reason}")

    def index(self, after: str = "", limit: int | None = None) -> list[IndexEntry]:
        """A page has all versions of the `limit` names that follow `after`."""
        entries = [
            IndexEntry(record.name, record.version, record.ready, record.reason)
            for record in self.store.registrations(after=after, limit=limit)
        ]
        entries += [
            IndexEntry(_printable(file.name), file.version, False, _reason(file))
            for file in self._refused_files(name for name in list(self._refused) if name > after)
        ]
        if limit is None:
            return entries
        names = set(sorted({each.name for each in entries})[:limit])
        return sorted(each for each in entries if each.name in names)

    def load(self, name: str, parameters: Mapping[str, str | bytes]) -> None:
        """Serve a name: from the files that are given, or else after looking in `--models`."""
        check_name(name)
        request = LoadRequest(parameters)
        if request.ignore_modules is not None:
            self.store.load(name, ignore_modules=request.ignore_modules)
        if request.models or not self._load_from_folder(name, request):
            self._load_from_store(name, request)
        for record in self.store.registrations(name=name):
            self._warm_up(record)

    def _load_from_folder(self, name: str, request: LoadRequest) -> bool:
        """Serve a name as `--models` has it. Return whether that has any file for it."""
        if not self._folder:
            return False
        results = self.store.sync_models(self._folder, only=name, config=request.config)
        self._note_refused([name], results)
        for result in results:
            _log_config(result)
        for result in results:
            if result.error:
                raise result.error
        if any(result.path and not result.reason for result in results):
            self.store.load(name)
            return True
        if results and not self.store.catalogue.versions(name):
            raise UnsupportedParameter(f"model {name!r}: {results[0].reason}")
        return False

    def _load_from_store(self, name: str, request: LoadRequest) -> None:
        config = request.checked_config(self.store.catalogue.config(name))
        if request.models:  # The configuration came with them, so it is theirs whatever its name.
            self.store.load_files(name, request.models, config)
        else:
            if request.config:
                request.config.parsed.check_name(name)
            self.store.load(name, config)
        if request.config:
            _log_ignored(name, request.config.parsed.ignored)

    def _registration(self, name: str, version: int | None) -> Registration:
        try:
            return self.store.registration(name, version)
        except NotFound as error:
            raise self._explained(error, name, version) from None

    def _note_refused(self, names: Iterable[str], results: Iterable[Scanned]) -> None:
        """Keep what a scan has refused, in place of what was known of `names`."""
        refused = defaultdict(list)
        for result in filter(_reason, results):
            refused[result.name].append(result)
        for name in set(names) - refused.keys():
            self._refused.pop(name, None)
        self._refused.update(refused)

    def _refused_files(self, names: Iterable[str]) -> list[Scanned]:
        """Return these names' refused files in `--models`, unless the store has their versions."""
        refused = [file for name in names for file in self._refused.get(name, ())]
        if not refused:
            return []
        registered = self.store.catalogue.existing(
            [(_printable(file.name), file.version) for file in refused]
        )
        return [file for file in refused if (file.name, file.version) not in registered]

    def _explained(self, error: NotFound, name: str, version: int | None) -> NotFound:
        """Add the reason why that name's file in `--models` was refused."""
        for file in reversed(self._refused_files([name])):
            if version in (None, file.version):
                return NotFound(
                    f"{error}; its file in --models was refused at start: {_reason(file)}"
                )
        return error

    def _start(self) -> None:
        try:
            self._restore()
        except Exception as error:
            is_unforeseen, is_ready = not isinstance(error, Error), self.ready
            message = "cannot restore" if is_ready else "cannot become ready"
            event(logging.ERROR, message, exc_info=is_unforeseen, error=str(error))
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
        """Read `--models`, and restore the store. Without the folder, what is stored is served."""
        has_folder = self._scan()
        self._scanned.set()
        if self._folder and not has_folder:
            event(logging.ERROR, "cannot become ready", error=str(self._failure))
            self._ready.set()
            has_folder = self._wait_for(self._folder)
        if has_folder:
            self._restore_stored()

    def _wait_for(self, folder: Path) -> bool:
        """Scan again whenever the folder or the store has changed, and then come to rest.

        Return True once the folder is back, or False if the server closes first.
        """
        previous = scanned = None
        while not self._closed.wait(_RESCAN_SECONDS):
            state = list_model_files(folder), self.store.catalogue.generation
            if previous and state[0] == previous[0] and state != scanned:
                if self._scan():
                    return True
                scanned = state
            previous = state
        return False

    def _scan(self) -> bool:
        """Make the store agree with `--models`. Return False if that folder is absent."""
        if not self._folder:
            return True
        try:
            results = self.store.sync_models(self._folder)
        except FolderAbsent as error:
            self._failure = error
            return False
        self._note_refused(list(self._refused), results)
        _log_scan(results)
        for result in results if self._is_first_worker else ():
            _log_config(result)
        if not any(result.path and not result.reason for result in results):
            event(logging.WARNING, "no models found", folder=str(self._folder))
        return True

    def _restore_stored(self) -> None:
        if is_large := self.store.states()["model", "ready"] > _RESTORED_BEFORE_READY:
            self._become_ready()
        # One damaged operator must not take the others out of service, so it is only logged.
        for failed in self.store.restore_all():
            event(logging.ERROR, "cannot restore", name=failed.name, error=failed.failure)
        warming = threading.Thread(target=self._warm_up_all, name="packwell-warm-up", daemon=True)
        warming.start()
        if not is_large:
            warming.join(_WARM_UP_SECONDS_BEFORE_READY)
            self._become_ready()
        warming.join()

    def _warm_up_all(self) -> None:
        for record in [] if self.store.budget else self.store.registrations():
            if not self._closed.is_set():
                self._warm_up(record)

    def _warm_up(self, record: Registration) -> None:
        if record.ready:
            warm_up(self.store, self._executor, record, self._max_request_bytes)

    def _become_ready(self) -> None:
        self._tick()
        event(logging.INFO, "ready", threads=self._executor.pool.threads, target=target_name())
        self._failure = None
        self._ready.set()


def _reason(result: Scanned) -> str:
    return _printable(str(result.error or result.reason))


def _printable(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, which no answer could carry."""
    return text.encode(errors="backslashreplace").decode()


def _log_config(result: Scanned) -> None:
    if result.config_error:
        event(logging.ERROR, "bad configuration", name=result.name, error=result.config_error)
    _log_ignored(result.name, result.ignored_fields)


def _log_ignored(name: str, fields: Iterable[str]) -> None:
    if names := list(fields):
        event(logging.WARNING, "fields have no effect", name=name, fields=names)


def _log_scan(results: Iterable[Scanned]) -> None:
    for result in results:
        fields = {"name": result.name, "version": result.version, "file": str(result.path)}
        if result.error:
            event(logging.ERROR, "model failed", error=str(result.error), exc_info=False, **fields)
        elif result.reason:
            event(logging.WARNING, "model unsupported", False, reason=result.reason, **fields)
        elif result.action != "unchanged":
            event(logging.INFO, f"model {result.action}", exc_info=False, **fields)
