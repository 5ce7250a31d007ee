"""One text or picture as a graph takes it, and the joining of several into a run's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

PIXELS = "pixel_values"

_PIXELS_PER_TOKEN = 16 * 16  # as in a patch of ViT


@dataclass(eq=False, slots=True)
class Item:
    """Holds one item's `length` rows of each input: a row for each token, or one for a picture."""

    inputs: Mapping[str, np.ndarray]
    length: int
    tokens: int
    """What it counts as in the size of a run."""
    shape: tuple[int, ...] = ()
    """That of a picture. Only items of one shape can be joined."""

    @classmethod
    def of_picture(cls, pixels: np.ndarray) -> "Item":
        """Make the item of [channel, height, width]."""
        tokens = max(1, pixels[:1].size // _PIXELS_PER_TOKEN)
        return cls({PIXELS: pixels[None]}, 1, tokens, pixels.shape)


def joined(items: Sequence[Item], name: str) -> np.ndarray:
    """Return one of a graph's inputs for these items, which lie end to end."""
    if name == "offsets":
        return np.array([0, *accumulate(item.length for item in items)], np.int64)
    if name == "positions":
        return np.arange(max(item.length for item in items))
    return np.ascontiguousarray(np.concatenate([item.inputs[name] for item in items]))
