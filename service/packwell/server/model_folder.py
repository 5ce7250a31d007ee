"""Keeps the store in line with the folder of `--models`, and remembers the refused files.

Management scans the folder. Inference waits for the first scan, and asks why a name is not found.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from packwell.errors import NotFound
from packwell.server.context import printable
from packwell.server.logs import event
from packwell.store import GivenConfig, Scanned, Store


class RefusedFile(NamedTuple):
    """A model version in the folder that could not be registered."""

    name: str
    version: int
    reason: str


class ModelFolder:
    """Scans `path`, which is None for a server without `--models`. Every method may block.

    All workers scan the folder, so only one of them should have `logs_configs`.
    """

    def __init__(self, store: Store, path: Path | None, *, logs_configs: bool) -> None:
        self.path = path
        self.scanned = threading.Event()
        """Is set once the first scan has ended, whatever its outcome."""
        self._store = store
        self._logs_configs = logs_configs
        self._refused: dict[str, list[RefusedFile]] = {}

    def scan(self) -> None:
        """Make the store agree with the whole folder, and log the changes. Raise if it is gone."""
        if not self.path:
            return
        results = self._store.sync_models(self.path)
        self._replace_refused(list(self._refused), results)
        for result in results:
            _log_outcome(result)
        if self._logs_configs:
            for result in results:
                _log_config(result)
        if not has_servable_file(results):
            event(logging.WARNING, "no models found", folder=str(self.path))

    def scan_model(self, name: str, config: GivenConfig | None) -> list[Scanned]:
        """Make one name agree with the folder, and return the outcome for each of its versions."""
        if not self.path:
            return []
        results = self._store.sync_models(self.path, only=name, config=config)
        self._replace_refused([name], results)
        for result in results:
            _log_config(result)
        return results

    def refused_after(self, after: str) -> list[RefusedFile]:
        """Return the refused files of the names that sort after `after`."""
        return self._refused_files(name for name in list(self._refused) if name > after)

    def explain(self, error: NotFound, name: str, version: int | None) -> NotFound:
        """Return `error`, with the reason added if that name's file in the folder was refused."""
        for file in reversed(self._refused_files([name])):
            if version in (None, file.version):
                return NotFound(
                    f"{error}; its file in --models was refused at start: {file.reason}"
                )
        return error

    def _replace_refused(self, names: Iterable[str], results: Iterable[Scanned]) -> None:
        """Keep what a scan has refused, in place of what was known of `names`."""
        refused = defaultdict(list)
        for result in results:
            if reason := result.error or result.reason:
                file = RefusedFile(printable(result.name), result.version, printable(str(reason)))
                refused[file.name].append(file)
        for name in set(names) - refused.keys():
            self._refused.pop(name, None)
        self._refused.update(refused)

    def _refused_files(self, names: Iterable[str]) -> list[RefusedFile]:
        """Return the refused files of these names, but for versions that the store has anyway."""
        files = [file for name in names for file in self._refused.get(name, ())]
        if not files:
            return []
        registered = self._store.catalogue.existing([(file.name, file.version) for file in files])
        return [file for file in files if (file.name, file.version) not in registered]


def has_servable_file(results: Iterable[Scanned]) -> bool:
    """Return whether a scan met any file of a kind that packwell serves."""
    return any(result.path and not result.reason for result in results)


def log_ignored_fields(name: str, fields: Iterable[str]) -> None:
    """Warn of the fields in a model's configuration that have no effect, if there are any."""
    if ignored := list(fields):
        event(logging.WARNING, "fields have no effect", name=name, fields=ignored)


def _log_config(result: Scanned) -> None:
    if result.config_error:
        event(logging.ERROR, "bad configuration", name=result.name, error=result.config_error)
    log_ignored_fields(result.name, result.ignored_fields)


def _log_outcome(result: Scanned) -> None:
    """Log what a scan did with one version, unless it left that unchanged."""
    fields: dict[str, Any] = {
        "name": result.name,
        "version": result.version,
        "file": str(result.path),
    }
    if result.error:
        event(logging.ERROR, "model failed", error=str(result.error), **fields)
    elif result.reason:
        event(logging.WARNING, "model unsupported", reason=result.reason, **fields)
    elif result.action != "unchanged":
        event(logging.INFO, f"model {result.action}", **fields)
    if result.only_tensors:
        event(logging.WARNING, "model takes only tensors", reason=result.only_tensors, **fields)
