"""The path and query parameters that several routes take."""

from typing import Annotated

from fastapi import Path, Query
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from packwell.errors import InvalidParameter
from packwell.store.records import NAME_PATTERN
from packwell.wire.documents import explain


def _digits(text: object) -> object:
    # pydantic alone would also take "1.0", "+1" and "1_0".
    if isinstance(text, str) and not (text.isascii() and text.isdigit()):
        raise ValueError("it must be a positive integer")
    return text


# The store checks names, with a clearer message than a pattern's.
NAME_RULE = {"pattern": f"^{NAME_PATTERN}$"}
DIGITS = BeforeValidator(_digits)

Name = Annotated[str, Path(json_schema_extra=NAME_RULE)]
Version = Annotated[int, Field(ge=1, lt=10**18), DIGITS]

_VERSIONS = TypeAdapter(dict[str, Version])


def parse_version(text: str | None) -> int | None:
    """A `Version` for a raw route, whose parameters FastAPI does not read."""
    try:
        return None if text is None else _VERSIONS.validate_python({"version": text})["version"]
    except ValidationError as error:
        raise InvalidParameter(explain(error.errors())) from None


def run_options(
    adjustment: Annotated[str, Query(description="A deconvolution's option: `n` or `h,w`.")] = "",
    output_size: Annotated[str, Query(description="A resize's option: `n` or `h,w`.")] = "",
    output: Annotated[str, Query(description="The output of a .npy answer, among several.")] = "",
) -> None:
    """Describes the query of the inference routes."""
