"""Turns a file's tensor into a layer's weights or bias, without depending on its values.

An import converts the tensors of its own file. A model that shares that import converts its own
tensors with the same code, so both get the same bytes.
"""

from typing import Literal, NamedTuple

import numpy as np

from packwell.graph.operations.windows import grouped


class WeightsConversion(NamedTuple):
    """Arranges the weights of an operation as a layer keeps them."""

    op: str
    groups: int
    transpose_b: int

    def arranged(self, weights: np.ndarray) -> np.ndarray:
        """Return the weights as [group, output, height, width, input]."""
        if self.op.startswith("MatMul"):
            return (weights if self.transpose_b else weights.T)[None, :, None, None]
        return grouped(weights, self.groups, self.op == "ConvTranspose")

    def merged(self, arranged: np.ndarray) -> np.ndarray:
        """Return arranged weights in C order, with the groups and their outputs as one axis."""
        tail = arranged.shape[-1:] if self.op.startswith("MatMul") else arranged.shape[2:]
        channels = arranged.shape[0] * arranged.shape[1]
        return np.require(arranged, requirements=["C", "A"]).reshape(channels, *tail)

    def convert(self, weights: np.ndarray) -> np.ndarray:
        """Return the weights as the layer keeps them."""
        return self.merged(self.arranged(weights))


class BiasConversion(NamedTuple):
    """Makes a vector of f32 from a convolution's own bias, or from an addend after a layer."""

    is_addend: bool

    def convert(self, bias: np.ndarray) -> np.ndarray:
        """Return the bias as the layer keeps it."""
        # Cache keys depend on each step: a sum, for one, loses the sign of a zero.
        wide = bias.astype(np.float64).reshape(-1)
        return (0.0 + wide if self.is_addend else wide).astype(np.float32)


Conversion = WeightsConversion | BiasConversion
Role = Literal["weights", "bias"]

CONVERSIONS: dict[str, type[Conversion]] = {"weights": WeightsConversion, "bias": BiasConversion}
