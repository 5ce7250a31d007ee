"""What belongs to a name, and outlasts its versions."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from packwell.store.configuration.model_config import ModelConfig


@dataclass(frozen=True)
class NameRecord:
    """A name's configuration and default, and what a `load` with files has changed for now."""

    config: ModelConfig | None = None
    temporary: tuple[int, ...] = ()
    """The versions that came as the files of a `load`."""
    overridden: bool = False
    """Whether those serve in place of the name's own versions."""
    own_config: ModelConfig | None = None
    """The configuration that comes back with the name's own versions."""
    promoted: int | None = None
    """The version that answers the calls which name none, in place of the highest."""
    promotions: tuple[tuple[int, int], ...] = ()
    """The latest versions that became the default, each with the lower one that it replaced."""
    highest_deleted: int = 0
    """A new version is numbered above it, so that a call for a deleted one gets no other model."""
    provided: tuple[str, ...] = ()
    """The digests of the files that `serve --model` has given the name, the latest last."""

    def to_json(self) -> str:
        return _JSON.dump_json(self, exclude_defaults=True).decode()

    @staticmethod
    def from_json(text: str) -> "NameRecord":
        return _JSON.validate_json(text)


_JSON = TypeAdapter(NameRecord)
