"""Reads an upload that holds only those parts of an ONNX file that the store lacks."""

import os
from typing import IO, Annotated

import numpy as np
from pydantic import Field

from packwell.errors import InvalidParameter, MissingParts, TooLarge
from packwell.formats.onnx.parts import MOST_TENSORS, file_size, span_count
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.operators import Source
from packwell.store.blobs import PendingBlobs
from packwell.wire.documents import Document, loads

MOST_PARTS = 1 << 16
_MOST_MANIFEST_BYTES = 128 * MOST_PARTS
_MOST_MANIFEST_VALUES = 2 * MOST_PARTS + 4
_MOST_SPANS = 2 * MOST_TENSORS  # initializers, and as many constants

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Manifest(Document):
    """All the file's parts, and those of them that follow, with their sizes."""

    parts: list[Digest] = Field(min_length=1, max_length=MOST_PARTS, fail_fast=True)
    sent: dict[Digest, Annotated[int, Field(ge=0)]]


def read_upload(blobs: PendingBlobs, upload: IO[bytes], max_bytes: int) -> OnnxFile:
    """Check every digest of an upload, and keep its parts. The file may have up to `max_bytes`."""
    manifest = _read_manifest(upload)
    for digest, nbytes in manifest.sent.items():
        if blobs.keep(Source.of(np.frombuffer(upload.read(nbytes), np.uint8))) != digest:
            raise InvalidParameter(f"the part sent as {digest} has another digest")
    unsent = set(manifest.parts) - manifest.sent.keys()
    if lacking := [digest for digest in unsent if not blobs.stored.has(digest)]:
        raise MissingParts(f"the server lacks {len(lacking)} parts, such as {min(lacking)}")
    file = OnnxFile(blobs, manifest.parts)
    if span_count(file.frame) > _MOST_SPANS:
        raise TooLarge(f"the model's frame lists more than {_MOST_SPANS:,} tensors")
    if file_size(file.frame) > max_bytes:
        raise TooLarge(f"the model is past the limit of {max_bytes} bytes (--max-model-bytes)")
    if len(file.part_sizes) + 1 != len(file.parts):
        raise InvalidParameter("the manifest lists another number of parts than its frame")
    return file


def _read_manifest(upload: IO[bytes]) -> Manifest:
    """Read the manifest from the start of an upload, and check that it accounts for the rest."""
    size = upload.seek(0, os.SEEK_END)
    upload.seek(0)
    length = int.from_bytes(upload.read(8), "little")
    if length > min(size, _MOST_MANIFEST_BYTES):
        raise InvalidParameter("the body does not start with the length of a manifest")
    text = upload.read(length)
    # Digests hold none of these marks, and each value that the parser would build needs one.
    if sum(map(text.count, b",[{")) > _MOST_MANIFEST_VALUES:
        raise TooLarge(f"the manifest lists more than {MOST_PARTS:,} parts")
    manifest = loads(text, Manifest)
    if (declared := 8 + length + sum(manifest.sent.values())) != size:
        raise InvalidParameter(f"the body has {size} bytes, and its manifest gives {declared}")
    if unlisted := manifest.sent.keys() - set(manifest.parts):
        raise InvalidParameter(f"the part {min(unlisted)} is sent, and is no part of the file")
    return manifest
