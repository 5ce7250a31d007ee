"""The steps that every gRPC call takes: access, limits, errors, counting and the log.

All handlers read their own messages, as a stream's do, so that a call without a token is refused
before its message is taken in. A unary call looks the same on the wire.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from packwell import errors
from packwell.server.access import Role
from packwell.server.context import CLIENT_LEFT, RequestContext, current_request
from packwell.server.grpc.methods import Method
from packwell.server.inference_service import InferenceService
from packwell.wire.statuses import status_of

# By HTTP's status for the same error.
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    412: grpc.StatusCode.ALREADY_EXISTS,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.UNIMPLEMENTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_LONGEST_MESSAGE = 2000  # bytes. Escaped, it stays within the 8 KiB of metadata that clients take.
_PIPELINED = 4  # requests of one stream that are served at once
_WATCH_SECONDS = 0.1


class Calls:
    """Serves the calls of one method. Streams end once `stopping` is done."""

    def __init__(
        self, service: InferenceService, method: Method, stopping: asyncio.Future[None]
    ) -> None:
        self._service, self._method, self._stopping = service, method, stopping

    async def unary(self, _: object, call: Any) -> None:
        request = _request_of(call)
        with _ending(call, request):
            with self._recorded(request):
                self._authorize(request)
                message, nbytes = await self._read_only_message(call)
                answer = await self._answer(message, nbytes)
            await self._write(call, answer, getattr(message, "model_name", ""))

    async def stream(self, _: object, call: Any) -> None:
        """Answer in the order of the requests. One that fails does not end the stream."""
        with _ending(call, request := _request_of(call)):
            self._authorize_stream(request)
            await call.send_initial_metadata(request.answer_headers)
            answers: asyncio.Queue[Any] = asyncio.Queue()
            room = asyncio.Semaphore(_PIPELINED)

            async def read(group: asyncio.TaskGroup) -> None:
                while (
                    await room.acquire() and (data := await self._read_until_stop(call)) is not None
                ):
                    answers.put_nowait(group.create_task(self._answer_in_stream(call, data)))
                answers.put_nowait(None)

            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(read(group))
                    while answer := await answers.get():
                        await self._write(call, *await answer)
                        room.release()
            except* errors.Error as failures:
                raise failures.exceptions[0] from None
            if self._stopping.done():
                raise errors.Unavailable("the server is stopping; open the stream again")

    async def watch(self, _: object, call: Any) -> None:
        """Send the health at once, and again when it changes."""
        with _ending(call, _request_of(call)):
            (message, nbytes), sent = await self._read_only_message(call), None
            while not self._stopping.done() or sent is None:
                await asyncio.wait([self._stopping], timeout=_WATCH_SECONDS * (sent is not None))
                try:
                    answer = await self._answer(message, nbytes)
                except errors.NotFound:
                    answer = self._method.response_type(status="SERVICE_UNKNOWN")
                if answer != sent:
                    await self._write(call, sent := answer)

    @contextmanager
    def _recorded(self, request: RequestContext) -> Iterator[None]:
        """Count and log a request by HTTP's status for its outcome. It raises only `pw.Error`s."""
        service, path, status = self._service, self._method.path, CLIENT_LEFT
        current_request.set(request)
        try:
            yield
            status = 200
        except Exception as error:
            failure = request.public_error(error)
            request.error_code, status = failure.code, status_of(failure)
            raise failure from None
        finally:
            service.count(request, "POST", path, status)
            service.report(request, "POST", path, path, status, self._method.role is Role.OPEN)

    def _authorize(self, request: RequestContext) -> None:
        self._service.authorize(self._method.role, request.headers, request.peer)

    def _authorize_stream(self, request: RequestContext) -> None:
        try:
            self._authorize(request)
        except errors.Error:
            with self._recorded(request):  # Otherwise only its messages count.
                raise

    async def _answer(self, message: Any, nbytes: int) -> Any:
        buffers, model = self._service.buffers, getattr(message, "model_name", "")
        buffers.reserve(model, nbytes)
        try:
            answer = await self._method.handler(self._service, message, nbytes)
        finally:
            buffers.release(model, nbytes)
        return self._method.response_type(**answer) if isinstance(answer, dict) else answer

    async def _answer_in_stream(self, call: Any, data: bytes) -> tuple[Any, str]:
        message = self._method.request_type()
        try:
            with self._recorded(_request_of(call)):
                message = self._parse(data)
                return await self._answer(message, len(data)), message.model_name
        except errors.Error as error:
            fields = {"error_message": _text(error), "infer_response": {"id": message.id}}
            return self._method.response_type(**fields), message.model_name

    async def _read_only_message(self, call: Any) -> tuple[Any, int]:
        try:
            async with asyncio.timeout(patience := self._service.settings.body_timeout):
                data = await call.read()
        except TimeoutError:
            raise errors.InvalidParameter(f"the message took over {patience} seconds") from None
        if data is grpc.aio.EOF:
            raise errors.InvalidParameter("the call ended without a whole message")
        return self._parse(data), len(data)

    async def _read_until_stop(self, call: Any) -> bytes | None:
        reading = asyncio.ensure_future(call.read())
        try:
            await asyncio.wait([reading, self._stopping], return_when=asyncio.FIRST_COMPLETED)
            data = reading.result() if reading.done() else grpc.aio.EOF
            return None if data is grpc.aio.EOF else bytes(data)
        finally:
            reading.cancel()

    def _parse(self, data: bytes) -> Any:
        try:
            return self._method.request_type.FromString(data)
        except DecodeError as error:
            raise errors.InvalidParameter(f"the message cannot be parsed: {error}") from None

    async def _write(self, call: Any, answer: Any, model: str = "") -> None:
        buffers, patience = self._service.buffers, self._service.settings.send_timeout
        buffers.hold(model, len(data := answer.SerializeToString()))
        try:
            async with asyncio.timeout(patience):
                await call.write(data)
        except TimeoutError:
            raise errors.Unavailable(f"the answer went unread for {patience} seconds") from None
        finally:
            buffers.release(model, len(data))


def _request_of(call: Any) -> RequestContext:
    headers = {name: value for name, value in call.invocation_metadata() if type(value) is str}
    # As in "ipv6:%5B::1%5D:50000".
    return RequestContext(headers, unquote(call.peer()[5:]).rpartition(":")[0].strip("[]"))


@contextmanager
def _ending(call: Any, request: RequestContext) -> Iterator[None]:
    """End the call with the request's ids, and with the status of any error."""
    call.set_trailing_metadata(request.answer_headers)
    try:
        yield
    except errors.Error as error:
        call.set_trailing_metadata([*request.answer_headers, ("packwell-code", error.code)])
        call.set_code(_CODES[status_of(error)])
        call.set_details(_text(error))


def _text(error: errors.Error) -> str:
    return str(error).encode(errors="backslashreplace")[:_LONGEST_MESSAGE].decode(errors="ignore")
