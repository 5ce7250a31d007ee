"""Receives the body of a model's upload: a file, which goes to disk, or an adapter's form."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import IO

from packwell.errors import InvalidParameter
from packwell.formats.peft import beside
from packwell.formats.peft import files as adapter_files
from packwell.server.http.body import byte_count, check_size
from packwell.server.http.request import HttpRequest
from packwell.server.transport.receive_buffer import GrowingBuffer, ReceiveBuffer, inflate
from packwell.wire import multipart
from packwell.wire.compression import Inflater
from packwell.wire.documents import Reserve

# An upload is handed to a thread for writing in batches of this size.
_BATCH_BYTES = 1 << 22


def declared_size(request: HttpRequest) -> int:
    """Return the Content-Length or 0, and raise if it is past the limit for a model."""
    declared = byte_count(request.headers, "content-length") or 0
    check_size(declared, request.worker.settings, "max_model_bytes", "the model")
    return declared


async def receive_into(file: IO[bytes], request: HttpRequest, check: Callable[[int], None]) -> None:
    """Stream the body into `file`. A thread inflates, `check`s and writes one batch at a time."""
    settings = request.worker.settings
    inflater = Inflater(request.headers.get("content-encoding", ""))
    batch = bytearray()
    received = 0
    batch_bytes = min(_BATCH_BYTES, settings.max_queue_bytes // 64)

    def write_batch() -> None:
        for piece in inflater.feed(batch):
            check_size(file.tell() + len(piece), settings, "max_model_bytes", "the model")
            check(file.tell() + len(piece))
            file.write(piece)
        request.reservation.add(-len(batch))
        batch.clear()

    while request.has_more_body:
        chunk = await request.next_chunk()
        received += len(chunk)
        check_size(received, settings, "max_model_bytes", "the model")
        request.reservation.add(len(chunk))
        batch += chunk
        if len(batch) >= batch_bytes:
            await asyncio.to_thread(write_batch)
    await asyncio.to_thread(write_batch)
    inflater.finish()


async def receive_adapter(request: HttpRequest) -> dict[str, bytes]:
    """Return an adapter's files, which stay reserved until the answer."""
    headers = request.headers
    reservation = request.reservation
    boundary = multipart.boundary_of(headers["content-type"])
    coding = headers.get("content-encoding", "")
    is_compressed = Inflater(coding).active
    check = partial(
        check_size,
        settings=request.worker.settings,
        setting="max_request_bytes",
        what="the adapter",
    )
    declared = byte_count(headers, "content-length") or 0
    check(declared)
    reservation.check(declared)
    body = (
        ReceiveBuffer(declared, 0, reservation.add) if declared else GrowingBuffer(reservation.add)
    )
    received = 0
    while request.has_more_body:
        chunk = await request.next_chunk()
        received += len(chunk)
        check(received)
        body.add(chunk)

    def parse_form() -> dict[str, bytes]:
        form = memoryview(body.finish())
        if is_compressed:
            form = inflate(form, coding, check, reservation.add)
        return _adapter_files(multipart.parts(form, boundary), reservation.add)

    files = await request.worker.translations.call(parse_form)
    reservation.add(sum(map(len, files.values())) - reservation.size)  # The form itself goes now.
    return files


def _adapter_files(parts: list[multipart.Part], reserve: Reserve) -> dict[str, bytes]:
    """Return copies of an adapter's files among the parts of a form, by their names.

    A part is known by its file name, or else by the name of its field. Other parts are ignored.
    """
    files, known = {}, (*adapter_files.FILES, *beside.NAMES)
    for part in parts:
        file_name = part.filename if part.filename in known else part.filename.rpartition("/")[2]
        files[file_name if file_name in known else part.name] = part.content
    if missing := [name for name in adapter_files.FILES if name not in files]:
        raise InvalidParameter(
            f"the body is a multipart form without {missing[0]}, so it is no adapter; send an "
            "ONNX file itself as the body, as curl's --data-binary @FILE does"
        )
    contents = {name: files[name] for name in known if name in files}
    reserve(sum(map(len, contents.values())))
    return {name: bytes(content) for name, content in contents.items()}
