"""What an import records about the named tensors and the PyTorch modules of its source.

With these records, a model that differs only in weights, or by an adapter, needs no import of its
own. `V` is a `Value` during the import, and that value's number in a serialized graph.
"""

from typing import Any, Generic, Literal, NotRequired, TypedDict, TypeVar

import numpy as np

V = TypeVar("V")


class TensorRecord(TypedDict, Generic[V]):
    """A named tensor whose values the import never read, and the one place where it ended up."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    is_widened: NotRequired[bool]
    """Whether it became f32 on its way there."""
    must_be_moderate: bool
    role: Literal["weights", "bias", "constant"]
    value: V
    """The constant itself, or the output of the layer."""
    conversion: NotRequired[list[Any]]
    """The arguments of the layer's conversion for that role."""
    converted: NotRequired[Any]
    """The `Source` that the conversion gave."""


class LayerRecord(TypedDict, Generic[V]):
    """One call of a linear module."""

    value: V
    rank: int | None
    """The rank of its output, if that is known."""
    folded_scale: np.ndarray
    """What its weights were multiplied by."""
    after: list[np.ndarray] | None
    """The scale and shift fused from outside the module, or None if they cannot be told apart."""
    has_bias: bool
    inputs_first: bool
    """Whether the module keeps its weight as [inputs, outputs], as GPT-2's Conv1D does."""


class ModuleRecord(TypedDict, Generic[V], total=False):
    """How a graph uses a module. One with no parameters has an empty record."""

    layers: list[LayerRecord[V]]
    parameters: dict[str, list[V]]
    """The constants that a saved module's "weight" and "bias" can replace, if it is no layer."""
    full_path: str
    """The path that its parameters' names give, where its nodes' names leave a part out."""
    problem: str
    """Why a change to the module might not give what PyTorch gives."""
    problem_if_saved: str
    """The same, for a change that replaces its weight and its bias."""
    namesakes: int
    """Its group among the `namesakes`."""


class LinearRecord(TypedDict):
    """A layer of a graph that packwell has built, and the linear module that it computes.

    One without inputs stands for the bias of a normalization.
    """

    path: str
    inputs: int
    outputs: int
    has_bias: bool
    folded_scale: np.ndarray
    """What its weights and its bias were multiplied by."""


class Origins(TypedDict, Generic[V]):
    """All the records of one import."""

    tensors: list[TensorRecord[V]]
    modules: dict[str, ModuleRecord[V]]
    namesakes: list[list[str]]
    """Groups of paths with the same weights and last name, which may be calls of one module."""
    has_unnamed_layers: bool
    linears: NotRequired[list[LinearRecord]]
    """In a graph that packwell has built, the layer at each slot for adapters."""
