"""One worker's store, below `InferenceService`: it restores models, and finds them by name.

In the background it reads `--models`, restores what is registered, and frees what other workers
delete or evict. Every method may block.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from packwell.errors import Error, InvalidState, NotFound, UnsupportedParameter
from packwell.operators import target_name
from packwell.server.inference import Executor, InferenceRequest
from packwell.server.load_request import LoadRequest
from packwell.server.logs import event
from packwell.server.settings import Settings
from packwell.server.signature import warm_up_inputs
from packwell.store import DEFAULT_CACHE, Registration, Scanned, Served, Store, check_name
from packwell.store.memory_budget import MemoryBudget
from packwell.store.records import choose_version, default_version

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

    def peek(self, name: str, version: int | None, only_operator: bool) -> Served | None:
        """What `running` would give, if that takes no work. It never blocks."""
        served = self.store.peek(name, version) if self._scanned.is_set() else None
        return None if served and only_operator and served.registration.kind == "model" else served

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
        """Without `version`, it is the one that would answer."""
        self._scanned.wait()
        try:
            versions = self.store.registrations(name=name)
        except NotFound as error:
            raise self._explained(error, name, None) from None
        return Description.of(versions, version or default_version(versions).version)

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
            IndexEntry(file.name, file.version, False, _reason(file))
            for file in self._refused_files()
            if file.name > after
        ]
        if limit is None:
            return entries
        names = set(sorted({each.name for each in entries})[:limit])
        return sorted(each for each in entries if each.name in names)

    def load(self, name: str, parameters: Mapping[str, str | bytes]) -> None:
        """Serve a name: from the files that are given, or else after looking in `--models`."""
        check_name(name)
        request = LoadRequest(parameters)
        if request.models:
            self._replace_versions(name, request.models)
        is_from_folder = not request.models and self._load_from_folder(name, parameters)
        if (config := request.config) and not is_from_folder:
            models = [r for r in self.store.registrations(name=name) if r.kind == "model"]
            self.store.registrar.configure(models, config)
            _log_config(name, list(config.problems), config.ignored)
        self.store.load(name)
        self._warm_up(self.store.registrations(name=name))

    def _load_from_folder(self, name: str, parameters: Mapping[str, Any]) -> bool:
        if not self._folder:
            return False
        results = self.store.sync_models(self._folder, only=name, config=parameters.get("config"))
        for result in results:
            _log_config(name, result.config_errors, result.ignored_fields)
            if result.error:
                raise result.error
            if result.reason and not self.store.registrar.registry.registrations(name):
                raise UnsupportedParameter(f"model {name!r}: {result.reason}")
        return any(result.path and not result.reason for result in results)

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
                return NotFound(
                    f"{error}; its file in --models was refused at start: {_reason(file)}"
                )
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
            self._refused = [result for result in results if _reason(result)]
            _log_scan(results)
            for each in results if self._is_first_worker else ():
                _log_config(each.name, each.config_errors, each.ignored_fields)
            if not any(result.path and not result.reason for result in results):
                event(logging.WARNING, "no models found", folder=str(self._folder))
        self._scanned.set()
        if is_large := self.store.states()["model", "ready"] > _RESTORED_BEFORE_READY:
            self._announce_ready()
            self._ready.set()
        # One damaged operator must not take the others out of service, so it is only logged.
        for failed in self.store.restore_all():
            event(logging.ERROR, "cannot restore", name=failed.name, error=failed.failure)
        self._warm_up(
            [] if self.store.budget else [r for r in self.store.registrations() if r.ready]
        )
        if not is_large:
            self._announce_ready()

    def _warm_up(self, records: Iterable[Registration]) -> None:
        for record in records:
            for sample in record.config.get("warm_ups", ()) if record.in_policy else ():
                fields = {"name": record.name, "version": record.version, "sample": sample["name"]}
                try:
                    inputs = warm_up_inputs(record, sample, self._max_request_bytes)
                    with self.store.running(record.name, record.version) as served:
                        for _ in range(sample["count"]):
                            self._executor.run(served, InferenceRequest(inputs))
                    event(logging.INFO, "warmed up", exc_info=False, **fields)
                except Error as error:
                    event(logging.ERROR, "warm-up failed", False, error=str(error), **fields)

    def _announce_ready(self) -> None:
        self._tick()
        event(logging.INFO, "ready", threads=self._executor.pool.threads, target=target_name())


def _reason(result: Scanned) -> str:
    return str(result.error or result.reason)


def _log_config(name: str, errors: Sequence[str], ignored: Sequence[str]) -> None:
    for error in errors:
        event(logging.ERROR, "bad configuration", name=name, error=error)
    if ignored:
        event(logging.WARNING, "fields have no effect", name=name, fields=list(ignored))


def _log_scan(results: Iterable[Scanned]) -> None:
    for result in results:
        fields = {"name": result.name, "version": result.version, "file": str(result.path)}
        if result.error:
            event(logging.ERROR, "model failed", error=str(result.error), exc_info=False, **fields)
        elif result.reason:
            event(logging.WARNING, "model unsupported", False, reason=result.reason, **fields)
        elif result.action != "unchanged":
            event(logging.INFO, f"model {result.action}", exc_info=False, **fields)
