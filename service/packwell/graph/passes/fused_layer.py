"""The state of a layer while `layer_fusion` folds its neighbours into it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.conversions import BiasConversion, WeightsConversion
from packwell.graph.ir import FLOAT32, Node, Value
from packwell.graph.magnitudes import cancels, is_moderate
from packwell.graph.operations.layers import LINEAR_STAGES
from packwell.graph.operations.windows import window_of
from packwell.graph.passes.quantization import QuantizationParameters, are_normal
from packwell.operators import Source
from packwell.operators.filters.quantization import can_overflow
from packwell_kernels.gemm.epilogue import Stage
from packwell_kernels.runtime.program import round_up

_KINDS = {"Conv": "convolution2d", "ConvTranspose": "deconvolution2d", "MatMul": "fully_connected"}
_PHASE_COST = 100_000
_NEGLIGIBLE_STEPS = 2.0**-10  # of a quantized output


class PlainBias(NamedTuple):
    """A constant that is a layer's whole bias, and that has not been read. `node` adds it."""

    value: Value
    conversion: BiasConversion
    node: Node


@dataclass
class FusedLayer:
    """A Conv, ConvTranspose or MatMul with constant weights, and what has been fused into it.

    Constants are float64 until the end, and hold one number or one for each channel. The weights
    and a plain bias are read only to fold something into them, so that fine-tunes may differ there.
    """

    original: Node
    origins: dict[Value, Node]  # of dequantized constants
    x: Value
    given_weights: Value
    window: dict[str, Any]
    plain_bias: PlainBias | None = None
    folded_bias: np.ndarray | None = None  # takes the place of `plain_bias`
    scale: np.ndarray | None = None  # still to be multiplied into the weights
    stages: list[Stage] = field(default_factory=list)
    residual: Value | None = None
    affines: list[tuple[Node, np.ndarray, np.ndarray]] = field(default_factory=list)
    """The scales and shifts after `plain_bias`, before any activation or residual."""
    readers: list[Node | None] = field(default_factory=list)  # of the last node that was fused

    @classmethod
    def of(cls, node: Node, origins: dict[Value, Node]) -> "FusedLayer | None":
        weights, bias = node.input(1), node.input(2)
        if node.op not in _KINDS or not weights or not weights.is_constant:
            return None
        if weights.dtype.name not in ("float16", "float32") or (bias and not bias.is_constant):
            return None
        if node.op == "MatMul":
            if len(weights.shape) != 2 or not weights.size or node.attributes.get("transpose_a"):
                return None
            return cls(node, origins, node.operands[0], weights, {})
        window = window_of(weights.shape, node.attributes)
        fused = cls(node, origins, node.operands[0], weights, window)
        if bias and bias.shape != (fused.channels,):
            raise InvalidParameter(
                f"the bias has shape {list(bias.shape)}, and must be [{fused.channels}]"
            )
        if bias and bias in origins:
            fused.folded_bias = fused.exact(bias)
        elif bias:
            fused.plain_bias = PlainBias(bias, BiasConversion(is_addend=False), node)
        return fused

    @property
    def conversion(self) -> WeightsConversion:
        given = self.original.attributes
        return WeightsConversion(
            self.original.op, given.get("group", 1), given.get("transpose_b", 0)
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights as [group, output, height, width, input]."""
        return self.conversion.arranged(np.broadcast_to(False, self.given_weights.shape)).shape

    def read_weights(self) -> np.ndarray:
        return self.conversion.arranged(np.asarray(self.given_weights.data))

    def read_bias(self) -> np.ndarray | None:
        if self.folded_bias is not None or not self.plain_bias:
            return self.folded_bias
        wide = self.exact(self.plain_bias.value).reshape(-1)
        return 0.0 + wide if self.plain_bias.conversion.is_addend else wide

    @property
    def kind(self) -> str:
        return _KINDS[self.original.op.removesuffix("Integer")]

    @property
    def channels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def rank(self) -> int:
        """The lowest rank that the output can have."""
        return (
            self.original.output.rank or 1
            if not self.window
            else len(self.window["kernel_shape"]) + 2
        )

    @property
    def packed_bytes(self) -> int:
        """Roughly, on any CPU: a group's outputs are padded to a vector, unless it is depthwise."""
        groups, outputs, _, _, inputs = self.shape
        padded = outputs if inputs == 1 and outputs < groups else round_up(outputs, 16)
        return self.given_weights.nbytes // outputs * padded

    @property
    def work(self) -> int:
        """What hashing and packing cost, in elements. A dilated deconvolution plans each phase."""
        phases = 0
        if self.kind == "deconvolution2d" and max(self.window.get("dilations") or [1]) > 1:
            phases = math.prod(
                map(min, self.window["kernel_shape"], self.window.get("strides", ()))
            )
        return 4 * self.given_weights.size + _PHASE_COST * phases

    def exact(self, constant: Value) -> np.ndarray:
        """Return a constant in float64, dequantized anew: f32 cannot hold every int32 bias."""
        origin = self.origins.get(constant)
        if origin and len(constant.shape) == 1:
            integers, scale, zero_point = (np.float64(origin.constant(n)) for n in range(3))
            return np.asarray((integers - zero_point.reshape(-1)) * scale.reshape(-1))
        return np.asarray(constant.data).astype(np.float64)

    def varies_by_channel(self, value: Value) -> bool:
        """Return whether a value is a constant that varies only along the output's channels."""
        if not value.is_constant or len(value.shape) > self.rank:
            return False
        shape = (1,) * (self.rank - len(value.shape)) + value.shape
        along_channels = shape[1 if self.window else -1]
        return value.size == along_channels and along_channels in (1, self.channels)

    def by_channel(self, value: Value) -> np.ndarray | None:
        """Return a constant as a vector, if it varies only along the output's channels."""
        return self.exact(value).reshape(-1) if self.varies_by_channel(value) else None

    def absorb_bias(self, node: Node, addend: Value) -> bool:
        """Take what `node` adds as the bias, unread, if nothing else has been fused so far."""
        if self.plain_bias or self.folded_bias is not None or self.stages or addend in self.origins:
            return False
        if not self.varies_by_channel(addend) or addend.size != self.channels:
            return False
        if is_plain := addend.is_moderate():
            self.plain_bias = PlainBias(addend, BiasConversion(is_addend=True), node)
        return is_plain

    def absorb_affine(self, node: Node, scale: np.ndarray, shift: np.ndarray) -> None:
        """Fuse x * scale + shift: into the weights or the last stage, or else as a new stage."""
        if all(stage.name in LINEAR_STAGES for stage in self.stages):
            self.affines.append((node, scale, shift))
        if not self.stages and self._fold_affine(scale, shift):
            return
        if self.stages and self.stages[-1].name == "affine":
            factor, addend = self.stages[-1].constants
            if combined := _composed(factor, addend, scale, shift):
                self.stages[-1] = Stage("affine", combined)
                return
        self.stages.append(Stage("affine", (scale, shift)))

    def _fold_affine(self, scale: np.ndarray, shift: np.ndarray) -> bool:
        bias = self.read_bias()
        before = 1.0 if self.scale is None else self.scale, 0.0 if bias is None else bias
        combined = _composed(*before, scale, shift)
        if not combined or ((scale != 1).any() and not self._can_scale(combined[0])):
            return False
        self.folded_bias = combined[1]
        if (scale != 1).any():
            self.scale = combined[0]
        return True

    def _can_scale(self, scale: np.ndarray) -> bool:
        """Whether the weights stay well within their type's range when they are scaled."""
        weights = self.read_weights()
        peaks = np.maximum(weights.max((2, 3, 4)), -weights.min((2, 3, 4)))
        peaks = peaks.reshape(-1).astype(np.float64)
        if not is_moderate(peaks):
            return False
        scaled = peaks * abs(scale)
        if weights.dtype == FLOAT32:
            return is_moderate(scaled)
        return bool(scaled.max() < 2.0**15 and scaled.max() >= min(peaks.max(), 2.0**-8))

    def node(self, output: Value) -> Node:
        return self.layer(
            output, self._float_weights(), self._float_bias(), stages=self.listed_stages
        )

    def _float_weights(self) -> Source:
        if self.scale is None:
            return self.given_weights.converted(self.conversion.convert)
        weights, factors = self.read_weights(), self._spread(self.scale).astype(FLOAT32)

        def scaled() -> Any:
            result = np.empty(weights.shape, weights.dtype)
            with np.errstate(all="ignore"):
                return np.multiply(
                    weights, factors.reshape(*weights.shape[:2], 1, 1, 1), out=result
                )

        return self.source_of(scaled)

    def _float_bias(self) -> Source | None:
        if self.folded_bias is not None:
            with np.errstate(over="ignore"):
                return Source.of(self._spread(self.folded_bias).astype(FLOAT32))
        if self.plain_bias:
            return self.plain_bias.value.converted(self.plain_bias.conversion.convert)
        return None

    @property
    def listed_stages(self) -> list[list[Any]]:
        with np.errstate(over="ignore"):
            return [[name, *(np.array(c, FLOAT32) for c in rest)] for name, rest in self.stages]

    def quantized_node(
        self, given: QuantizationParameters, made: QuantizationParameters, output: Value
    ) -> Node | None:
        """Make the layer for the integer kernels, if they can express it."""
        origin = self.origins.get(self.original.operands[1])
        bounds = self._bounds(made)
        if not origin or not bounds or self.scale is not None:
            return None
        integers, scales, zero_points = (np.asarray(origin.constant(n)) for n in range(3))
        flipped = self.original.op == "MatMul" and not self.original.attributes.get("transpose_b")
        axis = int(flipped or self.original.op == "ConvTranspose")
        if scales.size + zero_points.size > 2 and origin.attributes["axis"] % integers.ndim != axis:
            return None
        # A deconvolution's groups share the parameters of its axis 1.
        scales = np.resize(scales.astype(FLOAT32), self.channels)
        units = (np.float32(given.scale) * scales).astype(np.float64)
        if integers.dtype.itemsize != 1 or not are_normal(
            np.array([scales, units, units / made.scale])
        ):
            return None
        real_bias = self.read_bias()
        exact = np.zeros(self.channels) if real_bias is None else real_bias / units
        bias = np.rint(exact)
        if not (abs(bias) < 2**31).all():
            return None
        # The kernels take weights of the input's type, and the other 8-bit type is 128 away.
        flip = np.uint8(0 if integers.dtype == given.dtype else 0x80)
        weights = (self.conversion.arranged(integers).view(np.uint8) ^ flip).view(given.dtype)
        zero_points = np.resize(
            (zero_points.view(np.uint8) ^ flip).view(given.dtype), self.channels
        )
        quantization = {
            "input_scale": given.scale,
            "input_zero_point": given.zero_point,
            "weights_scale": scales,
            "weights_zero_point": zero_points,
            "output_scale": made.scale,
            "output_zero_point": made.zero_point,
            "output_min": bounds[0],
            "output_max": bounds[1],
        }
        taps = weights.size // self.channels
        if can_overflow(np.zeros(1), taps):
            centred = weights.reshape(self.channels, -1).astype(np.int16) - zero_points[:, None]
            if 255 * abs(centred).sum(1, np.int64).max() >= 2**31 - 128:
                return None
        lost_steps = abs(exact - bias) * units / made.scale
        if lost_steps.max() > _NEGLIGIBLE_STEPS or (bias.any() and can_overflow(bias, taps)):
            quantization["exact_bias"] = exact.tolist()
        whole = None if real_bias is None else Source.of(bias.astype(np.int32))
        return self.layer(output, self.source_of(lambda: weights), whole, quantization=quantization)

    def _bounds(self, made: QuantizationParameters) -> tuple[int, int] | None:
        """Express the stages as one clamp of the stored output, if that is all that they do."""
        low, high = float(np.iinfo(made.dtype).min), float(np.iinfo(made.dtype).max)
        for name, constants in self.stages:
            if name not in ("relu", "clamp") or any(np.size(bound) > 1 for bound in constants):
                return None
            real = np.array([np.reshape(bound, ()) for bound in constants or (0, np.inf)])
            least, most = np.rint(real / made.scale) + made.zero_point
            low, high = max(low, least), min(high, most)
        return (int(low), int(high)) if low < high else None

    def _spread(self, constant: np.ndarray) -> np.ndarray:
        return np.broadcast_to(constant, self.channels)

    def source_of(self, arranged: Callable[[], np.ndarray]) -> Source:
        """Hash weights that are made again only to be packed, so that no second copy is held."""
        conversion = self.conversion

        def load() -> np.ndarray:
            return conversion.merged(arranged())

        return replace(Source.of(load()), load=load)

    def layer(self, output: Value, weights: Source, bias: Source | None, **rest: Any) -> Node:
        attributes = {
            "kind": self.kind,
            "groups": self.shape[0],
            "window": self.window,
            "weights": weights,
            "bias": bias,
        }
        inputs = [self.x, self.residual] if self.residual else [self.x]
        return Node("Layer", list(inputs), [output], attributes | rest, self.original.label, self)


def _composed(
    factor: np.ndarray | float, addend: np.ndarray | float, scale: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """(x * factor + addend) * scale + shift as one scale and shift, if that keeps its results."""
    if not is_moderate(factor, addend) or cancels(addend * scale, shift):
        return None
    combined = factor * scale, addend * scale + shift
    return combined if is_moderate(*combined) else None
