"""Bounds what one call may ask for."""

import reprlib
import sys
from dataclasses import dataclass, fields
from numbers import Integral

from packwell.errors import InvalidParameter


@dataclass(frozen=True)
class Limits:
    """Holds the limits of a call. Each is checked before any model runs."""

    max_inputs: int = 2048  # as OpenAI's route for embeddings
    max_characters: int = 1 << 24
    max_pixels: int = 1 << 26  # A 50-megapixel photograph fits.
    max_run_tokens: int = 4096
    """A longer list is cut into several runs, which bounds the memory of their activations."""
    max_input_tokens: int = sys.maxsize
    """Bounds the tokens of all texts together, and so how long a call holds a server's thread."""

    def __post_init__(self) -> None:
        for field in fields(self):
            check_count(field.name, getattr(self, field.name))


def check_count(name: str, value: object) -> None:
    """Refuse an argument that is not a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InvalidParameter(f"{name} is {reprlib.repr(value)}, and must be a positive integer")
