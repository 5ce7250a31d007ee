"""Reads the `packwell.json` of a model folder, which holds what `packwell push` has flags for."""

from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, Field

from packwell.errors import InvalidParameter, TooLarge
from packwell.models.precision import Precision
from packwell.store.records import MAX_VERSION
from packwell.store.repository.model_folders import check_regular
from packwell.wire.documents import Document, loads

FILE = "packwell.json"

_MOST_BYTES = 1 << 20


class FolderOptions(Document):
    """A model's precision, and an adapter's base, modules to ignore, and what its head means."""

    precision: Precision | None = None
    base: str | None = None
    base_version: Annotated[int, Field(ge=1, le=MAX_VERSION)] | None = None
    ignore_modules: list[str] | str = Field(
        default=[], validation_alias=AliasChoices("ignore_modules", "ignore_module")
    )
    labels: list[str] | None = None
    problem_type: str | None = None
    allow_other_base: bool = False


def places(folder: Path) -> list[str]:
    """Return where the options of a version's folder may be: in it, or else in its model's."""
    return [FILE, f"../{FILE}"] if folder.name.isdigit() else [FILE]


def read_options(folder: Path) -> FolderOptions:
    """Read a version's options. Those that its own file leaves out are its model's."""
    given: dict[str, object] = {}
    for path in (folder / place for place in reversed(places(folder))):
        if path.is_symlink() or path.exists():
            given |= _read(path).model_dump(exclude_unset=True)
    return FolderOptions.model_validate(given)


def whole_model_precision(folder: Path) -> Precision | None:
    """Read the options of a model that is no adapter, and return the only one that it may have."""
    options = read_options(folder)
    if given := options.model_fields_set - {"precision"}:
        raise InvalidParameter(
            f"{FILE} sets {min(given)}, which is only for an adapter. A whole model may have a "
            "precision, and its labels are in its config.json"
        )
    return options.precision


def _read(path: Path) -> FolderOptions:
    check_regular(path)
    if path.stat().st_size > _MOST_BYTES:
        raise TooLarge(f"{FILE} is past the limit of {_MOST_BYTES} bytes")
    try:
        return loads(path.read_bytes(), FolderOptions)
    except InvalidParameter as error:
        known = ", ".join(FolderOptions.model_fields)
        raise InvalidParameter(f"{FILE}, which may hold {known}: {error}") from error
