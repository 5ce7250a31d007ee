"""The answers of an encoder or a client, and whether a call gets one answer or a list."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from PIL import Image


@dataclass(frozen=True, eq=False)
class Embeddings(NDArrayOperatorsMixin):
    """Holds vectors and what they cost, and stands in for the array of them, as in `a @ b.T`."""

    vectors: np.ndarray
    """These are f32, as [input, width], or as [width] if the input was not in a list."""
    tokens: tuple[int, ...]
    """Counts the tokens that the model read of each input. A picture has none."""
    truncated: tuple[bool, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.vectors, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __len__(self) -> int:
        return len(self.vectors)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.vectors)

    def __getitem__(self, index: Any) -> Any:
        return self.vectors[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.vectors, name)


def _plain(value: Any) -> Any:
    return value.vectors if isinstance(value, Embeddings) else value


@dataclass(frozen=True)
class Classification:
    """Gives the likeliest label of a text or a picture, and `probs` in the order of `labels`."""

    label: str
    labels: tuple[str, ...]
    probs: tuple[float, ...]
    tokens: int
    truncated: bool


@dataclass(frozen=True)
class Entity:
    """Labels the characters `text[start:end]`. The score is the mean over their tokens."""

    label: str
    score: float
    start: int
    end: int


@dataclass(frozen=True)
class Tagging:
    """Lists the entities of a text, from its start to its end."""

    entities: tuple[Entity, ...]
    tokens: int
    truncated: bool


@dataclass(frozen=True)
class Rank:
    """Scores the document at `index`."""

    index: int
    score: float
    truncated: bool


@dataclass(frozen=True)
class Ranking:
    """Lists ranks, best first, and may be iterated and indexed as that list."""

    ranks: tuple[Rank, ...]
    tokens: int
    """Counts the tokens of every pair, those that `top_n` leaves out too."""

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[Rank]:
        return iter(self.ranks)

    def __getitem__(self, index: Any) -> Any:
        return self.ranks[index]


def is_single(inputs: object) -> bool:
    """Say whether this is one input, and not a list of them."""
    whole = (str, bytes, bytearray, memoryview, Mapping, Image.Image)
    return isinstance(inputs, whole) or not isinstance(inputs, Iterable)
