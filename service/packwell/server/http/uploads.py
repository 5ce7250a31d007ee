"""Receives the body of a model's upload: a file, which goes to disk, or an adapter's form."""

import asyncio
from collections.abc import AsyncGenerator
from typing import IO

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from packwell.errors import InvalidParameter
from packwell.server.http.body import byte_count, check_size
from packwell.server.http.request import HttpRequest
from packwell.wire import adapter_files
from packwell.wire.compression import Inflater

# An upload is handed to a thread for writing in batches of this size.
_BATCH_BYTES = 1 << 22
_MOST_FORM_PARTS = 16


def check_declared_size(request: HttpRequest) -> None:
    declared = byte_count(request.headers, "content-length") or 0
    check_size(declared, request.service.settings, "max_model_bytes", "the model")


async def receive_into(file: IO[bytes], request: HttpRequest) -> None:
    settings = request.service.settings
    inflater = Inflater(request.headers.get("content-encoding", ""))
    batch: list[bytes] = []
    received = written_up_to = 0

    def write_batch() -> None:
        for chunk in batch:
            for piece in inflater.feed(chunk):
                check_size(file.tell() + len(piece), settings, "max_model_bytes", "the model")
                file.write(piece)
        batch.clear()

    async for chunk in request.chunks():
        batch.append(chunk)
        received += len(chunk)
        check_size(received, settings, "max_model_bytes", "the model")
        if received - written_up_to >= _BATCH_BYTES:
            await asyncio.to_thread(write_batch)
            written_up_to = received
    await asyncio.to_thread(write_batch)
    inflater.finish()


async def receive_adapter(request: HttpRequest) -> tuple[bytes, bytes]:
    """Each file goes by its own name, or else by that of its field. Other files are ignored."""
    service, inflater = request.service, Inflater(request.headers.get("content-encoding", ""))
    reserved = 0

    async def pieces() -> AsyncGenerator[bytes]:
        nonlocal reserved
        async for chunk in request.chunks():
            for piece in inflater.feed(chunk):
                check_size(
                    reserved + len(piece), service.settings, "max_request_bytes", "the adapter"
                )
                service.buffers.reserve(request.tenant, len(piece), reserved)
                reserved += len(piece)
                yield piece
        inflater.finish()

    parser = MultiPartParser(
        Headers(request.headers), pieces(), max_files=_MOST_FORM_PARTS, max_fields=_MOST_FORM_PARTS
    )
    parser.spool_max_size = service.settings.max_request_bytes  # The disk may be read-only.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidParameter(f"the multipart form cannot be read: {error}") from error
    finally:
        service.buffers.release(request.tenant, reserved)
    files = {}
    for field, part in form.multi_items():
        own = (part.filename or "").rpartition("/")[2] if isinstance(part, UploadFile) else ""
        content = await part.read() if isinstance(part, UploadFile) else part.encode()
        files[own if own in adapter_files.FILES else field] = content
    await form.close()
    if lacking := [name for name in adapter_files.FILES if name not in files]:
        raise InvalidParameter(
            f"the body is a multipart form without {lacking[0]}, so it is no adapter; send an "
            "ONNX file itself as the body, as curl's --data-binary @FILE does"
        )
    return files[adapter_files.CONFIG], files[adapter_files.WEIGHTS]
