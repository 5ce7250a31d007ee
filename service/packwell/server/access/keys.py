"""Describes a tenant's key to those who may know its rights."""

from typing import cast

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.store import Key


class DescribedKey(TypedDict):
    name: str
    models: list[str]
    push: bool
    bases: list[str]
    requests_per_second: float | None
    max_bytes: int | None
    expires: str | None


def describe(key: Key) -> DescribedKey:
    """Return a key's name and rights, and nothing of its token."""
    return cast(DescribedKey, {"name": key.name, **key.rights.model_dump(mode="json")})
