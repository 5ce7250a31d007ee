"""Reads the `packwell.json` of a model folder, which holds what `packwell push` has flags for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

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

    @classmethod
    def parse(cls, size: int, read: Callable[[], bytes]) -> "FolderOptions":
        """Read a `FILE` of this size."""
        if size > _MOST_BYTES:
            raise TooLarge(f"{FILE} is past the limit of {_MOST_BYTES} bytes")
        try:
            return loads(read(), cls)
        except InvalidParameter as error:
            known = ", ".join(cls.model_fields)
            raise InvalidParameter(f"{FILE}, which may hold {known}: {error}") from error

    def for_adapter(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that were `given` with a push, and those of these that were not."""
        stored = self.model_dump(exclude_unset=True)
        if self.base and given.get("base") not in (None, self.base):
            stored.pop("base_version", None)  # It is a version of another model.
        return {**stored, **given}

    def whole_model_precision(self) -> Precision | None:
        """Return the only option that a model may have if it is no adapter."""
        if given := self.model_fields_set - {"precision"}:
            raise InvalidParameter(
                f"{FILE} sets {min(given)}, which is only for an adapter. A whole model may have a "
                "precision, and its labels are in its config.json"
            )
        return self.precision


def places(folder: Path) -> list[str]:
    """Return where the options of a version's folder may be: in it, or else in its model's."""
    return [FILE, f"../{FILE}"] if folder.name.isdigit() else [FILE]


def read_options(folder: Path) -> FolderOptions:
    """Read a version's options. Those that its own file leaves out are its model's."""
    given: dict[str, object] = {}
    for path in (folder / place for place in reversed(places(folder))):
        if path.is_symlink() or path.exists():
            check_regular(path)
            own = FolderOptions.parse(path.stat().st_size, path.read_bytes)
            given |= own.model_dump(exclude_unset=True)
    return FolderOptions.model_validate(given)
