"""Tensors known by their content, so that a cache hit never has to read them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from blake3 import blake3

from packwell_kernels.datatypes import Array


@dataclass(frozen=True)
class Source:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    digest: str
    load: Callable[[], Array] = field(compare=False, repr=False)

    @classmethod
    def of(cls, array: Array) -> "Source":
        """The digest names stored files and is part of every cache key: it must never change."""
        plain = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        digest = blake3(f"{plain.dtype.name}[{','.join(map(str, plain.shape))}]".encode())
        digest.update(plain.reshape(-1).view(np.uint8).data)
        return cls(plain.shape, plain.dtype, digest.hexdigest(), lambda: plain)
