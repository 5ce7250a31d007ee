"""Serves one worker's gRPC, on the event loop that serves its HTTP."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial

from uvicorn.server import ServerState

from packwell.server.grpc import calls
from packwell.server.grpc.connection import MOST_STREAMS, Http2Connection
from packwell.server.grpc.stream import Stream
from packwell.server.tls.contexts import TlsContexts
from packwell.server.tls.handshake import with_tls
from packwell.server.transport.connections import make_room
from packwell.server.transport.turns import FrameTurns
from packwell.server.worker import Worker

_WATCH_SECONDS = 0.1


class GrpcServer:
    """Accepts gRPC connections. They and their tasks join uvicorn's `state`, and drain with it."""

    def __init__(self, worker: Worker, state: ServerState, most_connections: int) -> None:
        self._worker = worker
        self._state = state
        self._most_connections = most_connections
        self._streams: set[Stream] = set()
        self._was_ready = worker.ready

    async def start(self, listener: socket.socket, tls: TlsContexts | None) -> asyncio.Server:
        """Begin to accept connections on `listener`, and return the server that does so."""
        connect: Callable[[], asyncio.Protocol] = partial(
            Http2Connection,
            self._worker.settings,
            self._worker.account,
            self._state.connections,
            self._most_connections,
            FrameTurns(),
            self._serve,
        )
        if tls:
            limits = self._worker.settings, self._state.connections, self._most_connections
            connect = with_tls(connect, tls.grpc, *limits)
        self._watch_readiness()
        return await asyncio.get_running_loop().create_server(connect, sock=listener, backlog=2048)

    def _serve(self, stream: Stream) -> None:
        """Start the task that serves a new stream, and evict idle streams if there are too many."""

        def forget(task: asyncio.Task[None]) -> None:
            self._streams.discard(stream)
            self._state.tasks.discard(task)

        self._streams.add(stream)
        task = asyncio.create_task(calls.serve(self._worker, stream))
        self._state.tasks.add(task)
        task.add_done_callback(forget)
        # An open call takes about as much as a connection does.
        make_room(self._streams, self._most_connections + MOST_STREAMS)

    def _watch_readiness(self) -> None:
        """Wake the streams when readiness changes, so that health watchers need not poll."""
        if self._worker.ready != self._was_ready:
            self._was_ready = not self._was_ready
            for stream in self._streams:
                stream.wake()
        asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch_readiness)
