"""Bounds the work that all connections together may start in one turn of the event loop.

A probe needs a few turns, so it is answered soon however much other clients have sent.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from weakref import WeakKeyDictionary

_REQUESTS_PER_TURN = 32  # A quick run takes up to 0.4 ms of the loop's time.
_FRAMES_PER_TURN = 512
_LEAST_SHARE_OF_FRAMES = 32  # enough for a new connection's first call
_HANDSHAKE_STEPS_PER_TURN = 2  # One that signs takes up to 5 ms, with an RSA key of 4,096 bits.


class RequestTurns:
    """Lets a few requests start in each turn. The others go round robin, by key or connection."""

    def __init__(self) -> None:
        self._left = _REQUESTS_PER_TURN
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}

    async def take(self, connection: Hashable) -> None:
        """Return at once if this turn has room for a request, or else wait for a later turn."""
        if self._left:
            self._left -= 1
            return
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._next_turn)
        turn = loop.create_future()
        self._waiting.setdefault(connection, deque()).append(turn)
        await turn

    def _next_turn(self) -> None:
        """Let a turn's worth of waiting requests start, one from each connection in rotation."""
        self._left = _REQUESTS_PER_TURN
        while self._waiting and self._left:
            connection = next(iter(self._waiting))
            turns = self._waiting.pop(connection)
            turn = turns.popleft()
            if not turn.cancelled():
                turn.set_result(None)
                self._left -= 1
            if turns:
                self._waiting[connection] = turns
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._next_turn)


_BY_LOOP: WeakKeyDictionary[asyncio.AbstractEventLoop, RequestTurns] = WeakKeyDictionary()


def request_turns() -> RequestTurns:
    """Return the `RequestTurns` of the running event loop, which both transports share."""
    loop = asyncio.get_running_loop()
    return _BY_LOOP.get(loop) or _BY_LOOP.setdefault(loop, RequestTurns())


class FrameTurns:
    """Shares each turn's HTTP/2 frames among the connections that have some to read.

    A connection subtracts the frames that it reads from `left`, and calls `wait` when none is left.
    """

    def __init__(self) -> None:
        self.left = _FRAMES_PER_TURN
        self._waiting: deque[Callable[[], None]] = deque()
        self._is_scheduled = False

    def wait(self, resume: Callable[[], None]) -> None:
        """Have `resume` called in a later turn, with a share of that turn's frames in `left`."""
        self._waiting.append(resume)
        self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        """Resume the waiting connections in order, each with a share of the turn's frames."""
        left = _FRAMES_PER_TURN
        share = max(left // len(self._waiting), _LEAST_SHARE_OF_FRAMES)
        try:
            while self._waiting and left > 0:
                self.left = share
                self._waiting.popleft()()
                left -= share - self.left
        finally:  # One connection's failure must not leave the others waiting.
            self.left = left
            self._is_scheduled = False
            self._schedule()


class HandshakeTurns:
    """Runs a few steps of TLS handshakes in each turn.

    The newest goes first, so that a probe need not wait for a crowd that came before it.
    """

    def __init__(self) -> None:
        self._waiting: dict[Callable[[], None], None] = {}
        self._is_scheduled = False

    def wait(self, step: Callable[[], None]) -> None:
        """Have `step` called in a later turn."""
        self._waiting[step] = None
        self._schedule()

    def forget(self, step: Callable[[], None]) -> None:
        self._waiting.pop(step, None)

    def _schedule(self) -> None:
        if self._waiting and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        try:
            for _ in range(min(len(self._waiting), _HANDSHAKE_STEPS_PER_TURN)):
                step = self._waiting.popitem()[0]
                step()
        finally:  # One connection's failure must not leave the others waiting.
            self._is_scheduled = False
            self._schedule()
