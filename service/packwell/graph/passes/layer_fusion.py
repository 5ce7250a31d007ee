"""Turns convolutions and matrix products with constant weights into Layer nodes.

A layer fuses what follows it: first scales and shifts, into its weights and bias; then either the
quantization round it, or activations and a residual sum, into its epilogue.
"""

from dataclasses import replace

import numpy as np

from packwell.graph.ir import FLOAT32, Graph, Node, Value, pointwise
from packwell.graph.load_meter import LoadMeter
from packwell.graph.magnitudes import is_moderate, largest
from packwell.graph.operations.layers import layer_identity
from packwell.graph.passes.fused_layer import FusedLayer
from packwell.graph.passes.integer_layer import IntegerLayer
from packwell.graph.passes.low_bit_layer import LowBitLayer
from packwell.graph.passes.quantization import QuantizationParameters
from packwell.operators.parameters import error_context
from packwell_kernels.codegen.math_functions import FUNCTIONS
from packwell_kernels.gemm.epilogue import RESIDUAL, Stage

_MAX_STAGES = 6
_LAYERS = (FusedLayer, IntegerLayer, LowBitLayer)


def fuse_layers(
    graph: Graph, dequantizers: dict[Value, Node], meter: LoadMeter, fuse: bool
) -> None:
    """Make the layers, and with `fuse` let them absorb their neighbours.

    `dequantizers` has the Dequantize node of each dequantized constant.
    """
    fuser = _Fuser(graph, meter)
    # Backwards, so that of two layers that meet in a sum, the one that runs last takes it.
    for node in reversed(graph.nodes):
        with error_context(node.label):
            if fused := next(filter(None, (kind.of(node, dequantizers) for kind in _LAYERS)), None):
                fuser.replace(node, fused, fuse)
    graph.nodes = [new for node in graph.nodes for new in fuser.replacements.get(node, [node])]
    graph.prune()


class _Fuser:
    """Collects, in `replacements`, the nodes that take the place of each fused node."""

    def __init__(self, graph: Graph, meter: LoadMeter) -> None:
        self._producers = graph.producers()
        self._consumers = graph.consumers()
        self._meter = meter
        self._charged: set[object] = set()
        self.replacements: dict[Node, list[Node]] = {}

    def replace(self, node: Node, fused: FusedLayer, fuse: bool) -> None:
        """Fuse the chain that follows `node`, and put the layer in place of its last node."""
        self._meter.charge_numpy(fused.work)
        chain = self._absorb_neighbours(node, fused) if fuse else [node]
        fused.readers = self._consumers[chain[-1].output]
        quantize = self._follower(chain[-1])
        nodes = self._quantized_nodes(fused, quantize)
        if quantize and nodes:
            chain.append(quantize)
        else:
            nodes = [fused.node(chain[-1].output)]
        self.replacements |= {absorbed: [] for absorbed in chain}
        self.replacements[chain[-1]] = nodes
        if (identity := layer_identity(nodes[0])) not in self._charged:  # Equal layers pack once.
            self._charged.add(identity)
            self._meter.charge_weights(fused.packed_bytes)
        self._meter.charge_weights(4 * fused.channels * (1 + 2 * len(fused.stages)))

    def _absorb_neighbours(self, node: Node, fused: FusedLayer) -> list[Node]:
        """Fuse what the layer can take, and return the chain of `node` and the fused followers."""
        chain = [node]
        if isinstance(fused, IntegerLayer):
            chain += self._dequantization(node, fused)
            if len(chain) == 1:  # The epilogue's other stages need floats.
                return chain
        else:
            self._absorb_padding(fused)
        while (follower := self._follower(chain[-1])) and _absorb(
            fused, follower, chain[-1].output
        ):
            self._meter.charge_numpy(fused.channels if fused.stages else fused.given_weights.size)
            chain.append(follower)
        return chain

    def _quantized_nodes(self, fused: FusedLayer, quantize: Node | None) -> list[Node]:
        """Return the nodes for a layer between a Dequantize and a Quantize, or [] if it is none."""
        result = QuantizationParameters.of(quantize, "Quantize")
        dequantize = self._producers.get(fused.x)
        source = QuantizationParameters.of(dequantize, "Dequantize")
        if isinstance(fused, IntegerLayer) or not (quantize and result and dequantize and source):
            return []
        return _quantized_layer(replace(fused, x=dequantize.operands[0]), source, result, quantize)

    def _dequantization(self, node: Node, fused: IntegerLayer) -> list[Node]:
        """Fuse the cast and the scaling that follow an integer layer, and return those nodes."""
        cast = self._follower(node)
        if not cast or cast.function != "cast" or cast.output.dtype != FLOAT32:
            return []
        if not (scaling := self._follower(cast)) or scaling.function != "mul":
            return []
        (factor,) = (value for value in scaling.operands if value is not cast.output)
        return [cast, scaling] if fused.absorb_scale(factor, self._producers) else []

    def _follower(self, node: Node) -> Node | None:
        """Return the only reader of the node's output, unless another layer has absorbed it."""
        readers = self._consumers[node.output]
        return readers[0] if len(readers) == 1 and readers[0] not in self.replacements else None

    def _absorb_padding(self, fused: FusedLayer) -> None:
        """Turn a Pad with zeros before a convolution into the convolution's own padding."""
        pad = self._producers.get(fused.x)
        if fused.kind != "convolution2d" or fused.window.get("auto_pad", "").startswith("SAME"):
            return
        if not pad or pad.op != "Pad" or pad.attributes.get("mode", "constant") != "constant":
            return
        amounts = pad.constant(1)
        fill = pad.constant(2) if pad.input(2) else np.zeros(1)
        if amounts is None or fill is None or fill.any() or pad.input(3):
            return
        # Padding's zeros would make NaNs of weights that are not finite.
        if not fused.given_weights.is_moderate() and not np.isfinite(largest(fused.read_weights())):
            return
        if amounts.size != 2 * fused.rank or amounts.min() < 0:
            return
        sides = amounts.reshape(2, -1)
        if not sides[:, :2].any():  # A convolution cannot pad the batch or the channels.
            pads = sides[:, 2:].reshape(-1) + (fused.window.get("pads") or 0)
            fused.window |= {"pads": pads.tolist(), "auto_pad": "NOTSET"}
            fused.x = pad.operands[0]


