"""Checks a folder's settings against a record of their types."""

import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from packwell.errors import InvalidParameter, UnsupportedParameter

Record = TypeVar("Record", bound=BaseModel)


def parse_settings(record: type[Record], settings: Mapping[str, Any], file: str) -> Record:
    """Make a record of the settings of `file`, in which null stands for the default."""
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        return record.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = problem["loc"][0]
        setting = f"{file} sets {reprlib.repr(name)} to {reprlib.repr(given.get(str(name)))}"
        if problem["type"] in ("extra_forbidden", "literal_error"):
            raise UnsupportedParameter(f"{setting}, which is not supported") from error
        raise InvalidParameter(f"{setting}: {problem['msg'].lower()}") from error
