"""The store's public records, and its rules for names and versions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, cast

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.errors import Error, InvalidParameter, NotFound
from packwell.models import Model
from packwell.models.precision import Precision
from packwell.operators import Operator, TensorSpec
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.configuration.signature import ModelTensors, Signature, fit, unconfigured
from packwell.store.principals import UNRESTRICTED, Key, Principal

DEFAULT_CACHE = "default"
MAX_VERSION = 2**63 - 1
NAME_PATTERN = r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}"
_SHOWN_VERSIONS = 20

NewVersion = int | Literal["next", "auto"] | None
"""A number, the one above the highest, or with None the highest. A name's first is 1.

"auto" is the highest if that has the same files and options, and otherwise the next.
"""


class EntryUse(NamedTuple):
    """The cache entry of one layer or table, and whether it was there before the registration."""

    key: str
    bytes: int
    hit: bool


class RemoteVersion(NamedTuple):
    """A version's `id` in a bucket, the digest of its `record` there, and the sums of its push."""

    id: str
    record: str
    hits: int
    misses: int
    bytes: int
    bytes_shared: int

    @classmethod
    def of(cls, pushed: "Registration", id: str, record: str) -> "RemoteVersion":
        return cls(id, record, pushed.hits, pushed.misses, pushed.bytes, pushed.bytes_shared)

    def without_hits(self) -> "RemoteVersion":
        return self._replace(hits=0, misses=self.hits + self.misses, bytes_shared=0)


class Task(TypedDict):
    """What a model does with texts or pictures. Pictures have no `max_tokens`."""

    kind: str
    labels: list[str]
    problem_type: str | None
    pooling: list[str]
    max_tokens: int | None


class Withheld(StrEnum):
    """Why a registration is stored and not served. The registry keeps these values."""

    FILE_GONE = "file gone"
    OVERRIDDEN = "overridden"
    OUTSIDE_POLICY = "outside policy"
    MISFIT = "misfit"
    UNLOADED = "unloaded"


_REASONS = {
    Withheld.FILE_GONE: "its file is gone from the model folder; put it back, or delete it",
    Withheld.OVERRIDDEN: "the files of a load serve in its place, until a load without files",
    Withheld.OUTSIDE_POLICY: "it is outside the version policy",
    Withheld.UNLOADED: "unloaded",
}


@dataclass(frozen=True)
class Registration:
    """An operator, or one version of a model. An operator's version is 1."""

    name: str
    version: int
    kind: str = "model"
    """Either "operator" or "model"."""
    type: str = ""
    """An operator's type, or the format of a model's files."""
    parameters: Mapping[str, object] = field(default_factory=dict)
    """An operator's own, or the fields of a model's description that not every model has."""
    cache: str = DEFAULT_CACHE
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    entries: tuple[EntryUse, ...] = ()
    digest: str = ""
    """The hash of a model's files, or of their parts' digests if they never came whole."""
    serial: int = 0
    """Unique in the store's history: a replacement gets a new one."""
    loaded: bool = True
    """Whether it is in service. If it is not, `withheld` says why."""
    file_stats: str | None = None
    """If it came from a model folder, its files' sizes and times at the last scan, as JSON."""
    failure: str | None = None
    """Why this process could not restore it."""
    tables: tuple[EntryUse, ...] = ()
    config: ModelConfig | None = field(default=None, compare=False, repr=False)
    """The configuration of its name."""
    defaults: tuple[TensorSpec, ...] = ()
    """The further inputs for which a model has values of its own."""
    withheld: frozenset[Withheld] = frozenset()
    pushed_by: str = ""
    """The key that pushed it, if any. Its hits are then the entries that this key held."""
    promoted: int | None = field(default=None, compare=False)
    """The version that its name had as the default when it was read, if one was chosen."""
    remote: RemoteVersion | None = None
    is_stub: bool = False
    """Whether only the bucket has its definition and its files. A model then lists no entries."""

    @property
    def uses(self) -> tuple[EntryUse, ...]:
        """The entries of its layers, and then of its tables."""
        return self.entries + self.tables

    @property
    def label(self) -> str:
        return self.name if self.kind == "operator" else f"{self.name}:{self.version}"

    @property
    def precision(self) -> Precision | None:
        return cast(Precision | None, self.parameters.get("precision"))

    @property
    def task(self) -> Task | None:
        return cast(Task | None, self.parameters.get("task"))

    @property
    def ready(self) -> bool:
        return self.loaded and self.failure is None

    @property
    def state(self) -> str:
        """One of "ready", "failed" and "unloaded"."""
        if not self.loaded:
            return "unloaded"
        return "ready" if self.ready else "failed"

    @property
    def from_folder(self) -> bool:
        return self.file_stats is not None

    @property
    def reason(self) -> str:
        """Why it is not ready, or nothing if it is."""
        if self.failure:
            return self.failure
        for cause in filter(self.withheld.__contains__, Withheld):
            return _REASONS.get(cause) or f"it does not fit the configuration: {self.misfit}"
        return ""

    @property
    def misfit(self) -> str:
        """How it disagrees with its name's configuration, or nothing if it fits."""
        return self._fitted if isinstance(self._fitted, str) else ""

    @property
    def signature(self) -> Signature:
        """Its tensors as clients see them. One that does not fit is described as it is."""
        return unconfigured(self._tensors) if isinstance(self._fitted, str) else self._fitted

    def with_config(self, config: ModelConfig | None) -> Self:
        return self if config is self.config else replace(self, config=config)

    def seen_by(self, principal: Principal) -> Self:
        """Return it without what would tell a key of other tenants' models."""
        if not isinstance(principal, Key):
            return self
        seen = self
        if self.pushed_by != principal.name:
            seen = replace(seen, entries=_as_misses(self.entries), tables=_as_misses(self.tables))
            seen = replace(seen, remote=self.remote.without_hits()) if self.remote else seen
        adapter = cast(dict[str, Any] | None, self.parameters.get("adapter"))
        if adapter and not principal.sees(adapter["base"]):
            adapter = adapter | {"base": None, "base_version": None}
            seen = replace(seen, parameters={**self.parameters, "adapter": adapter})
        return seen

    def withholding(self, cause: Withheld, is_withheld: bool = True) -> Self:
        """Return it with this cause added or taken away."""
        causes = self.withheld | {cause} if is_withheld else self.withheld - {cause}
        if causes == self.withheld:
            return self
        return replace(self, withheld=causes, loaded=not causes)

    @property
    def _tensors(self) -> ModelTensors:
        return ModelTensors(self.inputs, self.outputs, self.defaults)

    @cached_property
    def _fitted(self) -> Signature | str:
        """Its signature under its configuration, or the reason why it has none."""
        if self.config is None or self.failure:  # A lost record has no tensors to fit.
            return unconfigured(self._tensors)
        try:
            return fit(self.config, self._tensors)
        except InvalidParameter as error:
            return str(error)

    @property
    def hits(self) -> int:
        return self.remote.hits if self.remote else sum(entry.hit for entry in self.uses)

    @property
    def misses(self) -> int:
        return self.remote.misses if self.remote else len(self.uses) - self.hits

    @property
    def bytes(self) -> int:
        return self.remote.bytes if self.remote else sum(entry.bytes for entry in self.uses)

    @property
    def bytes_shared(self) -> int:
        if self.remote:
            return self.remote.bytes_shared
        return sum(entry.bytes for entry in self.uses if entry.hit)


