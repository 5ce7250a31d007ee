"""One worker's gRPC server, on the event loop that serves its HTTP."""

import asyncio
from typing import Any

import grpc

from packwell.server.grpc.calls import Calls
from packwell.server.grpc.methods import METHODS
from packwell.server.inference_service import InferenceService

_LARGEST_INT = (1 << 31) - 1
_MOST_STREAMS = 256  # on one connection. A client holds further calls back.


class GrpcServer:
    """Workers share the port, and the kernel gives each connection to one of them."""

    def __init__(self, service: InferenceService, address: str, most_connections: int) -> None:
        self._settings = settings = service.settings
        self._stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        options = {
            "grpc.so_reuseport": 1,
            "grpc.max_receive_message_length": settings.max_request_bytes,
            "grpc.max_concurrent_streams": _MOST_STREAMS,
            "grpc.max_allowed_incoming_connections": most_connections,
            "grpc.max_connection_idle_ms": settings.idle_timeout * 1000,
            "grpc.server_handshake_timeout_ms": settings.header_timeout * 1000,
            # By default, a client that pings more often than every five minutes is cut off.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
        }
        self._server = grpc.aio.server(
            options=[(name, min(value, _LARGEST_INT)) for name, value in options.items()]
        )
        handlers = {}
        for name, method in METHODS.items():
            calls = Calls(service, method, self._stopping)
            serve = {"ModelStreamInfer": calls.stream, "Watch": calls.watch}.get(name, calls.unary)
            handlers[method.path] = grpc.stream_stream_rpc_method_handler(serve)
        self._server.add_generic_rpc_handlers([_Router(handlers)])
        self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        """Serve on for the shutdown delay, and then let the calls under way finish."""
        await asyncio.sleep(self._settings.shutdown_delay)
        self._stopping.set_result(None)
        await self._server.stop(self._settings.drain_timeout)


class _Router(grpc.GenericRpcHandler):  # type: ignore[misc]
    """gRPC itself answers any other method with UNIMPLEMENTED."""

    def __init__(self, handlers: dict[str, Any]) -> None:
        self._handlers = handlers

    def service(self, details: Any) -> Any:
        return self._handlers.get(details.method)
