"""The store's public records, and its rules for names and versions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from packwell.errors import Error, InvalidParameter, NotFound
from packwell.graph import Model
from packwell.operators import Operator, TensorSpec
from packwell.store.model_config import ModelConfig

DEFAULT_CACHE = "default"
MAX_VERSION = 2**63 - 1
NAME_PATTERN = r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}"

NewVersion = int | Literal["next"] | None
"""A number, the one above the highest, or the highest. A name's first is 1."""


class EntryUse(NamedTuple):
    """The cache entry of one layer or table, and whether it was there before the registration."""

    key: str
    bytes: int
    hit: bool


@dataclass(frozen=True)
class Registration:
    """An operator, or one version of a model. An operator's version is 1."""

    name: str
    version: int
    kind: str
    type: str
    parameters: Mapping[str, object]
    """An operator's own. A model has `rare_path` and `adapter`, where they apply."""
    cache: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    entries: tuple[EntryUse, ...]
    digest: str = ""
    """Of a model's ONNX file. If the store never held that whole, it is of the file's parts."""
    serial: int = 0
    """Unique in the store's history: a replacement gets a new one."""
    loaded: bool = True
    stamp: str | None = None
    """If it came from a model folder, how its files looked at the last scan."""
    failure: str | None = None
    """Why this process could not restore it."""
    tables: tuple[EntryUse, ...] = ()
    config: ModelConfig = field(default_factory=ModelConfig)

    @property
    def uses(self) -> tuple[EntryUse, ...]:
        return self.entries + self.tables

    @property
    def label(self) -> str:
        return self.name if self.kind == "operator" else f"{self.name}:{self.version}"

    @property
    def ready(self) -> bool:
        return self.loaded and self.failure is None

    @property
    def state(self) -> str:
        return "ready" if self.ready else "failed" if self.loaded else "unloaded"

    @property
    def from_folder(self) -> bool:
        return self.stamp is not None

    @property
    def in_policy(self) -> bool:
        """Whether it loads at start, and may answer a call that names no version."""
        return not self.config.get("outside_policy")

    @property
    def has_batch_axis(self) -> bool:
        """Whether every input and output starts with a free axis, and has more."""
        specs = (*self.inputs, *self.outputs)
        return all(len(spec.shape) > 1 and spec.shape[0] == -1 for spec in specs)

    @property
    def hits(self) -> int:
        return sum(entry.hit for entry in self.uses)

    @property
    def misses(self) -> int:
        return len(self.uses) - self.hits

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.uses)

    @property
    def bytes_shared(self) -> int:
        return sum(entry.bytes for entry in self.uses if entry.hit)


@dataclass(frozen=True, eq=False)
class Served:
    """A registration that is ready to run. It keeps working after it is replaced or deleted."""

    registration: Registration
    runner: Operator | Model

    @property
    def name(self) -> str:
        return self.registration.name

    @property
    def version(self) -> int:
        return self.registration.version


class Registered(NamedTuple):
    """The result of a put: whether the name or version is new, and its registration."""

    created: bool
    registration: Registration


@dataclass(frozen=True)
class Scanned:
    """What a scan of a model folder did about one model version."""

    name: str
    version: int
    path: Path | None
    action: str
    """One of "added", "replaced", "unchanged", "removed", "failed" and "unsupported"."""
    error: Error | None = None
    reason: str = ""
    """Why it is unsupported: its folder is a model's, and holds no ONNX file."""
    config_errors: tuple[str, ...] = ()
    """What is wrong with the name's configuration. Only its first version has these two."""
    ignored_fields: tuple[str, ...] = ()


def check_name(name: str, what: str = "name") -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidParameter(
            f"{what} {name[:160]!r} must be 1 to 128 letters, digits, '.', '_' and '-', "
            "not starting with a dot"
        )


def check_version(version: NewVersion) -> None:
    if version not in (None, "next") and (
        isinstance(version, str) or not 1 <= (version or 0) <= MAX_VERSION
    ):
        raise InvalidParameter(f"version is {version}; it must be an integer from 1 to 2^63 - 1")


def default_version(versions: Sequence[Registration]) -> Registration:
    """The one that answers a call which names none: the highest loaded one within the policy."""
    return max(versions, key=lambda each: (each.loaded, each.in_policy, each.version))


def choose_version(versions: Sequence[Registration], version: int | None) -> Registration:
    """That version among the registrations of one name, or the highest for None."""
    for registration in reversed(versions):
        if version in (None, registration.version):
            return registration
    numbers = ", ".join(str(registration.version) for registration in versions)
    kind, name = versions[0].kind, versions[0].name
    raise NotFound(f"{kind} {name!r} has no version {version}; it has {numbers}")
