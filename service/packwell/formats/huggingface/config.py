"""Reads a folder's files of settings into typed records, and names a setting that is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from packwell.errors import UnsupportedParameter
from packwell.formats.huggingface.network import ACTIVATIONS
from packwell.wire.documents import brief


def _check_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"it must be one of {', '.join(ACTIVATIONS)}")
    return name


Size = Annotated[int, Field(gt=0, lt=1 << 24)]
Epsilon = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Activation = Annotated[str, AfterValidator(_check_activation)]


Record = TypeVar("Record", bound=BaseModel)


def read_settings(record: type[Record], settings: Mapping[str, Any], file: str) -> Record:
    """Make a record of the settings that a `file` holds, or refuse the first that does not fit."""
    try:
        return record.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        rule = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if first["type"] == "missing" and len(first["loc"]) == 1:
            message = f"{file} lacks the setting {first['loc'][0]}"
        elif first["type"] == "extra_forbidden":
            message = f"{file} sets {first['loc'][0]!r:.80}, which is not supported"
        elif first["loc"]:
            name = str(first["loc"][0])
            message = f"{file} sets {name} to {brief(settings.get(name, first['input']))}: {rule}"
        else:
            message = f"{file}: {rule}"
        raise UnsupportedParameter(message) from None


class Config(BaseModel):
    """The settings that change a result, with the names and the defaults of their own library.

    A field whose type is one literal refuses every other value. Settings without a field are those
    that change nothing here, such as dropout.
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    @classmethod
    def read(cls, settings: Mapping[str, Any], file: str) -> Self:
        """Check the settings that a `file` holds."""
        return read_settings(cls, settings, file)
