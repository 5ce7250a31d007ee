"""Writes the server's log to stderr: one JSON object a line, or plain text on a terminal."""

import json
import logging
import os
import sys
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any

log = logging.getLogger("packwell")
_changes = log.getChild("changes")


def event(level: int, message: str, /, exc_info: bool = False, **fields: Any) -> None:
    """Log a message with named fields. With `exc_info`, add the exception being handled."""
    if not log.isEnabledFor(level):
        return
    handlers = log.handlers or logging.root.handlers
    if not exc_info and len(handlers) == 1 and isinstance(handlers[0], _Handler):
        # A record and its way through `logging` would take a sixth of a small request's time.
        handler = handlers[0]
        handler.write(
            handler.format_line(time.time(), logging.getLevelName(level), message, fields)
        )
        return
    # Logger.log is avoided, since it would walk the stack for a line number.
    raised = sys.exc_info() if exc_info else None
    log.handle(
        log.makeRecord(log.name, level, "", 0, message, (), raised, extra={"fields": fields})
    )


def record_change(**fields: Any) -> None:
    """Log a change to the store. Our own server does so at every `--log-level`."""
    _changes.info("change", extra={"fields": fields})


class _Handler(logging.Handler):
    """Formats log records, and writes them to stderr."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        fields = getattr(record, "fields", {})
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        self.write(
            self.format_line(record.created, record.levelname, record.getMessage(), fields, trace)
        )

    def format_line(
        self, now: float, level: str, message: str, fields: dict[str, Any], trace: str = ""
    ) -> str:
        """Return a log line without its newline. `trace` is a formatted traceback."""
        moment = f"{_format_second(int(now))}.{int(now % 1 * 1000):03}Z"
        head = {"time": moment, "level": level.lower(), "message": message}
        fields = {"pid": os.getpid(), **fields}
        if self._as_json:
            if trace:
                fields["traceback"] = trace
            return json.dumps(head | fields)
        # Quoted, so that a caller's text can neither end the line nor drive the terminal.
        pairs = (f"{name}={json.dumps(value)}" for name, value in fields.items())
        text = " ".join([*head.values(), *pairs])
        return f"{text}\n{trace}" if trace else text

    def write(self, line: str) -> None:
        with suppress(OSError, ValueError):  # A full disk or a closed pipe must fail no request.
            sys.stderr.write(f"{line}\n")


@lru_cache(1)
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def configure(level: str, *, as_json: bool = False) -> None:
    """Take over this process's logging. A program that embeds the app keeps its own instead."""
    handler = _Handler(as_json or not sys.stderr.isatty())
    logging.basicConfig(
        handlers=[handler], level=max(logging.WARNING, _level_number(level)), force=True
    )
    logging.captureWarnings(True)
    log.setLevel(_level_number(level))
    _changes.setLevel(logging.INFO)


def _level_number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]
