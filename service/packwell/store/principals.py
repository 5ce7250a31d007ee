"""Says who makes a request, and which names they have. All checks of a name's owner are here."""

import fnmatch
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from packwell.errors import Forbidden, NotFound, Unauthorized
from packwell.wire.documents import Document

_MOST_PATTERNS = 1024
_PATTERN = re.compile(r"[A-Za-z0-9*_-][A-Za-z0-9*._-]{0,127}")


def _checked_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise ValueError("it must be one name without a version, in which * stands for any text")
    return text


def _in_utc(given: object) -> datetime:
    try:  # pydantic would read 20270101 as seconds since 1970.
        moment = datetime.fromisoformat(str(given))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (OverflowError, ValueError):
        raise ValueError("it must be a date or a time in ISO 8601, such as 2027-01-31") from None


Moment = Annotated[datetime, Field(strict=False), BeforeValidator(_in_utc)]
"""A date or a time in ISO 8601. Without an offset it is in UTC."""
_Patterns = Annotated[
    list[Annotated[str, AfterValidator(_checked_pattern)]], Field(max_length=_MOST_PATTERNS)
]


class KeyRights(Document):
    """What a key may do."""

    model_config = ConfigDict(frozen=True, json_schema_extra={"examples": [{"models": ["acme.*"]}]})

    models: _Patterns = Field(description="Its own names, in which `*` stands for any text.")
    push: bool = Field(False, description="Whether it may change and pull those.")
    bases: _Patterns = Field([], description="Names that it may only call and build on.")
    requests_per_second: float | None = Field(None, ge=1e-6, le=1e9)
    max_bytes: int | None = Field(None, ge=0, lt=1 << 63, description="Of what it stores.")
    expires: Moment | None = None


@dataclass(slots=True)
class Principal:
    """The sender of a request. This base class has every name, and a `Key` only some.

    The `name` of one that is no key starts with a dot, as no key's can.
    """

    name: str

    @property
    def patterns(self) -> Sequence[str] | None:
        """The patterns of the names that exist for it, or None if all do."""
        return None

    def sees(self, name: str) -> bool:
        """Return whether a name exists for it."""
        return True

    def owns(self, name: str) -> bool:
        """Return whether a name is its own, and not merely one that it may call."""
        return True

    def check_sees(self, name: str, kind: str | None = None) -> None:
        """Raise for a name that it does not see, just as for one that nobody has."""
        if not self.sees(name):
            raise no_such_name(name, kind)

    def check_owns(self, name: str, kind: str | None = None) -> None:
        """Raise unless it may change or pull what is stored under a name."""
        self.check_sees(name, kind)
        self.check_may_create(name)

    def check_may_create(self, name: str) -> None:
        """Raise unless it may store something under a name."""


UNRESTRICTED = Principal(".local")
"""A program that has opened the store itself."""


@dataclass(slots=True)
class Key(Principal):
    """A tenant's key. Only the hash of its token is stored."""

    token_hash: str
    rights: KeyRights
    # Each request reads these, and with many keys each further object is a miss in the CPU's cache.
    rate: float | None = field(init=False)
    _expiry: float | None = field(init=False)
    _visible: re.Pattern[str] = field(init=False)
    _bases: re.Pattern[str] = field(init=False)

    def __post_init__(self) -> None:
        rights = self.rights
        self.rate = rights.requests_per_second
        self._expiry = rights.expires.timestamp() if rights.expires else None
        self._visible, self._bases = _compiled(self.patterns), _compiled(rights.bases)

    @property
    def patterns(self) -> Sequence[str]:
        return [*self.rights.models, *self.rights.bases]

    def sees(self, name: str) -> bool:
        return self._visible.match(name) is not None

    def owns(self, name: str) -> bool:
        return self.sees(name) and not self._bases.match(name)

    def check_may_create(self, name: str) -> None:
        self.check_may_push()
        if self._bases.match(name):
            raise Forbidden(f"{name!r} is a base of the key, which may only call and build on it")
        if not self.owns(name):
            shown = ", ".join(self.rights.models[:8]) or "none"
            raise Forbidden(f"the key may not push to {name!r}; its names are {shown}")

    def check_may_push(self) -> None:
        if not self.rights.push:
            raise Forbidden("the key may call its models, and has no right to push or pull")

    def check_unexpired(self) -> None:
        if self._expiry and time.time() >= self._expiry:
            raise Unauthorized("the key has expired")


def no_such_name(name: str, kind: str | None) -> NotFound:
    """Make the error for a name that is not stored, or that its caller does not see."""
    return NotFound(f"there is no {kind or 'model or operator'} named {name!r}")


def _compiled(patterns: Sequence[str]) -> re.Pattern[str]:
    """Return an expression for whole names that match any of the patterns."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
