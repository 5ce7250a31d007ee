"""Gives a model's layers and tables the narrower weights that a `precision` asks for."""

from typing import Literal, TypeAlias, cast, get_args

from packwell.operators.parameters import invalid_value

Precision: TypeAlias = Literal["int8", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def checked_precision(value: object) -> Precision | None:
    """Return a precision as a user gave it. None leaves the weights as their file has them."""
    if value is not None and not (isinstance(value, str) and value in PRECISIONS):
        raise invalid_value("precision", value, "'int8' or 'bf16', or left out")
    return cast(Precision | None, value)
