"""The server's log on stderr: one JSON object a line, or the same fields as text on a terminal."""

import json
import logging
import sys
import time
from typing import Any

log = logging.getLogger("packwell")


def event(level: int, message: str, /, exc_info: bool = False, **fields: object) -> None:
    # Not Logger.log, which would walk the stack for a line number on every request.
    if log.isEnabledFor(level):
        raised = sys.exc_info() if exc_info else None
        log.handle(
            log.makeRecord(log.name, level, "", 0, message, (), raised, extra={"fields": fields})
        )


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        head = {
            "time": f"{moment}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        fields: dict[str, Any] = {"pid": record.process, **getattr(record, "fields", {})}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            return json.dumps(head | fields | ({"traceback": trace} if trace else {}))
        # Quoted, so that a caller's text can neither end the line nor drive the terminal.
        pairs = (f"{name}={json.dumps(value)}" for name, value in fields.items())
        return " ".join([*head.values(), *pairs]) + (f"\n{trace}" if trace else "")


def configure(level: str, *, as_json: bool = False) -> None:
    """Take over this process's logging. A program that embeds the app keeps its own instead."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json or not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _number(level)), force=True)
    logging.captureWarnings(True)
    log.setLevel(_number(level))


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]
