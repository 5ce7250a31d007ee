"""Encodes the answers that list what the store holds, which may have any number of rows."""

from collections.abc import Iterable, Mapping

from fastapi import Response

from packwell.server.http.request import HttpRequest
from packwell.wire.documents import dumps


async def listing(
    request: HttpRequest, key: str | None, rows: Iterable[object], fields: Mapping[str, object] = {}
) -> Response:
    """Answer with `rows` under `key`, and then `fields`. With no key, answer with a bare list.

    FastAPI would encode them all at once on the event loop. Here a thread takes one row at a time,
    so `rows` should be a generator.
    """

    def encode() -> bytes:
        texts = []
        for row in rows:
            text = dumps(row)
            texts.append(text)
            request.reservation.add(len(text))
        if key is None:
            return b"[%b]" % b",".join(texts)
        end = b"],%b" % dumps(fields)[1:] if fields else b"]}"
        return b"".join([b"{%b:[" % dumps(key), b",".join(texts), end])

    return Response(await request.worker.translations.call(encode), media_type="application/json")
