"""Reads an upload that holds only those parts of a model's files that the store lacks."""

import os
from collections.abc import Callable
from typing import IO, Annotated, Literal

from pydantic import Field

from packwell.errors import InvalidParameter, MissingParts, TooLarge
from packwell.formats.onnx.parts import MOST_TENSORS
from packwell.formats.parts import file_size, span_count
from packwell.store.blobs import BlobStore, DamagedSource, PendingBlobs
from packwell.store.loading.definitions import ModelSource
from packwell.store.loading.sources import OpenSource
from packwell.wire.documents import Document, loads

MOST_PARTS = 1 << 16
_MOST_MANIFEST_BYTES = 128 * MOST_PARTS
MOST_SIDE_FILES = 64
_MOST_MANIFEST_VALUES = 2 * (MOST_PARTS + MOST_SIDE_FILES) + 8
_MOST_SPANS = 2 * MOST_TENSORS  # initializers, and as many constants

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_Name = Annotated[str, Field(max_length=256)]


class Manifest(Document):
    """All the file's parts, and those of them that follow, with their sizes."""

    parts: list[Digest] = Field(min_length=1, max_length=MOST_PARTS, fail_fast=True)
    sent: dict[Digest, Annotated[int, Field(ge=0)]]
    format: Literal["onnx", "huggingface"] = "onnx"
    side_files: dict[_Name, Digest] = Field({}, max_length=MOST_SIDE_FILES)
    repository: _Name = ""

    @property
    def digests(self) -> set[str]:
        return {*self.parts, *self.side_files.values()}


def read_upload(
    stored: BlobStore, upload: IO[bytes], max_bytes: int, lacking: Callable[[set[str]], set[str]]
) -> OpenSource:
    """Check every digest of an upload, and keep its parts. The file may have up to `max_bytes`.

    `lacking` returns the parts that are not stored, or not known to the sender.
    """
    manifest, blobs = _read_manifest(upload), PendingBlobs(stored)
    for digest, nbytes in manifest.sent.items():
        if blobs.keep_bytes(upload.read(nbytes)) != digest:
            raise InvalidParameter(f"the part sent as {digest} has another digest")
    unsent = manifest.digests - manifest.sent.keys()
    if missing := lacking(unsent):
        raise MissingParts(f"the server lacks {len(missing)} parts, such as {min(missing)}")
    try:
        blobs.fetch_absent(unsent)
    except DamagedSource as error:
        raise MissingParts(f"send the whole file: {error}") from error
    parts, side_files = tuple(manifest.parts), manifest.side_files
    source = ModelSource(manifest.format, parts, side_files, None, manifest.repository)
    opened = OpenSource.of(source, blobs)
    file = opened.files
    if span_count(file.frame) > _MOST_SPANS:
        raise TooLarge(f"the model's frame lists more than {_MOST_SPANS:,} tensors")
    if file_size(file.frame) > max_bytes:
        raise TooLarge(f"the model is past the limit of {max_bytes} bytes (--max-model-bytes)")
    if len(file.part_sizes) + 1 != len(file.parts):
        raise InvalidParameter("the manifest lists another number of parts than its frame")
    return opened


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
    if unlisted := manifest.sent.keys() - manifest.digests:
        raise InvalidParameter(f"the part {min(unlisted)} is sent, and is no part of the file")
    return manifest
