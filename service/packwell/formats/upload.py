"""Makes the body of a model's upload. For a single ONNX file, the compiler is not loaded."""

from collections.abc import Collection, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np

from packwell.formats.onnx import parts as onnx_parts
from packwell.formats.parts import MEDIA_TYPE, digest_of
from packwell.wire.documents import dumps
from packwell.wire.tensors import Chunk

_MAX_WHOLE_BYTES = 1 << 16  # For a smaller file, asking which parts the server lacks saves nothing.

Body = tuple[list[Chunk], str]
"""The chunks of a request, and their media type."""


class Upload:
    """An ONNX file, a Hugging Face folder or an `hf://` source, ready to be sent."""

    def __init__(self, model: bytes | str | PathLike[str]) -> None:
        self._split = onnx_parts.split
        self._side_files: Mapping[str, bytes] = {}
        self._fields: dict[str, object] = {}
        if isinstance(model, str | PathLike) and (is_hub_source(model) or Path(model).is_dir()):
            from packwell.formats.contents import read_folder
            from packwell.formats.table import FORMATS

            format, content, self._side_files, repository = read_folder(model)
            self._content, self._split = memoryview(content), FORMATS[format].split
            self._fields = {"format": format, "repository": repository}
        else:
            self._content = _file_content(model)

    @property
    def is_small(self) -> bool:
        return not self._fields and len(self._content) <= _MAX_WHOLE_BYTES

    @property
    def parts(self) -> Mapping[str, np.ndarray]:
        """The file's parts and the side files, by their digests."""
        return self._cut[0]

    def body(self, missing: Collection[str]) -> Body:
        """Return an upload of only these parts, unless the plain file is shorter."""
        parts, listed = self._cut
        sent = {digest: part.data for digest, part in parts.items() if digest in missing}
        manifest = dumps(listed | {"sent": {digest: len(part) for digest, part in sent.items()}})
        chunks: list[Chunk] = [len(manifest).to_bytes(8, "little"), manifest, *sent.values()]
        if self._fields or sum(map(len, chunks)) < len(self._content):
            return chunks, MEDIA_TYPE
        return self.whole_body()

    def whole_body(self) -> Body:
        """Return an upload that relies on nothing in the server's store."""
        if self._fields:
            return self.body(self.parts)
        return [self._content], "application/octet-stream"

    @cached_property
    def _cut(self) -> tuple[dict[str, np.ndarray], dict[str, object]]:
        """All parts by their digests, and the manifest that lists them."""
        parts: dict[str, np.ndarray] = {}

        def add(part: np.ndarray) -> str:
            parts[digest := digest_of(part)] = part
            return digest

        manifest = self._fields | {"parts": list(map(add, self._split(self._content)))}
        if files := self._side_files.items():
            manifest["side_files"] = {n: add(np.frombuffer(own, np.uint8)) for n, own in files}
        return parts, manifest


def is_hub_source(source: object) -> bool:
    return isinstance(source, str) and source.startswith("hf:")


def _file_content(model: bytes | str | PathLike[str]) -> memoryview:
    """Return a view of a model's bytes. A file is only mapped, unless it has external data."""
    if not isinstance(model, str | PathLike):
        return memoryview(model)
    if not Path(model).stat().st_size:  # An empty file cannot be mapped.
        return memoryview(b"")
    content = np.memmap(Path(model), mode="r").data
    if not onnx_parts.external_files(content):
        return content
    from packwell.formats.onnx.reader import inline_external_data  # It loads the compiler.

    return memoryview(inline_external_data(model))
