"""Makes a worker ready: it scans the model folder, restores what is stored, and warms it up."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from packwell.errors import Error
from packwell.server.inference.warm_up import WarmUpRunner
from packwell.server.logs import event
from packwell.server.model_folder import ModelFolder
from packwell.store import FolderAbsent, Store, list_model_files

# With more models the server is ready at once, and loads them on demand or in the background.
_RESTORED_BEFORE_READY = 100
# Warm-ups that take longer go on behind a server that is ready.
_WARM_UP_SECONDS_BEFORE_READY = 10
_RESCAN_SECONDS = 1  # while the model folder is absent


class Startup:
    """Runs a worker's start on a background thread, and knows whether the worker is ready.

    `on_ready` is called just before it becomes so. Waits and warm-ups end once `closed` is set.
    """

    def __init__(
        self,
        store: Store,
        folder: ModelFolder,
        warm_ups: WarmUpRunner,
        on_ready: Callable[[], None],
        closed: threading.Event,
    ) -> None:
        self._store = store
        self._folder = folder
        self._warm_ups = warm_ups
        self._on_ready = on_ready
        self._closed = closed
        self._failure: Exception | None = None
        self.decided = threading.Event()
        """Is set once the worker is ready, or has failed to become so."""
        self.has_ended = False
        """Whether the background thread has finished with the store."""

    def start(self) -> None:
        threading.Thread(target=self._run, name="packwell-start", daemon=True).start()

    @property
    def ready(self) -> bool:
        return self.decided.is_set() and not self._failure

    def wait_until_ready(self) -> None:
        """Wait for the start, and raise the reason if it has left the worker not ready."""
        self.decided.wait()
        if self._failure:
            raise self._failure

    def _run(self) -> None:
        """Do the whole start. A failure after the worker has become ready is only logged."""
        try:
            if self._scan_until_present():
                self._restore()
        except Exception as error:
            was_ready = self.ready
            message = "cannot restore" if was_ready else "cannot become ready"
            event(logging.ERROR, message, exc_info=not isinstance(error, Error), error=str(error))
            self._failure = None if was_ready else error
        self._folder.scanned.set()
        self.has_ended = True
        self.decided.set()

    def _scan_until_present(self) -> bool:
        """Scan the model folder, waiting if it is absent. Return False if the worker closes first.

        Meanwhile the worker serves what is stored, but is not ready.
        """
        is_present = self._scan()
        self._folder.scanned.set()
        if is_present or not self._folder.path:
            return True
        event(logging.ERROR, "cannot become ready", error=str(self._failure))
        self.decided.set()
        return self._wait_for_folder(self._folder.path)

    def _wait_for_folder(self, path: Path) -> bool:
        """Scan again whenever the folder or the store has changed and the files have come to rest.

        Return True once the folder is back, or False if the worker closes first.
        """
        previous_files = scanned_state = None
        while not self._closed.wait(_RESCAN_SECONDS):
            files = list_model_files(path)
            state = files, self._store.catalogue.generation
            if files == previous_files and state != scanned_state:
                if self._scan():
                    return True
                scanned_state = state
            previous_files = files
        return False

    def _scan(self) -> bool:
        """Scan the model folder once. Return False, and keep the reason, if it is absent."""
        try:
            self._folder.scan()
        except FolderAbsent as error:
            self._failure = error
            return False
        return True

    def _restore(self) -> None:
        """Load and warm up what is stored. A large store becomes ready first, a small one after."""
        is_large = self._store.states()["model", "ready"] > _RESTORED_BEFORE_READY
        if is_large:
            self._become_ready()
        # One damaged operator must not take the others out of service, so it is only logged.
        for failed in self._store.restore_all():
            event(logging.ERROR, "cannot restore", name=failed.name, error=failed.failure)
        warming = threading.Thread(target=self._warm_up_all, name="packwell-warm-up", daemon=True)
        warming.start()
        if not is_large:
            warming.join(_WARM_UP_SECONDS_BEFORE_READY)
            self._become_ready()
        warming.join()

    def _warm_up_all(self) -> None:
        if self._store.budget:  # Models then load on demand.
            return
        for registration in self._store.catalogue.on_disk():
            if not self._closed.is_set():
                self._warm_ups.run(registration)

    def _become_ready(self) -> None:
        self._on_ready()
        self._failure = None
        self.decided.set()
