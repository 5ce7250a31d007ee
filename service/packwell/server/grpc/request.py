"""Receives and parses the message of one gRPC request, within the limits."""

from contextlib import suppress
from functools import partial

from packwell.errors import InvalidParameter, Overloaded, TooLarge, UnsupportedParameter
from packwell.server.access import Role
from packwell.server.context import ClientLeft
from packwell.server.grpc import messages
from packwell.server.grpc.messages import Message, Schema
from packwell.server.grpc.stream import LONGEST_MESSAGE, Prefix, Stream
from packwell.server.transport.receive_buffer import inflate
from packwell.server.worker import Worker, WorkerRequest
from packwell.wire.documents import brief

# The limit for a message that holds only a name or two. A probe always has room for it.
_MOST_PLAIN_BYTES = 1 << 12
_FIELDS_ON_THE_LOOP = 256


class GrpcRequest(WorkerRequest):
    """Holds one message: a unary call's, or one of a stream's. `release` must end it."""

    def __init__(self, worker: Worker, stream: Stream, role: Role) -> None:
        super().__init__(worker, stream.headers or {}, stream.peer[0])
        self._stream = stream
        self._role = role
        # Until the message has named its model, the connection is the tenant.
        self.reservation = worker.new_reservation(role, _tenant_of(stream))
        if role is not Role.OPEN:  # A probe keeps an allowance of its own, so it always has room.
            self.reservation.allowance = stream.allowance
        stream.reservations.add(self.reservation)
        self.reserve = self.reservation.add
        self.message: Message = {}
        self.nbytes = 0

    async def disconnected(self) -> None:
        with suppress(ClientLeft):
            while True:
                await self._stream.changed()

    async def receive(self, prefix: Prefix, schema: Schema) -> memoryview:
        """Return the message's bytes as they came. If there is no room, the stream skips them."""
        self._check_size(schema, prefix.size)
        try:
            self.reservation.check(prefix.size)
        except Overloaded:
            self._stream.skip(prefix.size)
            raise
        return await self._stream.read_message(prefix.size, self.reserve)

    async def parse(self, data: memoryview, is_compressed: bool, schema: Schema) -> None:
        """Inflate and parse `data` into `message`. Only a short parse is done on the event loop."""
        translations = self.worker.translations
        tenant = self.reservation.tenant
        if is_compressed and self._role is Role.OPEN:
            data = self._inflated(data, schema)
        elif is_compressed:
            data = await translations.call_for(tenant, self._inflated, data, schema)
        self.nbytes = len(data)
        try:
            self.message = messages.read(data, schema, self.reserve, _FIELDS_ON_THE_LOOP)
        except messages.TooManyFields:
            if self._role is Role.OPEN:
                raise
            self.message = await translations.call_for(
                tenant, messages.read, data, schema, self.reserve
            )

    def release(self) -> None:
        """Free the message and the reservation."""
        self.message = {}  # Timers and tasks may keep the request itself.
        self.reservation.close()
        self._stream.reservations.discard(self.reservation)

    def _inflated(self, data: memoryview, schema: Schema) -> memoryview:
        coding = self.headers.get("grpc-encoding", "identity")
        if coding == "identity":
            raise InvalidParameter("the message is compressed, and grpc-encoding does not say how")
        if coding not in ("gzip", "deflate"):
            raise UnsupportedParameter(f"grpc-encoding is {brief(coding)}; use gzip or deflate")
        return inflate(data, coding, partial(self._check_size, schema), self.reserve)

    def _check_size(self, schema: Schema, size: int) -> None:
        """Raise if a message is past the limit for its method."""
        if schema is messages.INFER or schema is messages.REPOSITORY_CHANGE:
            limit = min(self.worker.settings.max_request_bytes, LONGEST_MESSAGE)
            if size > limit:
                raise TooLarge(
                    f"the message is past the limit of {limit} bytes (--max-request-bytes)"
                )
        elif size > _MOST_PLAIN_BYTES:
            raise TooLarge(f"the message is past this method's limit of {_MOST_PLAIN_BYTES} bytes")


def _tenant_of(stream: Stream) -> str:
    """Return a name for the stream's connection, which no model can have."""
    address, port = stream.peer
    return f"/{address}:{port}"
