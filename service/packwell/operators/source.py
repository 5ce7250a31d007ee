"""Defines a lazy tensor with a content hash, so that a cache key needs no reading of weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from blake3 import blake3

from packwell_kernels.datatypes import Array


@dataclass(frozen=True)
class Source:
    """Holds a tensor's shape, type and digest. `load` reads its values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    digest: str
    load: Callable[[], Array] = field(compare=False, repr=False)

    @classmethod
    def of(cls, array: Array) -> "Source":
        """Hash an array. Stored files and cache keys rely on the digest: never change it."""
        plain = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        digest = blake3(f"{plain.dtype.name}[{','.join(map(str, plain.shape))}]".encode())
        digest.update(plain.reshape(-1).view(np.uint8).data)
        return cls(plain.shape, plain.dtype, digest.hexdigest(), lambda: plain)
