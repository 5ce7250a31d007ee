"""Holds a layer while `layer_fusion` folds its neighbours into it, and then makes its node."""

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
from packwell.graph.passes.quantization import QuantizationParameters, are_normal, sign_flip
from packwell.operators import Source
from packwell.operators.filters.quantization import can_overflow
from packwell_kernels.gemm.epilogue import Stage
from packwell_kernels.runtime.program import round_up

_KINDS = {"Conv": "convolution2d", "ConvTranspose": "deconvolution2d", "MatMul": "fully_connected"}
_PHASE_COST = 100_000  # the elements that NumPy handles while one phase is planned
_NEGLIGIBLE_STEPS = 2.0**-10  # of a quantized output, which rounding the bias may lose


class PlainBias(NamedTuple):
    """Names a constant that is a layer's whole bias and is still unread. `node` adds it."""

    value: Value
    conversion: BiasConversion
    node: Node


@dataclass
class FusedLayer:
    """Holds a Conv, ConvTranspose or MatMul with constant weights, and what is fused into it.

    Constants are float64 until the end, and hold one number or one for each channel. The weights
    and a plain bias are read only to fold something into them, so that fine-tunes may differ there.
    """

    original: Node
    dequantizers: dict[Value, Node]  # the Dequantize node of each dequantized constant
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
    def of(cls, node: Node, dequantizers: dict[Value, Node]) -> "FusedLayer | None":
        """Start a layer from a node, or return None unless it has constant f16 or f32 weights."""
        weights, bias = node.input(1), node.input(2)
        if node.op not in _KINDS or not weights or not weights.is_constant:
            return None
        if weights.dtype.name not in ("float16", "float32") or (bias and not bias.is_constant):
            return None
        if node.op == "MatMul":
            if len(weights.shape) != 2 or not weights.size or node.attributes.get("transpose_a"):
                return None
            return cls(node, dequantizers, node.operands[0], weights, {})
        window = window_of(weights.shape, node.attributes)
        fused = cls(node, dequantizers, node.operands[0], weights, window)
        if bias and bias.shape != (fused.channels,):
            raise InvalidParameter(
                f"the bias has shape {list(bias.shape)}, and must be [{fused.channels}]"
            )
        if bias and bias in dequantizers:
            fused.folded_bias = fused.exact(bias)
        elif bias:
            fused.plain_bias = PlainBias(bias, BiasConversion(is_addend=False), node)
        return fused

    @property
    def conversion(self) -> WeightsConversion:
        """How the weights are rearranged from the operation's layout into the layer's."""
        attributes = self.original.attributes
        return WeightsConversion(
            self.original.op, attributes.get("group", 1), attributes.get("transpose_b", 0)
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights as [group, output, height, width, input]."""
        return self.conversion.arranged(np.broadcast_to(False, self.given_weights.shape)).shape

    def read_weights(self) -> np.ndarray:
        """Return the weights as [group, output, height, width, input]. They then count as read."""
        return self.conversion.arranged(np.asarray(self.given_weights.data))

    def read_bias(self) -> np.ndarray | None:
        """Return the bias in float64, or None if there is none. It then counts as read."""
        if self.folded_bias is not None or not self.plain_bias:
            return self.folded_bias
        wide = self.exact(self.plain_bias.value).reshape(-1)
        return 0.0 + wide if self.plain_bias.conversion.is_addend else wide

    @property
    def kind(self) -> str:
        return _KINDS[self.original.op.removesuffix("Integer").removesuffix("LowBit")]

    @property
    def _stays_narrow(self) -> bool:
        """Whether the layer keeps its weights in the narrower floats of their file."""
        return self.given_weights.is_widened and not self.window

    @property
    def channels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def rank(self) -> int:
        """The lowest rank that the output can have."""
        if self.window:
            return len(self.window["kernel_shape"]) + 2
        return self.original.output.rank or 1

    @property
    def packed_bytes(self) -> int:
        """The rough size of the packed weights on any CPU.

        A group's outputs are padded to a vector, unless the layer is depthwise.
        """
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
        dequantize = self.dequantizers.get(constant)
        if dequantize and len(constant.shape) == 1:
            integers, scale, zero_point = (np.float64(dequantize.constant(n)) for n in range(3))
            return np.asarray((integers - zero_point.reshape(-1)) * scale.reshape(-1))
        return np.asarray(constant.data).astype(np.float64)

    def varies_by_channel(self, value: Value) -> bool:
        """Return whether a value is a constant that varies only along the output's channels."""
        if not value.is_constant or len(value.shape) > self.rank:
            return False
        shape = (1,) * (self.rank - len(value.shape)) + value.shape
        along_channels = shape[1 if self.window else -1]
        return value.size == along_channels and along_channels in (1, self.channels)

    def absorb_bias(self, node: Node, addend: Value) -> bool:
        """Take what `node` adds as the bias, unread, and return whether that was possible.

        It is only possible while nothing else has been fused.
        """
        if (
            self.plain_bias
            or self.folded_bias is not None
            or self.stages
            or addend in self.dequantizers
        ):
            return False
        if not self.varies_by_channel(addend) or addend.size != self.channels:
            return False
        if not addend.is_moderate():
            return False
        self.plain_bias = PlainBias(addend, BiasConversion(is_addend=True), node)
        return True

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
        """Fold a scale and a shift into the weights and bias, and return whether that worked."""
        bias = self.read_bias()
        old_scale = 1.0 if self.scale is None else self.scale
        combined = _composed(old_scale, 0.0 if bias is None else bias, scale, shift)
        if not combined:
            return False
        new_scale, new_bias = combined
        if (scale != 1).any():
            if not self._can_scale(new_scale):
                return False
            self.scale = new_scale
        self.folded_bias = new_bias
        return True

    def _can_scale(self, scale: np.ndarray) -> bool:
        """Return whether the weights stay well within their type's range when they are scaled."""
        if self._stays_narrow:
            return False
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
        """Make the Layer node for the float kernels."""
        return self._layer_node(
            output, self._float_weights(), self._float_bias(), stages=self._stages_attribute
        )

    def _float_weights(self) -> Source:
        """Return the layer's weights, with any folded scale multiplied in."""
        if self.scale is None:
            return self.given_weights.converted(self.conversion.convert, self._stays_narrow)
        weights = self.read_weights()
        factors = self._for_each_channel(self.scale).astype(FLOAT32)

        def scaled() -> Any:
            result = np.empty(weights.shape, weights.dtype)
            with np.errstate(all="ignore"):
                return np.multiply(
                    weights, factors.reshape(*weights.shape[:2], 1, 1, 1), out=result
                )

        return self._lazy_source(scaled)

    def _float_bias(self) -> Source | None:
        if self.folded_bias is not None:
            with np.errstate(over="ignore"):
                return Source.of(self._for_each_channel(self.folded_bias).astype(FLOAT32))
        if self.plain_bias:
            return self.plain_bias.value.converted(self.plain_bias.conversion.convert)
        return None

    @property
    def _stages_attribute(self) -> list[list[Any]]:
        """The stages as a Layer node stores them: each a name, and then its constants in f32."""
        with np.errstate(over="ignore"):
            return [[name, *(np.array(c, FLOAT32) for c in rest)] for name, rest in self.stages]

    def quantized_node(
        self, source: QuantizationParameters, result: QuantizationParameters, output: Value
    ) -> Node | None:
        """Make the Layer node for the integer kernels, or return None if they cannot express it.

        `source` and `result` say how the layer's input and output are quantized.
        """
        dequantize = self.dequantizers.get(self.original.operands[1])
        bounds = self._bounds(result)
        if not dequantize or not bounds or self.scale is not None:
            return None
        integers, scales, zero_points = (np.asarray(dequantize.constant(n)) for n in range(3))
        is_per_axis = scales.size + zero_points.size > 2
        if is_per_axis and dequantize.attributes["axis"] % integers.ndim != self._output_axis:
            return None
        # A deconvolution's groups share the parameters of its axis 1.
        scales = np.resize(scales.astype(FLOAT32), self.channels)
        sum_scales = (np.float32(source.scale) * scales).astype(np.float64)
        all_scales = np.array([scales, sum_scales, sum_scales / result.scale])
        if integers.dtype.itemsize != 1 or not are_normal(all_scales):
            return None
        real_bias = self.read_bias()
        exact_bias = np.zeros(self.channels) if real_bias is None else real_bias / sum_scales
        bias = np.rint(exact_bias)
        if not (abs(bias) < 2**31).all():
            return None
        flip = sign_flip(integers.dtype, source.dtype)
        weights = (self.conversion.arranged(integers).view(np.uint8) ^ flip).view(source.dtype)
        zero_points = (zero_points.view(np.uint8) ^ flip).view(source.dtype)
        zero_points = np.resize(zero_points, self.channels)
        taps = weights.size // self.channels
        if can_overflow(np.zeros(1), taps):
            centred = weights.reshape(self.channels, -1).astype(np.int16) - zero_points[:, None]
            if 255 * abs(centred).sum(1, np.int64).max() >= 2**31 - 128:
                return None

        quantization = {
            "input_scale": source.scale,
            "input_zero_point": source.zero_point,
            "weights_scale": scales,
            "weights_zero_point": zero_points,
            "output_scale": result.scale,
            "output_zero_point": result.zero_point,
            "output_min": bounds[0],
            "output_max": bounds[1],
        }
        lost_steps = abs(exact_bias - bias) * sum_scales / result.scale
        if lost_steps.max() > _NEGLIGIBLE_STEPS or (bias.any() and can_overflow(bias, taps)):
            quantization["exact_bias"] = exact_bias.tolist()
        bias_source = None if real_bias is None else Source.of(bias.astype(np.int32))
        weights_source = self._lazy_source(lambda: weights)
        return self._layer_node(output, weights_source, bias_source, quantization=quantization)

    @property
    def _output_axis(self) -> int:
        """The axis of the operation's own weights that runs over the output channels."""
        if self.original.op == "MatMul":
            return 0 if self.original.attributes.get("transpose_b") else 1
        return 1 if self.original.op == "ConvTranspose" else 0

    def _bounds(self, result: QuantizationParameters) -> tuple[int, int] | None:
        """Return the stages as one clamp of the quantized output, or None if they do more."""
        low, high = float(np.iinfo(result.dtype).min), float(np.iinfo(result.dtype).max)
        for name, constants in self.stages:
            if name not in ("relu", "clamp") or any(np.size(bound) > 1 for bound in constants):
                return None
            real = np.array([np.reshape(bound, ()) for bound in constants or (0, np.inf)])
            least, most = np.rint(real / result.scale) + result.zero_point
            low, high = max(low, least), min(high, most)
        return (int(low), int(high)) if low < high else None

    def _for_each_channel(self, constant: np.ndarray) -> np.ndarray:
        return np.broadcast_to(constant, self.channels)

    def _lazy_source(self, arranged: Callable[[], np.ndarray]) -> Source:
        """Hash weights that are made again only to be packed, so that no second copy is held."""
        conversion = self.conversion

        def load() -> np.ndarray:
            return conversion.merged(arranged())

        return replace(Source.of(load()), load=load)

    def _layer_node(self, output: Value, weights: Source, bias: Source | None, **rest: Any) -> Node:
        """Make a Layer node with these tensors. `rest` are its further attributes."""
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
    """Return (x * factor + addend) * scale + shift as one scale and one shift.

    Return None if regrouping the constants could change the results.
    """
    if not is_moderate(factor, addend) or cancels(addend * scale, shift):
        return None
    combined = factor * scale, addend * scale + shift
    return combined if is_moderate(*combined) else None