def _quantized_layer(
    fused: FusedLayer,
    source: QuantizationParameters,
    result: QuantizationParameters,
    quantize: Node,
) -> list[Node]:
    """Return the nodes that compute the layer on integers, or [] if the kernels cannot."""
    # The kernels write the type that they read. The other 8-bit type is 128 away.
    shift = int(np.iinfo(result.dtype).min) - int(np.iinfo(source.dtype).min)
    output = Value(source.dtype, quantize.output.rank) if shift else quantize.output
    written = QuantizationParameters(source.dtype, result.scale, result.zero_point - shift)
    layer = fused.quantized_node(source, written, output)
    if not layer:
        return []
    if not shift:
        return [layer]
    return [layer, pointwise("add", [output, Value.of(shift)], quantize.output, quantize.label)]


def _absorb(fused: FusedLayer, node: Node, x: Value) -> bool:
    """Fuse `node`, which reads the layer's output `x`, if it can. Return whether it did."""
    if node.function is None or node.output.dtype != x.dtype or len(fused.stages) >= _MAX_STAGES:
        return False
    others = [value for value in node.operands if value is not x]
    if node.function == "add" and not others[0].is_constant and fused.residual is None:
        fused.residual = others[0]
        fused.stages.append(Stage(RESIDUAL))
        return True
    if node.function == "add" and fused.absorb_bias(node, others[0]):
        return True
    if not all(map(fused.varies_by_channel, others)):
        return False
    constants = [fused.exact(value).reshape(-1) for value in others]
    if (affine := _as_affine(node.function, constants, node.inputs[0] is x)) is not None:
        fused.absorb_affine(node, *affine)
    elif node.function in ("min", "max") and not np.isnan(constants[0]).any():
        bounds = (constants[0], np.inf) if node.function == "max" else (-np.inf, constants[0])
        fused.stages.append(Stage("clamp", bounds))
    elif node.function in FUNCTIONS and node.inputs[0] is x:
        fused.stages.append(Stage(node.function, tuple(constants)))
    else:
        return False
    return True


def _as_affine(
    function: str, constants: list[np.ndarray], x_first: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the scale and shift that a function of x and constants amounts to.

    Return None if it is no such function, or if they are not moderate.
    """
    one, zero = np.array(1.0), np.array(-0.0)  # Adding -0 keeps the sign of a zero.
    match function, constants, x_first:
        case "neg", [], _:
            pair = -one, zero
        case "add", [addend], _:
            pair = one, addend
        case "sub", [other], _:
            pair = (one, -other) if x_first else (-one, other)
        case "mul", [factor], _:
            pair = factor, zero
        case "div", [divisor], True if divisor.all() and is_moderate(divisor):
            pair = 1 / divisor, zero
        case "affine", [factor, addend], True:
            pair = factor, addend
        case _:
            return None
    return pair if is_moderate(*pair) else None
