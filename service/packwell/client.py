"""`pw.Client`: the HTTP API on NumPy arrays. It imports only `wire`, so it loads quickly."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import httpx
import numpy as np
from pydantic import ConfigDict

from packwell.errors import AlreadyExists, Error, InvalidParameter, MissingParts, NotFound
from packwell.formats.onnx import parts as onnx_parts
from packwell.formats.peft import files as adapter_files
from packwell.wire import tensors
from packwell.wire.documents import Document, dumps, loads
from packwell.wire.statuses import error_of

DEFAULT_URL = "http://127.0.0.1:8080"
_UPLOAD_PIECE = 1 << 20
_SENT_WHOLE_BYTES = 1 << 16  # For less, asking what the server lacks saves nothing.
_CREATE_ONLY = {True: {"if-none-match": "*"}, False: {}}
_RAY_ROUTING = "serve_multiplexed_model_id"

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
        outputs = self._infer(name, f"{_path('operators', name)}/run", arrays, options)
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
        version: int | Literal["next"] | None = None,
        progress: Callable[[int], object] | None = None,
        create_only: bool = False,
    ) -> Json:
        """Upload an ONNX file that holds all its weights: only the parts that the server lacks.

        `progress` gets the size of each piece that is sent. The answer's `bytes_sent` is the sum.
        """
        content, sent = _contents(model), 0

        def put(pieces: Sequence[bytes | memoryview], media_type: str) -> Json:
            nonlocal sent
            sent += (size := sum(map(len, pieces)))
            headers = {"content-length": str(size), "content-type": media_type}
            response = self._send(
                "PUT",
                _path("models", name),
                params=_given(cache=cache, version=version),
                headers=headers | _CREATE_ONLY[create_only],
                content=_in_turn(pieces, progress),
            )
            return _json(response) | {"bytes_sent": sent}

        if create_only:
            self._check_absent(name, version)
        with suppress(MissingParts):  # They were deleted meanwhile, or are damaged.
            if len(content) > _SENT_WHOLE_BYTES and (pieces := self._lacking(content)):
                return put(pieces, onnx_parts.MEDIA_TYPE)
        return put([content], "application/octet-stream")

    def push_adapter(
        self,
        name: str,
        folder: str | PathLike[str],
        *,
        base: str | None = None,
        base_version: int | None = None,
        ignore_modules: Collection[str] = (),
        version: int | Literal["next"] | None = None,
        cache: str | None = None,
        create_only: bool = False,
    ) -> Json:
        """Serve a LoRA adapter as PEFT saved it, on a model that the server has.

        The base must have all of its modules, but for the `ignore_modules`.
        """
        ignored = ",".join(adapter_files.module_names(ignore_modules)) or None
        files = zip(adapter_files.FILES, adapter_files.read_adapter(Path(folder)), strict=True)
        response = self._send(
            "PUT",
            _path("models", name),
            params=_given(
                base=base,
                base_version=base_version,
                ignore_modules=ignored,
                cache=cache,
                version=version,
            ),
            headers=_CREATE_ONLY[create_only],
            files={file: (file, content) for file, content in files},
        )
        return _json(response) | {"bytes_sent": int(response.request.headers["content-length"])}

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
        return self._infer(name, f"{path}/infer", inputs, options, outputs)

    def model(self, name: str, version: int | None = None) -> Json:
        return _json(self._send("GET", _path("models", name), params=_given(version=version)))

    def models(self) -> list[Json]:
        return list(self._call("GET", "/api/v1/models")["models"])

    def delete_model(self, name: str, version: int | None = None) -> None:
        self._send("DELETE", _path("models", name), params=_given(version=version))

    def load(self, name: str, *, ignore_modules: Collection[str] | None = None) -> None:
        """Serve a name again. With `ignore_modules`, its adapters ignore those from now on."""
        path = f"/v2/repository/models/{_quote(name)}/load"
        if ignore_modules is None:
            self._send("POST", path)
        else:
            ignored = ",".join(adapter_files.module_names(ignore_modules))
            self._send("POST", path, json={"parameters": {"ignore_modules": ignored}})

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

    def _check_absent(self, name: str, version: int | str | None) -> None:
        """An older server would ignore If-None-Match."""
        with suppress(NotFound):
            if not isinstance(version, str):
                found = self.model(name, version)["version"]
                raise AlreadyExists(
                    f"model '{name}:{found}' exists, and the request was only to create"
                )

    def _lacking(self, content: memoryview) -> list[bytes | memoryview]:
        """The body of an upload in parts, or nothing if the file may as well go whole."""
        parts = onnx_parts.split(content)
        digests = list(map(onnx_parts.digest_of, parts))
        try:
            missing = set(
                self._call("POST", "/api/v1/parts/missing", {"parts": digests})["missing"]
            )
        except (
            Error
        ):  # An older server has no such route, and the upload will meet any other cause.
            return []
        sent = {
            digest: part.data
            for digest, part in zip(digests, parts, strict=True)
            if digest in missing
        }
        manifest = dumps({"parts": digests, "sent": {d: len(part) for d, part in sent.items()}})
        body: list[bytes | memoryview] = [
            len(manifest).to_bytes(8, "little"),
            manifest,
            *sent.values(),
        ]
        return body if sum(map(len, body)) < len(content) else []

    def _infer(
        self,
        name: str,
        path: str,
        arrays: Mapping[str, np.ndarray],
        options: Mapping[str, object],
        outputs: Sequence[str] = (),
    ) -> dict[str, np.ndarray]:
        fields = {
            "parameters": {**options, "binary_data_output": True},
            "outputs": [{"name": output} for output in outputs],
        }
        response = self._send_tensors("POST", path, fields, arrays, {_RAY_ROUTING: quote(name)})
        body = response.content
        split = int(response.headers.get(tensors.JSON_LENGTH_HEADER, len(body)))
        found = loads(body[:split], _Result).outputs
        # A copy, so that the arrays are aligned and writable.
        return tensors.decode(found, memoryview(bytearray(memoryview(body)[split:])), sys.maxsize)

    def _send_tensors(
        self,
        method: str,
        path: str,
        fields: Mapping[str, object],
        arrays: Mapping[str, np.ndarray],
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Response:
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        message = tensors.encode(fields, "inputs", arrays, binary=arrays)
        return self._send(
            method,
            path,
            headers={**message.headers, **(headers or {})},
            content=b"".join(message.chunks),
        )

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


def _contents(model: bytes | str | PathLike[str]) -> memoryview:
    if not isinstance(model, str | PathLike):
        return memoryview(model)
    path = Path(model)
    return (np.memmap(path, mode="r") if path.stat().st_size else np.fromfile(path, np.uint8)).data


def _in_turn(
    pieces: Sequence[bytes | memoryview], progress: Callable[[int], object] | None
) -> Iterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), _UPLOAD_PIECE):
            yield (chunk := bytes(piece[start : start + _UPLOAD_PIECE]))
            if progress:
                progress(len(chunk))
