"""Declares the path and query parameters that several routes take, and helps with paging."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Annotated, Literal

from fastapi import Path, Query
from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from packwell.store import NAME_PATTERN


def _digits(text: object) -> object:
    # pydantic alone would also take "1.0", "+1" and "1_0".
    if isinstance(text, str) and not (text.isascii() and text.isdigit()):
        raise ValueError("it must be a positive integer")
    return text


def _one_rule(given: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(given)
    except ValidationError:  # It has an error for each member of the union, named by its type.
        raise ValueError("it must be a positive integer below 10^18, 'next' or 'auto'") from None


# The store checks names, with a clearer message than a pattern's.
NAME_RULE = {"pattern": f"^{NAME_PATTERN}$"}
DIGITS = BeforeValidator(_digits)

Name = Annotated[str, Path(json_schema_extra=NAME_RULE)]
Version = Annotated[int, Field(ge=1, lt=10**18), DIGITS]

NewVersion = Annotated[Version | Literal["next", "auto"], WrapValidator(_one_rule)]
Keep = Annotated[
    Version | None, Query(description="Delete all versions but the default and so many highest.")
]
Limit = Annotated[
    Annotated[int, Field(ge=1, le=10000), DIGITS] | None,
    Query(description="Names on a page. By default, all."),
]
After = Annotated[str, Query(description="The `next` of the page before.")]


def only_creates(headers: Mapping[str, str]) -> bool:
    """Return whether a request has `If-None-Match: *`, and so must replace nothing.

    Nothing here has an entity tag, so any other value of that header always holds.
    """
    return headers.get("if-none-match", "").strip() == "*"


def one_more(limit: int | None) -> int | None:
    """Return how many names to fetch for a page, so that `next_page` can tell if more follow."""
    return None if limit is None else limit + 1


def next_page(names: Iterable[str], limit: int | None) -> dict[str, str | None]:
    """Return the `next` field of a page, given its names and one more if one follows.

    A list that was asked for without a limit has no such field.
    """
    if limit is None:
        return {}
    last_and_next = list(islice(names, limit - 1, limit + 1))
    return {"next": last_and_next[0] if len(last_and_next) == 2 else None}


def run_options(
    adjustment: Annotated[str, Query(description="A deconvolution's option: `n` or `h,w`.")] = "",
    output_size: Annotated[str, Query(description="A resize's option: `n` or `h,w`.")] = "",
    output: Annotated[str, Query(description="The output of a .npy answer, among several.")] = "",
) -> None:
    """Declare the query of the inference routes for the OpenAPI document."""
