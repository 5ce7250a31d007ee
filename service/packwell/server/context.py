"""Describes the request that is being served, whichever transport brought it."""

import asyncio
import copy
import logging
import random
import re
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from packwell.errors import Error, Overloaded
from packwell.server.logs import event
from packwell.store import Principal
from packwell.wire.tokens import without_tokens

CLIENT_LEFT = 499  # the status that nginx logs for such a request

ANONYMOUS = Principal(".anonymous")
"""The sender of a request without a token, on a server or a route that needs none."""
_USABLE_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
# W3C Trace Context. Versions after 00 may append fields.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
    r"(-[!-~]{0,200})?"
)


class ClientLeft(Exception):
    """The client has gone, so nobody is waiting for the answer."""


class RunSize(NamedTuple):
    """What one run computed. A batch of tensors has no `tokens`."""

    tokens: int
    tenants: int
    requests: int


class RequestContext:
    """Holds a request's ids and times. A transport subclasses it to report a disconnect.

    `headers` have their names in lower case, and `peer` is the client's address.
    """

    principal = ANONYMOUS
    """Who has sent it, once the `Gate` has said so."""
    key_name = ""
    """The name of its principal, if that is a key."""
    error_code: str | None = None
    trace_id: str | None = None
    model: tuple[str, int] | None = None
    """The name and the version of the model or the operator that the request ran."""
    phases: Sequence[tuple[str, int, int]] = ()
    """The name, start and end of each phase of that run, by the clock of `arrived_ns`."""
    run: RunSize | None = None
    """The last run that the request was in, if others could share it."""
    answers_in_text = False
    """Whether the outputs go back as JSON, which takes time for each element."""

    def __init__(self, headers: Mapping[str, str] = {}, peer: str | None = None) -> None:
        self.arrived_ns = time.perf_counter_ns()
        self.headers = headers
        self.peer = peer
        sent_id = headers.get("x-request-id")
        self.id = sent_id if sent_id and _USABLE_ID.fullmatch(sent_id) else _new_id()
        self.answer_headers = [("x-request-id", self.id)]
        parent = headers.get("traceparent")
        if parent and (match := _TRACEPARENT.fullmatch(parent)):
            self.trace_id = match[1]
            self.answer_headers.append(("traceparent", parent))

    async def disconnected(self) -> None:
        """Wait until the client has gone. This base class waits forever."""
        await asyncio.Future()

    def public_error(self, error: Exception) -> Error:
        """Return what the client is told of the exception being handled. Log an unforeseen one.

        The result has no traceback, whose frames would keep a deleted model in memory.
        """
        if isinstance(error, Error):
            return copy.copy(error)
        if isinstance(error, MemoryError):
            return Overloaded("the server is out of memory; try again, or send less")
        event(logging.ERROR, "request failed", exc_info=True, request_id=self.id)
        return Error(f"internal error; the server's log has the cause, under request {self.id}")


def printable(text: str) -> str:
    """Make a text fit for an answer: with no token, and in valid Unicode, as not all names are."""
    return without_tokens(text).encode(errors="backslashreplace").decode()


def _new_id() -> str:
    return f"{random.getrandbits(64):016x}"  # It is no secret, and so is spared a system call.


current_request: ContextVar[RequestContext | None] = ContextVar("current_request", default=None)
"""A transport sets this for the task that serves a request."""