def _as_misses(uses: Sequence[EntryUse]) -> tuple[EntryUse, ...]:
    return tuple(use._replace(hit=False) for use in uses)


@dataclass(frozen=True, eq=False)
class Servable:
    """A registration with what runs it. It keeps working after it is replaced or deleted."""

    registration: Registration
    runner: Operator | Model

    @property
    def name(self) -> str:
        return self.registration.name

    @property
    def version(self) -> int:
        return self.registration.version


class Followers(NamedTuple):
    """How many adapters took their base's new precision, and by label why the others did not."""

    followed: int
    left_behind: Mapping[str, str]


class Registered(NamedTuple):
    """The result of a put: whether the name or version is new, and its registration."""

    created: bool
    registration: Registration
    adapters: Followers | None = None
    pruned: Sequence[int] = ()
    """The old versions that went in the same change."""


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
    """Why it is not served, where that is no `error`: it is no ONNX model, or is not wanted."""
    only_tensors: str = ""
    """Why a model that was added or replaced does not use the tokenizer or processor beside it."""
    config_error: str = ""
    """What is wrong with the name's configuration. Only its first version has these two."""
    ignored_fields: tuple[str, ...] = ()


def check_name(name: str, what: str = "name") -> None:
    """Refuse a name that could not be part of a path or a URL."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidParameter(
            f"{what} {name[:160]!r} must be 1 to 128 letters, digits, '.', '_' and '-', "
            "not starting with a dot"
        )


def check_version(version: NewVersion) -> None:
    """Refuse a version that is given, and is no `NewVersion` that SQLite can hold."""
    if version is None or version in ("next", "auto"):
        return
    if isinstance(version, str) or not 1 <= version <= MAX_VERSION:
        raise InvalidParameter(f"version is {version}; it must be an integer from 1 to 2^63 - 1")


def no_such_version(other: Registration, version: int | None, numbers: Sequence[int]) -> NotFound:
    """Make the error for a `version` that is not among the `numbers` of the name of `other`."""
    shown = ", ".join(map(str, numbers[-_SHOWN_VERSIONS:]))
    if len(numbers) > _SHOWN_VERSIONS:
        shown = f"..., {shown}"
    return NotFound(f"{other.kind} {other.name!r} has no version {version}; it has {shown}")


class Destination(NamedTuple):
    """Where a change puts a registration. `file_stats` is given for one in a model repository."""

    name: str
    version: NewVersion
    cache: str
    create_only: bool = False
    file_stats: str | None = None
    keep: int | None = None
    """If it is given, all other versions go but the default and so many of the highest."""
    by: Principal = UNRESTRICTED


class RegistrationRemoved(Exception):
    """The registration was replaced or deleted while it was being restored."""
