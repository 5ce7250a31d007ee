"""What every family has, and what a family of text or of pictures must write."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from packwell.errors import UnsupportedParameter
from packwell.formats.huggingface.config import Config, Size
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.formats.huggingface.tokens import Tokens
from packwell.formats.peft.beside import ProblemType
from packwell.graph.ir import Value


class Family(Config):
    """The settings of a `config.json`. Its methods take a writer for the whole model."""

    prefix: ClassVar[str]
    """The module that holds the encoder, in a checkpoint that also has a head."""
    renames: ClassVar[Mapping[str, str]] = {}
    """What transformers now calls parts of its modules' paths. An adapter may have either name."""

    architectures: list[str] | None = None
    id2label: dict[int, str | int] | None = None
    num_labels: Size = 2
    problem_type: ProblemType | None = None
    quantization_config: None = None
    pruned_heads: Annotated[dict[str, Any], Field(max_length=0)] | None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        """Refuse heads that do not divide the width, unless the family gives their depth apart."""
        width, heads = getattr(self, "hidden_size", 0), getattr(self, "num_attention_heads", 1)
        if width % heads and not hasattr(self, "head_dim"):
            raise ValueError(f"num_attention_heads, {heads}, must divide hidden_size, {width}")
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each of the head's outputs."""
        if not self.id2label:
            return tuple(f"LABEL_{number}" for number in range(self.num_labels))
        if set(self.id2label) != set(range(len(self.id2label))):
            raise UnsupportedParameter("config.json's id2label must number its labels from 0 on")
        return tuple(str(self.id2label[number]) for number in range(len(self.id2label)))

    def encoder_in(self, net: Network) -> Network:
        """Return a writer for the encoder, wherever the checkpoint keeps it."""
        return net.within(self.prefix) if net.tensors.has_module(self.prefix) else net


class TextFamily(Family):
    """A family whose encoder gives [token, width]."""

    vocab_size: Size
    hidden_size: Size
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @property
    @abstractmethod
    def limits(self) -> TextLimits:
        """The sequences that the encoder takes."""

    @abstractmethod
    def encode(self, net: Network, tokens: Tokens) -> Value:
        """Write the encoder. Here `net` is the writer that `encoder_in` gave."""

    @abstractmethod
    def sequence_head(self, net: Network, tokens: Tokens, hidden: Value) -> Value:
        """Write the logits of each sequence."""

    def token_head(self, net: Network, hidden: Value) -> Value:
        """Write the logits of each token."""
        return net.linear("classifier", hidden, self.hidden_size, len(self.labels))


class ImageFamily(Family):
    """A family that takes [picture, channel, height, width]."""

    @property
    @abstractmethod
    def pixel_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of a picture. A free axis is -1."""

    @abstractmethod
    def embedding(self, net: Network, pixels: Value) -> Value:
        """Write one vector for each picture."""

    @abstractmethod
    def logits(self, net: Network, pixels: Value) -> Value:
        """Write the logits of each picture."""
