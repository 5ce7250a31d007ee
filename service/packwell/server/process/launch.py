"""Runs a server for `packwell serve`: the app under uvicorn, in one process or in several."""

import ctypes
import gc
import logging
import resource
import signal
import socket
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import cast

import uvicorn

from packwell import __version__
from packwell.errors import Error, InvalidParameter
from packwell.server.access import RateLimiter, is_loopback
from packwell.server.http.app import standalone_app
from packwell.server.http.connection import Connection
from packwell.server.logs import event
from packwell.server.monitoring.recorder import MetricsRecorder
from packwell.server.process.supervisor import START_FAILED, STOP_SIGNALS, supervise
from packwell.server.settings import MIB, Settings
from packwell.server.tls.contexts import TlsContexts, load_contexts
from packwell.server.tls.handshake import with_tls
from packwell.server.worker import Worker
from packwell.store import MemoryBudget

_TICKS_PER_CHECK = 5  # uvicorn ticks ten times a second.
# glibc's mallopt parameters, by their numbers in malloc.h.
_ALLOCATOR = {
    -8: 1,  # M_ARENA_MAX: it cannot trim what an upload leaves in a thread's own heap.
    # Buffers given back after each request would be faulted in again, which doubles its time.
    -3: 16 * MIB,  # M_MMAP_THRESHOLD
    -1: 32 * MIB,  # M_TRIM_THRESHOLD
}


def serve(settings: Settings) -> int:
    """Serve until SIGTERM or SIGINT, and return an exit status. Call it on the main thread."""
    _tune_allocator()
    tls = load_contexts(settings)  # before the fork, so that workers share the keys of tickets
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        if settings.grpc_port is not None:
            reserved = stack.enter_context(_reserve_port(settings.host, settings.grpc_port))
            settings = replace(settings, grpc_port=reserved.getsockname()[1])
        if settings.read_only and settings.scratch is None:
            # It is made here, because workers share counters and rebuilt entries through it.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="packwell-"))
            settings = replace(settings, scratch=Path(scratch))
        _announce(settings, listener)
        metrics = MetricsRecorder(settings.workers, settings.max_model_series)
        rates, limit = RateLimiter(settings.workers), settings.memory_budget
        budget = MemoryBudget(limit, settings.workers) if limit else None

        def run_worker(index: int) -> int:
            worker = Worker(settings, index, metrics=metrics, budget=budget, rates=rates)
            return _run_worker(worker, listener, tls)

        # Visiting the imported objects would lengthen each collection, and unshare workers' pages.
        gc.freeze()
        if settings.workers == 1:
            return run_worker(0)
        return supervise(settings.workers, run_worker, listener.close)


class _Server(uvicorn.Server):
    """Extends uvicorn's server with the gRPC listener, our timeouts, and the worker's shutdown."""

    def __init__(self, worker: Worker, tls: TlsContexts | None) -> None:
        settings = worker.settings
        self._most_connections = _most_connections(worker.settings)
        connect = partial(Connection, settings, worker.account, self._most_connections)
        config = uvicorn.Config(
            standalone_app(worker),
            loop="uvloop",
            http=connect,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.idle_timeout,
            timeout_lame_duck=settings.shutdown_delay,
            timeout_graceful_shutdown=settings.drain_timeout,
        )
        super().__init__(config)
        self._worker = worker
        self._tls = tls
        if tls:
            limits = settings, self.server_state.connections, self._most_connections
            config.http = with_tls(connect, tls.http, *limits)  # type: ignore[assignment]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._worker.settings
        grpc_servers = []
        if settings.grpc_port:
            # This is imported only for gRPC, so that other servers start sooner.
            from packwell.server.grpc.server import GrpcServer

            # Workers share the port, and the kernel gives each connection to one of them.
            listener = _listen(settings.host, settings.grpc_port, reuse_port=True)
            grpc = GrpcServer(self._worker, self.server_state, self._most_connections)
            grpc_servers.append(await grpc.start(listener, self._tls))
        await super().startup(sockets)
        self.servers += grpc_servers

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._worker.close()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_CHECK == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                cast(Connection, connection).check_timeouts(now)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._worker.draining = True
        super().handle_exit(sig, frame)


def _run_worker(worker: Worker, listener: socket.socket, tls: TlsContexts | None) -> int:
    """Open a worker and serve until a stop signal. Return the process's exit status."""
    server = _Server(worker, tls)
    # uvicorn raises the signal again once it has drained. Handled, it leaves the status at 0.
    for number in STOP_SIGNALS:
        signal.signal(number, server.handle_exit)
    try:
        worker.open()
    except Error as error:
        event(logging.ERROR, "cannot start", error=str(error))
        return START_FAILED
    server.run([listener])
    event(logging.INFO, "stopped")
    return 0


def _most_connections(settings: Settings) -> int:
    """Return how many connections a worker may hold: at most half its limit on open files.

    That limit is first raised as far as `max_connections` needs and the system allows.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 2 * settings.max_connections))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(settings.max_connections, soft // 2)


def _tune_allocator() -> None:
    """Apply the settings for malloc, if the C library is one that has `mallopt`."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, value in _ALLOCATOR.items():
            mallopt(parameter, value)


def _listen(host: str, port: int, *, reuse_port: bool = False) -> socket.socket:
    """Return a listening socket, or raise `InvalidParameter` if the address cannot be used."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port),
            family=family,
            backlog=2048,
            reuse_port=reuse_port,
            dualstack_ipv6=host == "::",
        )
    except (OSError, ValueError) as error:
        raise InvalidParameter(f"cannot listen on {host} port {port}: {error}") from None


def _reserve_port(host: str, port: int) -> socket.socket:
    """Return a bound socket that holds a port for the workers' gRPC listeners.

    Those share the port through SO_REUSEPORT, and so would also share it with another server that
    has it already. A plain listener first proves that the port is free.
    """
    with _listen(host, port) as probe:
        reserved = socket.socket(probe.family)
        address = probe.getsockname()
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reserved.setsockopt(socket.SOL_SOCKET, option, 1)
    reserved.bind(address)
    return reserved


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _announce(settings: Settings, listener: socket.socket) -> None:
    """Log the addresses, and warn if the settings allow no change over the network."""
    host, port = listener.getsockname()[:2]
    event(
        logging.INFO,
        "listening",
        url=f"{'https' if settings.tls_cert else 'http'}://{_address(host, port)}",
        grpc=settings.grpc_port and _address(host, settings.grpc_port),
        version=__version__,
        store=str(settings.store),
        workers=settings.workers,
    )
    if not settings.admin_token and (settings.token or not is_loopback(settings.host)):
        event(logging.WARNING, "changes are forbidden until PACKWELL_ADMIN_TOKEN is set")
