"""Sends a client's requests, and turns the server's refusals into errors."""

import ssl
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from os import PathLike
from typing import IO, Any, Self
from urllib.parse import quote

import httpx
import numpy as np
from pydantic import ConfigDict

from packwell.errors import Error, InvalidParameter, Overloaded, RateLimited
from packwell.wire import tensors
from packwell.wire.documents import Document, dumps, loads
from packwell.wire.statuses import error_in

DEFAULT_URL = "http://127.0.0.1:8080"
# Ray Serve sends a request with this header to a replica that has the model loaded.
RAY_ROUTING_HEADER = "serve_multiplexed_model_id"

# One call may take several requests, so it must be able to wait for a key's rate.
_RATE_RETRIES = 3
_LONGEST_RATE_WAIT_SECONDS = 10

Json = dict[str, Any]


class _InferenceAnswer(Document):
    model_config = ConfigDict(extra="ignore")

    outputs: list[tensors.Tensor]


class Connection:
    """Carries JSON and tensors to one server. It knows no route."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        token: str | None = None,
        *,
        timeout: float | None = 600,
        ca_file: str | PathLike[str] | None = None,
    ) -> None:
        """With `ca_file`, trust only that PEM file's certificates, and default to https://."""
        scheme = "http" if ca_file is None else "https"
        self.url = url if "://" in url else f"{scheme}://{url}"
        headers = {b"accept-encoding": b"identity"}
        token = (token or "").strip()
        if token:
            if not token.isprintable():  # httpx would refuse it later, and quote it in its error.
                raise InvalidParameter("the token holds a line break or another control character")
            headers[b"authorization"] = f"Bearer {token}".encode()
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise InvalidParameter(f"the URL {url!r} is not valid: {error}") from None
        is_https = address.scheme == "https"
        if ca_file is not None and not is_https:
            raise InvalidParameter(f"a CA file is for an https:// URL, and {url} is not encrypted")
        self._http = httpx.Client(
            base_url=address,
            headers=headers,
            timeout=timeout,
            verify=_tls_context(ca_file) if is_https else True,
            # A proxy named in the environment cannot reach this machine's loopback.
            trust_env=address.host not in ("127.0.0.1", "::1", "localhost"),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the client's connections."""
        self._http.close()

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
        response = self._send_tensors(
            "POST", path, fields, arrays, {RAY_ROUTING_HEADER: quote(name)}
        )
        body = response.content
        json_length = int(response.headers.get(tensors.JSON_LENGTH_HEADER, len(body)))
        answer = loads(body[:json_length], _InferenceAnswer)
        # The copy makes the arrays aligned and writable.
        binary = memoryview(bytearray(memoryview(body)[json_length:]))
        return tensors.decode(answer.outputs, binary, sys.maxsize)

    def _send_tensors(
        self,
        method: str,
        path: str,
        fields: Mapping[str, object],
        arrays: Mapping[str, np.ndarray],
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Response:
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        body = tensors.encode(fields, "inputs", arrays, binary=arrays)
        return self._send(
            method,
            path,
            headers={**body.headers, **(headers or {})},
            content=b"".join(body.chunks),
        )

    def _call(self, method: str, path: str, body: object = None) -> Json:
        return json_of(self._send(method, path, content=None if body is None else dumps(body)))

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        """Return the response to a request, or raise the `pw.Error` that a failure stands for."""
        for _ in range(_RATE_RETRIES):
            try:
                return self._send_once(method, path, **request)
            except RateLimited as refusal:
                if refusal.retry_after > _LONGEST_RATE_WAIT_SECONDS:
                    raise
                time.sleep(refusal.retry_after)
        return self._send_once(method, path, **request)

    def _send_once(
        self, method: str, path: str, stream: bool = False, **request: Any
    ) -> httpx.Response:
        with self._reporting_transport():
            built = self._http.build_request(method, path, **request)
            response = self._http.send(built, stream=stream)
            if not response.is_success:
                response.read()
                raise self._refusal(response)
        return response

    def _download(
        self, path: str, query: Json, file: IO[bytes], progress: Callable[[int], object]
    ) -> httpx.Headers:
        """Write an answer's body to a file as it arrives, and return its headers."""
        response = self._send("GET", path, stream=True, params=query)
        with self._reporting_transport(), closing(response):
            for chunk in response.iter_bytes():
                progress(file.write(chunk))
            return response.headers

    @contextmanager
    def _reporting_transport(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            self._check_certificate(error)
            raise Error(f"no answer from {self.url}: {error or type(error).__name__}") from error

    def _refusal(self, response: httpx.Response) -> Error:
        try:
            refusal = error_in(response.json())
        except (AttributeError, KeyError, TypeError, ValueError):  # A proxy may have answered.
            return Error(f"{self.url} answered {response.status_code}: {response.text[:200]}")
        if isinstance(refusal, Overloaded):
            with suppress(KeyError, ValueError):
                refusal.retry_after = int(response.headers["retry-after"])
        return refusal

    def _check_certificate(self, error: httpx.TransportError) -> None:
        """Raise if a request failed because the server's certificate could not be verified."""
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise Error(
                f"the certificate of {self.url} failed verification: "
                f"{cause.verify_message.rstrip('.')}. A private CA needs ca_file or --ca-file"
            ) from error


def _tls_context(ca_file: str | PathLike[str] | None) -> ssl.SSLContext:
    """Return a context that trusts `ca_file`, or else SSL_CERT_FILE, SSL_CERT_DIR or public CAs."""
    try:
        if ca_file is None:
            return httpx.create_ssl_context()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(ca_file)
    except OSError as error:
        source = "SSL_CERT_FILE" if ca_file is None else f"the CA file {str(ca_file)!r}"
        raise InvalidParameter(f"cannot read certificates from {source}: {error}") from None
    return context


def quoted(name: str) -> str:
    # Dots are escaped too, or ".." would be resolved before the server could refuse it.
    return quote(name, safe="").replace(".", "%2E")


def path_of(collection: str, name: str) -> str:
    return f"/api/v1/{collection}/{quoted(name)}"


def json_of(response: httpx.Response) -> Json:
    return dict(response.json())


def without_none(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
