"""What an adapter adds to the layers of a graph, as arrays that are read only to be packed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from packwell.formats.peft.adapter import Lora
from packwell.graph.ir import FLOAT32
from packwell_kernels.gemm.adapter_table import TermShape

_INPUTS_AT_ONCE = 1024  # of a weight, while its norms are computed


class TermSource(NamedTuple):
    """One layer's term. `read` gives the arrays that its `shape` packs."""

    slot: int
    shape: TermShape
    read: Callable[[], Sequence[np.ndarray]]


def factors(lora: Lora, scale: np.ndarray) -> list[np.ndarray]:
    """Return a module's two factors as they are packed, with all scales in the second."""
    return [lora.down, np.multiply(lora.up.T, (lora.scaling * scale).astype(FLOAT32), order="C")]


def dora_scale(lora: Lora, weight: np.ndarray) -> np.ndarray:
    """Return what DoRA multiplies each output by, given the base's weight as [output, input]."""
    up, squares = np.float64(lora.scaling) * lora.up, np.zeros(len(weight))
    for start in range(0, weight.shape[1], _INPUTS_AT_ONCE):
        part = slice(start, start + _INPUTS_AT_ONCE)
        changed = weight[:, part] + np.einsum("or,ri->oi", up, lora.down[:, part])
        squares += np.square(changed).sum(1)
    with np.errstate(all="ignore"):
        return np.asarray(lora.magnitude / np.sqrt(squares), FLOAT32)
