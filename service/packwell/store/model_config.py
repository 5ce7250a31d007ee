"""What a Triton configuration changes about serving a registration, as the registry keeps it."""

from typing import Any, Literal, NotRequired, TypedDict

Side = Literal["input", "output"]
ANY_BATCH = (1 << 31) - 1
"""The protocol's largest `max_batch_size`. The limits on bytes and work bound a batch."""


class TensorConfig(TypedDict):
    shape: list[int]
    """In requests and answers, with the batch."""
    reshape: NotRequired[list[int]]
    """In the model, with the batch."""
    format: NotRequired[str]
    label_filename: NotRequired[str]
    labels: NotRequired[list[str]]


class WarmUpInput(TypedDict):
    shape: list[int]
    data: str
    """One of "zero" and "random", or the elements in hexadecimal."""


class WarmUp(TypedDict):
    name: str
    count: int
    inputs: dict[str, WarmUpInput]


class ModelConfig(TypedDict, total=False):
    reported: dict[str, Any]
    """Fields that the configuration route gives back as they were written."""
    outside_policy: bool
    max_batch_size: int
    input: dict[str, TensorConfig]
    output: dict[str, TensorConfig]
    warm_ups: list[WarmUp]
