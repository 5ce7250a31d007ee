"""Takes each gRPC call through the common steps: access, limits, errors, metrics and the log."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from contextlib import suppress
from time import perf_counter_ns
from typing import NamedTuple, TypeVar

from packwell.errors import (
    Error,
    InvalidParameter,
    NotFound,
    Overloaded,
    TooLarge,
    Unauthorized,
    Unavailable,
)
from packwell.server.access import Role
from packwell.server.context import CLIENT_LEFT, ClientLeft, current_request, printable
from packwell.server.grpc import header_blocks, methods
from packwell.server.grpc.methods import METHODS, Answer, Method
from packwell.server.grpc.request import GrpcRequest
from packwell.server.grpc.stream import LONGEST_MESSAGE, Prefix, Status, Stream
from packwell.server.transport.turns import request_turns
from packwell.server.worker import Worker
from packwell.wire.documents import brief
from packwell.wire.statuses import status_of

Result = TypeVar("Result")

# gRPC's status for an error, by HTTP's status for the same error.
_STATUSES = {
    400: Status.INVALID_ARGUMENT,
    401: Status.UNAUTHENTICATED,
    403: Status.PERMISSION_DENIED,
    404: Status.NOT_FOUND,
    409: Status.FAILED_PRECONDITION,
    412: Status.ALREADY_EXISTS,
    413: Status.RESOURCE_EXHAUSTED,
    422: Status.UNIMPLEMENTED,
    429: Status.RESOURCE_EXHAUSTED,
    500: Status.INTERNAL,
    503: Status.UNAVAILABLE,
    504: Status.DEADLINE_EXCEEDED,
    507: Status.RESOURCE_EXHAUSTED,
}
_LONGEST_DETAILS = 2000  # bytes. Escaped, it stays within the 8 KiB of metadata that clients take.
_PIPELINED = 4  # requests of one stream that are served at once


async def serve(worker: Worker, stream: Stream) -> None:
    """Serve the call on a new stream to its end, or refuse it if its headers are wrong."""
    if (headers := stream.headers) is None:
        limit = header_blocks.MOST_HEADER_BYTES
        stream.finish(Status.RESOURCE_EXHAUSTED, f"the metadata is past the limit of {limit} bytes")
    elif not headers.get("content-type", "").startswith("application/grpc"):
        stream.finish(Status.INVALID_ARGUMENT, "the content-type must be application/grpc")
    elif (path := headers.get(":path", "")) not in METHODS:
        stream.finish(Status.UNIMPLEMENTED, f"the method {brief(path[-64:])} is not served")
    elif not stream.is_closed:
        if ":authority" in headers:
            headers["host"] = headers[":authority"]
        await _Call(worker, METHODS[path], stream).serve()


class _Pending(NamedTuple):
    """A request of a stream whose answer is unsent. The answer is None if the client has left."""

    request: GrpcRequest
    answer: asyncio.Task[Answer | None]


class _Call:
    """Serves one call. Errors are passed as values, so that no traceback keeps a message alive."""

    def __init__(self, worker: Worker, method: Method, stream: Stream) -> None:
        self._worker = worker
        self._method = method
        self._stream = stream
        self._request = GrpcRequest(worker, stream, method.role)

    async def serve(self) -> None:
        """Serve the call as its method requires, and end the stream with the status."""
        request = self._request
        stream = self._stream
        work: Awaitable[Error | None]
        if self._method.path == methods.STREAM_INFER:
            work = self._serve_stream()
        elif self._method.path == methods.WATCH:
            work = self._serve_watch()
        else:
            work = self._serve_unary()
        try:
            error = await _outcome(request, work)
        except ClientLeft:
            return
        finally:
            request.release()
        if error is None:
            stream.finish(Status.OK, trailers=request.answer_headers)
        else:
            trailers = [*request.answer_headers, ("packwell-code", error.code)]
            if isinstance(error, Overloaded):
                trailers.append(("retry-after", str(error.retry_after)))
            stream.finish(_STATUSES[status_of(error)], _details(error), trailers)

    async def _serve_unary(self) -> Error | None:
        """Answer the call's one message. Return the error that ends the call, or None."""
        answer = await self._recorded(self._request, self._unary_answer())
        if isinstance(answer, Error):
            return answer
        await self._stream.send(answer)
        return None

    async def _unary_answer(self) -> Answer:
        await self._request.admit(self._method.role, self._method.takes_keys)
        message = await self._unary_message()
        if self._request.key_name:  # The key may be gone by now.
            await self._authorize(self._request)
        return await self._answer(self._request, *message)

    async def _serve_watch(self) -> None:
        """Send the server's health at once, and again whenever it changes."""
        request = self._request
        sent = None
        await request.parse(*await self._unary_message(), self._method.schema)
        while True:
            try:
                answer = await self._method.handler(request)
            except NotFound:
                answer = [methods.SERVICE_UNKNOWN]
            if answer != sent:
                sent = answer
                await self._stream.send(answer)
            elif self._stream.is_stopping:
                return
            else:
                await self._stream.changed()

    async def _serve_stream(self) -> Error | None:
        """Answer a stream's requests in their order. Only a token that stops working ends it."""
        stream = self._stream
        if refusal := await _outcome(self._request, self._authorize(self._request)):
            self._record_outcome(self._request, refusal)  # Otherwise only its messages count.
            return refusal
        stream.count_ahead(self._request.reserve)
        stream.start_answer(self._request.answer_headers)
        pending: deque[_Pending] = deque()
        reading = asyncio.create_task(_outcome(self._request, self._read_requests(pending)))
        reading.add_done_callback(self._after_reading)
        try:
            while pending or not reading.done():
                if pending:
                    await self._send_next(pending[0].answer)
                    pending.popleft().request.release()
                    stream.wake()
                else:
                    await stream.changed()
        finally:
            reading.cancel()
            for request, task in pending:
                task.cancel()
                request.release()
        if stream.is_stopping:
            return Unavailable("the server is stopping; open the stream again")
        return reading.result()

    def _after_reading(self, _: object) -> None:
        self._stream.wake()

    async def _read_requests(self, pending: deque[_Pending]) -> None:
        """Start each request as its message arrives, while few enough are pending."""
        stream = self._stream
        with suppress(ClientLeft):
            while prefix := await stream.read_prefix(may_idle=True):
                pending.append(await self._start_request(prefix))
                stream.wake()
                while len(pending) >= _PIPELINED:
                    await stream.changed()

    async def _start_request(self, prefix: Prefix) -> _Pending:
        """Receive one message of a stream, and start the task that answers it."""
        request = GrpcRequest(self._worker, self._stream, self._method.role)
        received: memoryview | Error
        try:
            received = await self._receive_in_stream(request, prefix)
        except Overloaded as error:  # The stream skips that message, and goes on.
            received = request.public_error(error)
            request.release()
        except BaseException as error:
            if isinstance(error, Unauthorized):
                self._record_outcome(request, error)
            request.release()
            raise
        answering = self._answer_in_stream(request, received, prefix)
        return _Pending(request, asyncio.create_task(answering))

    async def _receive_in_stream(self, request: GrpcRequest, prefix: Prefix) -> memoryview:
        """Admit each message by itself, since the stream may outlast its key."""
        await self._authorize(request)
        data = await request.receive(prefix, self._method.schema)
        await request.admit(self._method.role, self._method.takes_keys)
        return data

    async def _answer_in_stream(
        self, request: GrpcRequest, received: memoryview | Error, prefix: Prefix
    ) -> Answer | None:
        """Return the answer or the error message for one request, or None if the client left."""
        answer: Answer | Error
        if isinstance(received, Error):
            answer = received
            self._record_outcome(request, received)
        else:
            try:
                answering = self._answer(request, received, prefix.is_compressed)
                answer = await self._recorded(request, answering)
            except ClientLeft:
                return None
        if isinstance(answer, Error):
            return methods.stream_failure(request, _details(answer))
        return answer

    async def _send_next(self, task: asyncio.Task[Answer | None]) -> None:
        if (answer := await task) is None:
            raise ClientLeft
        await self._stream.send(answer)

    async def _authorize(self, request: GrpcRequest) -> None:
        await request.admit(self._method.role, self._method.takes_keys, counts=False)

    async def _unary_message(self) -> tuple[memoryview, bool]:
        """Return the bytes of the call's one message, and whether they are compressed."""
        if (prefix := await self._stream.read_prefix()) is None:
            raise InvalidParameter("the call ended without a whole message")
        data = await self._request.receive(prefix, self._method.schema)
        self._stream.skip()
        return data, prefix.is_compressed

    async def _answer(self, request: GrpcRequest, data: memoryview, is_compressed: bool) -> Answer:
        """Parse a message, call the method's handler, and reserve the answer's bytes."""
        self._stream.running += 1
        try:
            if self._method.role is not Role.OPEN:
                await request_turns().take(request.key_name or self._stream.peer)
            await request.parse(data, is_compressed, self._method.schema)
            answer = await self._method.handler(request)
        finally:
            self._stream.running -= 1
        if (size := sum(map(len, answer))) > LONGEST_MESSAGE:
            raise TooLarge(f"the answer is past gRPC's limit of {LONGEST_MESSAGE} bytes")
        if size > request.reservation.size:  # Only tensors and lists are counted as they are made.
            request.reserve(size - request.reservation.size)
        return answer

    async def _recorded(self, request: GrpcRequest, work: Awaitable[Answer]) -> Answer | Error:
        """Return a request's answer or its error, after counting and logging it."""
        current_request.set(request)
        try:
            outcome = await _outcome(request, work)
        except (ClientLeft, asyncio.CancelledError):
            self._record_status(request, CLIENT_LEFT)
            raise
        self._record_outcome(request, outcome)
        return outcome

    def _record_outcome(self, request: GrpcRequest, outcome: Answer | Error) -> None:
        """Count and log a request by HTTP's status for its outcome."""
        if isinstance(outcome, Error):
            request.error_code = outcome.code
            self._record_status(request, status_of(outcome))
        else:
            self._record_status(request, 200)

    def _record_status(self, request: GrpcRequest, status: int) -> None:
        path = self._method.path
        elapsed = perf_counter_ns() - request.arrived_ns
        self._worker.metrics.record_request("POST", path, status, elapsed)
        is_routine = self._method.role is Role.OPEN
        self._worker.request_log.record(request, "POST", path, path, status, is_routine)


async def _outcome(request: GrpcRequest, work: Awaitable[Result]) -> Result | Error:
    """Return the work's result, or what the client is told of its failure."""
    try:
        return await work
    except ClientLeft:
        raise
    except Exception as error:
        return request.public_error(error)


def _details(error: Error) -> str:
    """Return an error's message, cut to what a status can carry."""
    return printable(str(error)).encode()[:_LONGEST_DETAILS].decode(errors="ignore")
