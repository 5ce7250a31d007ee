"""`pw.Client`: the HTTP API on NumPy arrays. It imports only `wire`, so it loads quickly."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import quote

import httpx
import numpy as np
from pydantic import ConfigDict

from packwell.errors import Error, InvalidParameter
from packwell.wire import tensors
from packwell.wire.documents import Document, dumps, loads
from packwell.wire.statuses import error_of

DEFAULT_URL = "http://127.0.0.1:8080"
_UPLOAD_PIECE = 1 << 20

Json = dict[str, Any]


class _Result(Document):
    model_config = ConfigDict(extra="ignore")

    outputs: list[tensors.Tensor]


class Client:
    """A connection to a packwell server, which threads may share.

    A refusal raises the same `pw.Error` as the library would. Descriptions are the server's JSON.
    """

    def __init__(
        self, url: str = DEFAULT_URL, token: str | None = None, *, timeout: float | None = 600
    ) -> None:
        self.url = url if "://" in url else f"http://{url}"
        headers = {b"accept-encoding": b"identity"}
        if token := (token or "").strip():
            if not token.isprintable():  # httpx would refuse it later, and quote it in its error.
                raise InvalidParameter("the token holds a line break or another control character")
            headers[b"authorization"] = f"Bearer {token}".encode()
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise InvalidParameter(f"the URL {url!r} is not valid: {error}") from None
        self._http = httpx.Client(
            base_url=address,
            headers=headers,
            timeout=timeout,
            # A proxy named in the environment cannot reach this machine's loopback.
            trust_env=address.host not in ("127.0.0.1", "::1", "localhost"),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def ready(self) -> bool:
        """Whether the server can be reached, and can answer for all that it stores."""
        try:
            return self._http.get("/v2/health/ready").is_success
        except httpx.TransportError:
            return False

    def metrics(self) -> str:
        return self._send("GET", "/metrics").text

    # Operators

    def create_operator(
        self,
        name: str,
        type: str,
        weights: np.ndarray | None = None,
        bias: np.ndarray | None = None,
        *,
        cache: str | None = None,
        **parameters: object,
    ) -> Json:
        """Create or replace an operator of a `type` such as "deconvolution2d"."""
        arrays = {k: v for k, v in (("weights", weights), ("bias", bias)) if v is not None}
        fields = {"type": type, "cache": cache, "parameters": parameters}
        return _json(self._send_tensors("PUT", _path("operators", name), fields, arrays))

    def setup(self, name: str, shape: Sequence[int], **options: object) -> Json:
        """Check an input shape and build its plan. Return the `outputs` and the kernel `path`."""
        inputs = [self.operator(name)["inputs"][0] | {"shape": shape}]
        body = {"inputs": inputs, "parameters": options}
        return self._call("POST", f"{_path('operators', name)}/setup", body)

    def run(
        self, name: str, input: np.ndarray, index: np.ndarray | None = None, **options: object
    ) -> Any:
        """Run an operator. Return its output array, or a tuple where it has several."""
        arrays = {"input": input} if index is None else {"input": input, "index": index}
        outputs = self._infer(f"{_path('operators', name)}/run", arrays, options)
        return outputs["output"] if len(outputs) == 1 else tuple(outputs.values())

    def operator(self, name: str) -> Json:
        return self._call("GET", _path("operators", name))

    def operators(self) -> list[Json]:
        return list(self._call("GET", "/api/v1/operators")["operators"])

    def delete_operator(self, name: str) -> None:
        self._send("DELETE", _path("operators", name))

    # Models

    def push_model(
        self,
        name: str,
        model: bytes | str | PathLike[str],
        *,
        cache: str | None = None,
        version: int | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Json:
        """Upload an ONNX file that holds all its weights. `progress` gets each piece's size."""
        with _open(model) as file:
            response = self._send(
                "PUT",
                _path("models", name),
                params=_given(cache=cache, version=version),
                headers={"content-length": str(file.seek(0, io.SEEK_END))},
                content=_pieces(file, progress),
            )
        return _json(response)

    def infer(
        self,
        name: str,
        inputs: Mapping[str, np.ndarray] | np.ndarray,
        *,
        version: int | None = None,
        outputs: Sequence[str] = (),
        **options: object,
    ) -> dict[str, np.ndarray]:
        """Run a model or an operator. A bare array is its first input."""
        path = f"/v2/models/{_quote(name)}" + ("" if version is None else f"/versions/{version}")
        if not isinstance(inputs, Mapping):
            # Not from the metadata: for a model named "stats", that path is another route's.
            inputs = {self._call("GET", f"{path}/config")["input"][0]["name"]: inputs}
        return self._infer(f"{path}/infer", inputs, options, outputs)

    def model(self, name: str, version: int | None = None) -> Json:
        return _json(self._send("GET", _path("models", name), params=_given(version=version)))

    def models(self) -> list[Json]:
        return list(self._call("GET", "/api/v1/models")["models"])

    def delete_model(self, name: str, version: int | None = None) -> None:
        self._send("DELETE", _path("models", name), params=_given(version=version))

    def load(self, name: str) -> None:
        self._send("POST", f"/v2/repository/models/{_quote(name)}/load")

    def unload(self, name: str) -> None:
        """Stop serving a model or an operator, and keep its registration."""
        self._send("POST", f"/v2/repository/models/{_quote(name)}/unload")

    # Caches

    def create_cache(self, name: str, max_bytes: int | None = None) -> Json:
        return self._call("PUT", _path("caches", name), {"max_bytes": max_bytes})

    def cache(self, name: str = "default") -> Json:
        return self._call("GET", _path("caches", name))

    def caches(self) -> list[Json]:
        return list(self._call("GET", "/api/v1/caches")["caches"])

    def entries(self, cache: str = "default") -> Iterator[Json]:
        path, after = f"{_path('caches', cache)}/entries", ""
        while after is not None:
            page = _json(self._send("GET", path, params={"after": after}))
            yield from page["entries"]
            after = page["next"]

    def finalize(self, kind: str, cache: str = "default") -> Json:
        return self._call("POST", f"{_path('caches', cache)}/finalize", {"kind": kind})

    def prune(self, cache: str = "default") -> Json:
        return self._call("POST", f"{_path('caches', cache)}/prune")

    def delete_cache(self, name: str) -> None:
        self._send("DELETE", _path("caches", name))

    def _infer(
        self,
        path: str,
        arrays: Mapping[str, np.ndarray],
        options: Mapping[str, object],
        outputs: Sequence[str] = (),
    ) -> dict[str, np.ndarray]:
        fields = {
            "parameters": {**options, "binary_data_output": True},
            "outputs": [{"name": name} for name in outputs],
        }
        response = self._send_tensors("POST", path, fields, arrays)
        body = response.content
        split = int(response.headers.get(tensors.JSON_LENGTH_HEADER, len(body)))
        found = loads(body[:split], _Result).outputs
        # A copy, so that the arrays are aligned and writable.
        return tensors.decode(found, memoryview(bytearray(memoryview(body)[split:])), sys.maxsize)

    def _send_tensors(
        self, method: str, path: str, fields: Mapping[str, object], arrays: Mapping[str, np.ndarray]
    ) -> httpx.Response:
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        message = tensors.encode(fields, "inputs", arrays, binary=arrays)
        return self._send(method, path, headers=message.headers, content=b"".join(message.chunks))

    def _call(self, method: str, path: str, body: object = None) -> Json:
        return _json(self._send(method, path, content=None if body is None else dumps(body)))

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **request)
        except httpx.TransportError as error:
            raise Error(f"no answer from {self.url}: {error or type(error).__name__}") from error
        if response.is_success:
            return response
        try:
            failure = response.json()
            refusal = error_of(failure["code"], failure["error"])
        except (KeyError, TypeError, ValueError):  # A proxy's page, or not a packwell server.
            refusal = Error(f"{self.url} answered {response.status_code}: {response.text[:200]}")
        raise refusal


def _json(response: httpx.Response) -> Json:
    return dict(response.json())


def _quote(name: str) -> str:
    # Dots too: a URL's ".." would otherwise be resolved before the server could refuse it.
    return quote(name, safe="").replace(".", "%2E")


def _path(collection: str, name: str) -> str:
    return f"/api/v1/{collection}/{_quote(name)}"


def _given(**values: object) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _open(model: bytes | str | PathLike[str]) -> BinaryIO:
    return Path(model).open("rb") if isinstance(model, str | PathLike) else io.BytesIO(model)


def _pieces(file: BinaryIO, progress: Callable[[int], object] | None) -> Iterator[bytes]:
    file.seek(0)
    while piece := file.read(_UPLOAD_PIECE):
        yield piece
        if progress:
            progress(len(piece))
