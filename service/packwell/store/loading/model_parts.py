"""A model's ONNX file as its parts: those that came with a request, and those in the blob store."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Annotated, Any

import numpy as np
from blake3 import blake3
from pydantic import Field

from packwell.errors import InvalidParameter, MissingParts, TooLarge
from packwell.formats.onnx import parts as onnx_parts
from packwell.operators import Source
from packwell.store.blobs import BlobStore
from packwell.wire import protobuf
from packwell.wire.documents import Document, loads

MOST_PARTS = 1 << 16
_MOST_MANIFEST_BYTES = 128 * MOST_PARTS
_MOST_MANIFEST_VALUES = 2 * MOST_PARTS + 4
_MOST_HOLES = 2 * onnx_parts.MOST_TENSORS  # initializers, and as many constants

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Manifest(Document):
    """All the file's parts, and those of them that follow, with their sizes."""

    parts: list[Digest] = Field(min_length=1, max_length=MOST_PARTS, fail_fast=True)
    sent: dict[Digest, Annotated[int, Field(ge=0)]]


@dataclass(frozen=True)
class ModelParts:
    blobs: BlobStore
    digests: Sequence[str]  # the frame's first
    given: Mapping[str, Source] = field(default_factory=dict)
    content: bytes | None = None

    @classmethod
    def of(cls, blobs: BlobStore, content: bytes, limited: bool = True) -> "ModelParts":
        """Cut a file into its parts. Unless `limited`, it may hold any number of nodes."""
        sources = list(map(Source.of, onnx_parts.split(content, limited)))
        return cls(
            blobs, [each.digest for each in sources], {s.digest: s for s in sources}, content
        )

    @classmethod
    def stored(cls, blobs: BlobStore, definition: Mapping[str, Any]) -> "ModelParts":
        if "parts" in definition:
            return cls(blobs, definition["parts"])
        # Older releases kept a skeleton, and its large tensors by their offsets in that.
        skeleton, pieces, position = blobs.load(definition["skeleton"]), list[memoryview](), 0
        for offset, digest in definition["pieces"]:
            pieces += skeleton[position:offset].data, blobs.load(digest).data
            position = offset
        return cls.of(blobs, protobuf.joined([*pieces, skeleton[position:].data]), limited=False)

    @classmethod
    def received(cls, blobs: BlobStore, upload: IO[bytes], max_bytes: int) -> "ModelParts":
        """Read an upload of parts, and check every digest. The file may have up to `max_bytes`."""
        size, _ = upload.seek(0, 2), upload.seek(0)
        if (length := int.from_bytes(upload.read(8), "little")) > min(size, _MOST_MANIFEST_BYTES):
            raise InvalidParameter("the body does not start with the length of a manifest")
        manifest, given = _read_manifest(upload.read(length)), {}
        if (declared := 8 + length + sum(manifest.sent.values())) != size:
            raise InvalidParameter(f"the body has {size} bytes, and its manifest gives {declared}")
        if unlisted := manifest.sent.keys() - set(manifest.parts):
            raise InvalidParameter(f"the part {min(unlisted)} is sent, and is no part of the file")
        for digest, nbytes in manifest.sent.items():
            given[digest] = Source.of(np.frombuffer(upload.read(nbytes), np.uint8))
            if given[digest].digest != digest:
                raise InvalidParameter(f"the part sent as {digest} has another digest")
        if lacking := [each for each in set(manifest.parts) - given.keys() if not blobs.has(each)]:
            raise MissingParts(f"the server lacks {len(lacking)} parts, such as {min(lacking)}")
        parts = cls(blobs, manifest.parts, given)
        if onnx_parts.hole_count(parts.frame) > _MOST_HOLES:
            raise TooLarge(f"the model's frame lists more than {_MOST_HOLES:,} tensors")
        if onnx_parts.file_size(parts.frame) > max_bytes:
            raise TooLarge(f"the model is past the limit of {max_bytes} bytes (--max-model-bytes)")
        if len(parts.sizes) + 1 != len(parts.digests):
            raise InvalidParameter("the manifest lists another number of parts than its frame")
        return parts

    @cached_property
    def digest(self) -> str:
        """Hash the file if it is in memory, or else its parts' digests, to avoid reading them."""
        return blake3(
            " ".join(self.digests).encode() if self.content is None else self.content
        ).hexdigest()

    @cached_property
    def frame(self) -> np.ndarray:
        return self._read(self.digests[0])

    @cached_property
    def holes(self) -> dict[int, onnx_parts.Hole]:
        """The frame's holes, by their offsets in the file."""
        return {hole.offset: hole for hole in onnx_parts.holes_of(self.frame)}

    @cached_property
    def sizes(self) -> list[int]:
        return onnx_parts.part_sizes(list(self.holes.values()))

    def part(self, number: int) -> np.ndarray:
        if len(found := self._read(self.digests[number])) != self.sizes[number - 1]:
            raise InvalidParameter("the parts do not have the sizes that their frame gives")
        return found

    def tensor(self, offset: int) -> np.ndarray:
        return self.holes[offset].within(self.part(self.holes[offset].part))

    def whole(self) -> bytes:
        if self.content is not None:
            return self.content
        return onnx_parts.join([self.frame, *map(self.part, range(1, len(self.digests)))])

    def _read(self, digest: str) -> np.ndarray:
        if digest in self.given:
            return self.given[digest].load()
        if digest not in self._repeated:
            return self.blobs.load(digest)
        if (part := self._repeated[digest]) is None:
            part = self._repeated[digest] = self.blobs.load(digest)
        return part

    @cached_property
    def _repeated(self) -> dict[str, np.ndarray | None]:
        """The parts that the file holds more than once, so that each is read only once."""
        return {digest: None for digest, count in Counter(self.digests).items() if count > 1}


def _read_manifest(text: bytes) -> Manifest:
    # Digests hold none of these marks, and each value that the parser would build needs one.
    if sum(map(text.count, b",[{")) > _MOST_MANIFEST_VALUES:
        raise TooLarge(f"the manifest lists more than {MOST_PARTS:,} parts")
    return loads(text, Manifest)
