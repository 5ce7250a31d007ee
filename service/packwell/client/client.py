"""The client's calls on operators, models and caches."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import httpx
import numpy as np

from packwell.client.connection import Json, json_of, path_of, quoted, without_none
from packwell.client.keys import KeyCalls
from packwell.client.tasks import TaskCalls
from packwell.client.versions import VersionCalls
from packwell.errors import InvalidParameter, MissingParts, TooLarge
from packwell.formats.peft.beside import read_beside
from packwell.formats.peft.files import FILES, module_names, read_adapter
from packwell.formats.upload import Upload
from packwell.wire.tensors import Chunk

_UPLOAD_CHUNK_BYTES = 1 << 20


class Client(TaskCalls, VersionCalls, KeyCalls):
    """A connection to a packwell server, which threads may share.

    A refusal raises the same `pw.Error` as the library would. Descriptions are the server's JSON.
    """

    def ready(self) -> bool:
        """Return whether the server can be reached, and has finished starting."""
        try:
            return self._http.get("/v2/health/ready").is_success
        except httpx.TransportError as error:
            self._check_certificate(error)
            return False

    def metrics(self) -> str:
        """Return the server's metrics in Prometheus's text format."""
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
        arrays = without_none(weights=weights, bias=bias)
        fields = {"type": type, "cache": cache, "parameters": parameters}
        return json_of(self._send_tensors("PUT", path_of("operators", name), fields, arrays))

    def setup(self, name: str, shape: Sequence[int], **options: object) -> Json:
        """Check an input shape and build its plan. Return the `outputs` and the kernel `path`."""
        inputs = [self.operator(name)["inputs"][0] | {"shape": shape}]
        body = {"inputs": inputs, "parameters": options}
        return self._call("POST", f"{path_of('operators', name)}/setup", body)

    def run(
        self, name: str, input: np.ndarray, index: np.ndarray | None = None, **options: object
    ) -> Any:
        """Run an operator. Return its output array, or a tuple where it has several."""
        arrays = without_none(input=input, index=index)
        outputs = self._infer(name, f"{path_of('operators', name)}/run", arrays, options)
        return outputs["output"] if len(outputs) == 1 else tuple(outputs.values())

    def operator(self, name: str) -> Json:
        """Return an operator's description."""
        return self._call("GET", path_of("operators", name))

    def operators(self) -> list[Json]:
        """Return the description of every operator."""
        return list(self._call("GET", "/api/v1/operators")["operators"])

    def delete_operator(self, name: str) -> None:
        """Delete an operator."""
        self._send("DELETE", path_of("operators", name))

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
        precision: str | None = None,
        keep: int | None = None,
    ) -> Json:
        """Upload an ONNX file, a Hugging Face folder or `hf://ORG/NAME`, and describe it.

        It becomes the next version, unless the highest is the same or a `version` is named. With
        `keep`, only the default and so many of the highest versions stay.

        Only the parts that the server lacks are sent. `progress` gets the size of each chunk that
        is sent, and the description's `bytes_sent` is their sum. `precision` is "int8" or "bf16".
        """
        bytes_sent = 0

        def upload(pieces: Sequence[Chunk], media_type: str) -> Json:
            nonlocal bytes_sent
            size = sum(map(len, pieces))
            bytes_sent += size
            headers = {"content-length": str(size), "content-type": media_type}
            response = self._send(
                "PUT",
                path_of("models", name),
                params=without_none(
                    cache=cache,
                    version=_new_version(version, create_only),
                    precision=precision,
                    keep=keep,
                ),
                headers=headers | _preconditions(create_only),
                content=_Chunks(pieces, progress),
            )
            return json_of(response) | {"bytes_sent": bytes_sent}

        files = Upload(model)
        if (missing := self._missing_parts(files)) is not None:
            # A part that the server had may be damaged, or deleted since we asked.
            with suppress(MissingParts):
                return upload(*files.body(missing))
        return upload(*files.whole_body())

    def push_adapter(
        self,
        name: str,
        folder: str | PathLike[str],
        *,
        base: str | None = None,
        base_version: int | None = None,
        ignore_modules: Collection[str] = (),
        labels: Sequence[str] | None = None,
        problem_type: str | None = None,
        allow_other_base: bool = False,
        precision: str | None = None,
        version: int | Literal["next"] | None = None,
        cache: str | None = None,
        create_only: bool = False,
        keep: int | None = None,
    ) -> Json:
        """Upload a LoRA adapter as PEFT saved it, as `push_model` does a model.

        The server must have the base model, and that must have every module that the adapter
        changes, except the `ignore_modules`. PEFT saves no `labels` and no `problem_type`, so they
        come from here, or from a config.json beside the adapter. It has its base's `precision`,
        and is refused if another is given.
        """
        ignored = ",".join(module_names(ignore_modules)) or None
        files = dict(zip(FILES, read_adapter(Path(folder)), strict=True))
        files |= read_beside(Path(folder), labels, problem_type)
        response = self._send(
            "PUT",
            path_of("models", name),
            params=without_none(
                base=base,
                base_version=base_version,
                ignore_modules=ignored,
                allow_other_base=allow_other_base or None,
                precision=precision,
                cache=cache,
                version=_new_version(version, create_only),
                keep=keep,
            ),
            headers=_preconditions(create_only),
            files={file: (file, content) for file, content in files.items()},
        )
        return json_of(response) | {"bytes_sent": int(response.request.headers["content-length"])}

    def infer(
        self,
        name: str,
        inputs: Mapping[str, np.ndarray] | np.ndarray,
        *,
        version: int | None = None,
        outputs: Sequence[str] = (),
        **options: object,
    ) -> dict[str, np.ndarray]:
        """Run a model or an operator, and return its outputs by name, or only those in `outputs`.

        `inputs` holds arrays by name. A bare array is the first input, and costs a second request.
        """
        path = f"/v2/models/{quoted(name)}"
        if version is not None:
            path += f"/versions/{version}"
        if not isinstance(inputs, Mapping):
            # The metadata would not do: for a model named "stats", its path is another route's.
            inputs = {self._call("GET", f"{path}/config")["input"][0]["name"]: inputs}
        return self._infer(name, f"{path}/infer", inputs, options, outputs)

    def model(self, name: str, version: int | None = None) -> Json:
        """Return the description of a model's `version`, or of its default."""
        return json_of(
            self._send("GET", path_of("models", name), params=without_none(version=version))
        )

    def models(self) -> list[Json]:
        """Return the description of every model, at its default version."""
        return list(self._call("GET", "/api/v1/models")["models"])

    def delete_model(
        self, name: str, version: int | None = None, *, keep: int | None = None
    ) -> None:
        """Delete a model, or one `version`, or all but the default and the `keep` highest."""
        self._send(
            "DELETE", path_of("models", name), params=without_none(version=version, keep=keep)
        )

    def load(self, name: str, *, ignore_modules: Collection[str] | None = None) -> None:
        """Serve a name again. With `ignore_modules`, its adapters ignore those from now on."""
        path = f"/v2/repository/models/{quoted(name)}/load"
        if ignore_modules is None:
            self._send("POST", path)
        else:
            ignored = ",".join(module_names(ignore_modules))
            self._send("POST", path, json={"parameters": {"ignore_modules": ignored}})

    def unload(self, name: str) -> None:
        """Stop serving a model or an operator, and keep its registration."""
        self._send("POST", f"/v2/repository/models/{quoted(name)}/unload")

    # Caches

    def create_cache(self, name: str, max_bytes: int | None = None) -> Json:
        """Create a weights cache, or set the size limit of one that exists."""
        return self._call("PUT", path_of("caches", name), {"max_bytes": max_bytes})

    def cache(self, name: str = "default") -> Json:
        """Return a cache's state and counters."""
        return self._call("GET", path_of("caches", name))

    def caches(self) -> list[Json]:
        """Return the state and counters of every cache."""
        return list(self._call("GET", "/api/v1/caches")["caches"])

    def entries(self, cache: str = "default") -> Iterator[Json]:
        """Yield each entry of a cache with its key, size and users, fetching a page at a time."""
        path = f"{path_of('caches', cache)}/entries"
        after = ""
        while after is not None:
            page = json_of(self._send("GET", path, params={"after": after}))
            yield from page["entries"]
            after = page["next"]

    def finalize(self, kind: str, cache: str = "default") -> Json:
        """Make a cache refuse new weights ("soft") or all weights ("hard"). It cannot be undone."""
        return self._call("POST", f"{path_of('caches', cache)}/finalize", {"kind": kind})

    def prune(self, cache: str = "default") -> Json:
        """Remove the entries that nothing uses, and return the cache's state and counters."""
        return self._call("POST", f"{path_of('caches', cache)}/prune")

    def delete_cache(self, name: str) -> None:
        """Delete a cache in which nothing is registered."""
        self._send("DELETE", path_of("caches", name))

    def _missing_parts(self, files: Upload) -> Collection[str] | None:
        """Return the parts that the server lacks, or None to send all without asking."""
        if files.is_small:
            return None
        query = {"parts": list(files.parts)}
        try:
            return set(self._call("POST", "/api/v1/parts/missing", query)["missing"])
        except (InvalidParameter, TooLarge):
            return None  # The list is past a limit, but the file may not be.


def _new_version(version: int | str | None, create_only: bool) -> int | str | None:
    """Return the version of a push. One that only creates is for a name that is new."""
    return "auto" if version is None and not create_only else version


def _preconditions(create_only: bool) -> dict[str, str]:
    return {"if-none-match": "*"} if create_only else {}


@dataclass
class _Chunks:
    """Yields the pieces in chunks, each time that they are sent, and reports each chunk's size."""

    pieces: Sequence[Chunk]
    progress: Callable[[int], object] | None

    def __iter__(self) -> Iterator[bytes]:
        for piece in self.pieces:
            for start in range(0, len(piece), _UPLOAD_CHUNK_BYTES):
                chunk = bytes(piece[start : start + _UPLOAD_CHUNK_BYTES])
                yield chunk
                if self.progress:
                    self.progress(len(chunk))
