"""Writes the log line and the trace of each request that has ended, on either transport."""

import logging
from time import perf_counter_ns
from typing import Any

from packwell.server.context import ANONYMOUS, RequestContext
from packwell.server.logs import event, log
from packwell.server.monitoring.tracing import Tracer
from packwell.wire.tokens import without_tokens


class RequestLog:
    """Logs requests. Between `open` and `close` it also traces them, if a collector is named."""

    def __init__(self) -> None:
        self._tracer: Tracer | None = None

    def open(self) -> None:
        self._tracer = Tracer.from_environment()

    def close(self) -> None:
        """Send the spans that are still buffered, and stop tracing."""
        if tracer := self._tracer:
            self._tracer = None
            tracer.close()

    def record(
        self,
        request: RequestContext,
        method: str,
        route: str,
        path: str,
        status: int,
        is_routine: bool,
    ) -> None:
        """Trace and log a request. A routine one, such as a probe, gets only a debug line."""
        if self._tracer and not is_routine:
            self._tracer.record(request, f"{method} {route}", status)
        level = logging.DEBUG if is_routine else logging.INFO
        if not log.isEnabledFor(level):
            return
        # Neither the headers nor the query are logged, since either may hold a token.
        fields: dict[str, Any] = {
            "request_id": request.id,
            "method": method,
            "path": without_tokens(path[:256]),
            "status": status,
            "ms": round((perf_counter_ns() - request.arrived_ns) / 1e6, 3),
            "client": request.peer,
        }
        if request.principal is not ANONYMOUS:
            fields["by"] = request.principal.name
        if request.model:
            fields["model"] = request.model[0]
        if request.error_code:
            fields["code"] = request.error_code
        if request.trace_id:
            fields["trace_id"] = request.trace_id
        event(level, "request", **fields)
