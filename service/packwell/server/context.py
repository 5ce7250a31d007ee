"""The request that is being served, as the service sees it whichever transport brought it."""

import asyncio
import logging
import os
import time
from contextvars import ContextVar

from packwell.errors import Error, Overloaded
from packwell.server.logs import event


class ClientLeft(Exception):
    """Nobody is waiting for the answer any more."""


class RequestContext:
    """A request's id and time of arrival. A transport subclasses it to report a disconnect."""

    def __init__(self, request_id: str | None = None) -> None:
        self.id = request_id or os.urandom(8).hex()
        self.arrived_ns = time.perf_counter_ns()

    async def disconnected(self) -> None:
        """Return when the client has gone."""
        await asyncio.Future()

    def public_error(self, error: Exception) -> Error:
        """What the client is told of the exception being handled. An unforeseen one is logged.

        The result has no traceback, whose frames would keep a deleted model in memory.
        """
        if isinstance(error, Error):
            return type(error)(str(error))
        if isinstance(error, MemoryError):
            return Overloaded("the server is out of memory; try again, or send less")
        event(logging.ERROR, "request failed", exc_info=True, request_id=self.id)
        return Error(f"internal error; the server's log has the cause, under request {self.id}")


current_request: ContextVar[RequestContext | None] = ContextVar("current_request", default=None)
"""Set by a transport for the task that serves a request."""
