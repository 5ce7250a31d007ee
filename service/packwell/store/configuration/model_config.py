"""Defines a Triton configuration as the store keeps it. One applies to all versions of a name."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

Side = Literal["input", "output"]
ANY_BATCH = (1 << 31) - 1
"""The protocol's largest `max_batch_size`. The limits on bytes and work bound a batch."""


@dataclass(frozen=True)
class VersionPolicy:
    """Selects the `latest` few versions, or the `specific` ones. With neither, it selects all."""

    latest: int | None = None
    specific: tuple[int, ...] | None = None

    def select(self, versions: Collection[int]) -> set[int]:
        """Return those of `versions` that are to be served."""
        if self.specific is not None:
            return set(versions).intersection(self.specific)
        if self.latest is not None:
            return set(sorted(versions)[-self.latest :])
        return set(versions)

    def to_triton(self) -> dict[str, Any]:
        """Return the policy as Triton writes it in JSON."""
        if self.specific is not None:
            return {"specific": {"versions": list(self.specific)}}
        if self.latest is not None:
            return {"latest": {"num_versions": self.latest}}
        return {"all": {}}


@dataclass(frozen=True)
class TensorConfig:
    """An input or an output that a configuration lists. Its shapes leave the batch out."""

    name: str
    dims: tuple[int, ...] = ()
    reshape: tuple[int, ...] | None = None
    data_type: str = ""
    format: str = ""
    optional: bool = False
    label_filename: str = ""


@dataclass(frozen=True)
class WarmUpInput:
    """An input of a warm-up. Its elements are those of `file`, or else random, or else zeros."""

    name: str
    dims: tuple[int, ...]
    data_type: str = ""
    random: bool = False
    file: str = ""


@dataclass(frozen=True)
class WarmUp:
    """A request that is run `count` times when a version loads, so that its plan is ready."""

    name: str
    count: int
    batch_size: int
    inputs: tuple[WarmUpInput, ...]


@dataclass(frozen=True)
class ModelConfig:
    """The fields of a configuration that have an effect, with the files that they name."""

    policy: VersionPolicy = VersionPolicy()
    max_batch_size: int = 0
    inputs: tuple[TensorConfig, ...] = ()
    outputs: tuple[TensorConfig, ...] = ()
    warm_ups: tuple[WarmUp, ...] = ()
    platform: str = ""
    default_model_filename: str = ""
    label_files: dict[str, str] = field(default_factory=dict)
    """The text of each label file, by its name."""
    warm_up_files: dict[str, str] = field(default_factory=dict)
    """The bytes that the warm-ups read of each file, in hexadecimal."""
    from_folder: bool = False
    """Whether it came from a `config.pbtxt` in the model folder, and is removed with that file."""
    max_queue_delay: int | None = None
    """With `dynamic_batching`, the microseconds for which a run waits for its batch to fill."""
    is_lost: bool = False
    """Whether it stands for a configuration that was damaged beyond repair. No version fits it."""

    @cached_property
    def labels(self) -> dict[str, list[str]]:
        """The lines of each label file."""
        return {name: re.split(r"\r?\n", text) for name, text in self.label_files.items()}
