"""Rotary position embeddings, and the settings of the families that have them."""

from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field

from packwell.errors import UnsupportedParameter
from packwell.formats.huggingface.config import Config
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import Value

LayerType = Literal["full_attention", "sliding_attention"]
Theta = Annotated[float, Field(ge=1, le=1e30)]


class RopeParameters(Config):
    """The settings under `rope_parameters` or `rope_scaling`. Every scaling is refused."""

    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"
    rope_theta: Theta | None = None
    partial_rotary_factor: Literal[1] = 1


def check_layer_types(layer_types: list[LayerType] | None, layers: int) -> None:
    """Refuse a list that does not name the type of each layer."""
    if layer_types is not None and len(layer_types) != layers:
        raise ValueError(f"layer_types must have one entry for each of the {layers} layers")


class Rotary:
    """Turns each pair of a head's elements, half a head apart, by an angle of its position.

    A run computes the cosines and sines of its own tokens, once for all layers.
    """

    def __init__(self, net: Network, tokens: Tokens, depth: int, theta: float) -> None:
        if depth % 2:
            raise UnsupportedParameter(
                f"config.json gives heads of {depth} elements, "
                "and rotary embeddings need an even head_dim"
            )
        self._net = net
        # A position multiplies any error here, so each step rounds to f32 as the library's does.
        exponents = np.arange(0, depth, 2, dtype=np.float32) / np.float32(depth)
        powers = np.power(np.float32(theta), exponents, dtype=np.float64)
        frequencies = 1 / powers.astype(np.float32)
        # The first half's sines are subtracted, which a negative angle does.
        signed = Value.of(np.stack([-frequencies, frequencies]))
        positions = net.node("Unsqueeze", net.compute(["cast", tokens.position_ids]), [1, 2, 3])
        angles = net.compute(["mul", positions, signed])
        self._cos, self._sin = net.compute(["cos", angles]), net.compute(["sin", angles])

    def apply(self, x: Value) -> Value:
        """Turn queries or keys, which are [token, head, depth]."""
        net = self._net
        halves = net.node("Reshape", x, [0, 0, 2, -1])
        swapped = net.node("Slice", halves, [1], [-3], [2], [-1])
        turned = net.compute(["add", ["mul", halves, self._cos], ["mul", swapped, self._sin]])
        return net.node("Reshape", turned, [0, 0, -1])
