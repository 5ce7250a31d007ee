"""The server's way from bytes to arrays, without a server: for property tests and the fuzzer."""

from packwell.server.http.body import Body
from packwell.server.settings import Settings
from packwell.wire import npy, tensors
from packwell.wire.documents import Document, loads

SMALL = Settings(max_request_bytes=1 << 20, max_json_bytes=1 << 18)


class Request(Document):
    inputs: list[tensors.Tensor]


def decode(content, json_length=None, coding="", settings=SMALL, piece=1 << 16):
    headers = {"content-encoding": coding}
    if json_length is not None:
        headers[tensors.JSON_LENGTH_HEADER] = str(json_length)
    body = Body(headers, settings)
    for start in range(0, len(content), piece):
        body.add(content[start : start + piece])
    payload = body.payload()
    if payload.form == "npy":
        return {"input": npy.decode(payload.binary, settings.max_request_bytes)}
    request = loads(payload.require_document(), Request)
    return tensors.decode(request.inputs, payload.binary, settings.max_request_bytes)
