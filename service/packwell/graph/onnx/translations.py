"""The importer's table of ONNX operators, each in terms of the IR's few operations.

A translation takes the node's inputs, and its attributes as keywords. Most operators that the IR
has as they are need only their name listed.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.ir import Graph, Node, Port, Value
from packwell.graph.lowering.builder import FLOAT32, INT64, flattened
from packwell.graph.lowering.windows import Windows

Made = Value | Sequence[Value]
Body = Callable[[Sequence[np.dtype]], Graph]
"""Imports a subgraph, given the types of its inputs."""


class Translator:
    """Collects the nodes that stand for one ONNX node."""

    def __init__(self, label: str, opset: int, outputs: Sequence[str]) -> None:
        self.label, self.opset, self.outputs = label, opset, outputs
        self.nodes: list[Node] = []
        self.captured: list[Value] = []  # the outer values that the node's bodies read

    def several(
        self, op: str, inputs: Sequence[Value | None], dtypes: Sequence[np.dtype], **attributes: Any
    ) -> list[Value]:
        outputs = [Value(dtype) for dtype in dtypes]
        self.nodes.append(Node(op, list(inputs), outputs, attributes, self.label))
        return outputs

    def node(self, op: str, x: Value, *others: Value | None, **attributes: Any) -> Value:
        """Add a node whose result has the type of `x`, or that of its `dtype` attribute."""
        dtype = np.dtype(attributes.get("dtype", x.dtype))
        return self.several(op, [x, *others], [dtype], **attributes)[0]

    def compute(self, expression: list[Any], dtype: np.dtype | None = None) -> Value:
        formula, leaves = flattened(expression)
        inputs = [leaf if isinstance(leaf, Value) else Value.of(leaf, FLOAT32) for leaf in leaves]
        made = inputs[0].dtype if dtype is None else dtype
        return self.node("Map", *inputs, formula=formula, dtype=made.name)


def _function(name: str, dtype: np.dtype | None = None) -> Callable[..., Made]:
    return lambda t, *operands: t.compute([name, *operands], dtype)


def _variadic(name: str) -> Callable[..., Made]:
    return lambda t, *operands: reduce(lambda x, y: t.compute([name, x, y]), operands)


def _listed(op: str, *names: str, **fixed: Any) -> Callable[..., Made]:
    """Translate an operator whose inputs after the first were attributes in older opsets."""

    def translate(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Made:
        older = [_integers(attributes.pop(name, None)) for name in names]
        return t.node(op, x, *(inputs or older), **attributes, **fixed)

    return translate


def _integers(numbers: Sequence[int] | None) -> Value | None:
    return None if numbers is None else Value.of(numbers, INT64)


def _clip(
    t: Translator, x: Value, low: Value | None = None, high: Value | None = None, **older: float
) -> Made:
    whole = x.dtype.kind != "f"
    least, most = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if whole else (-np.inf, np.inf)
    dtype = x.dtype if whole else FLOAT32
    low = low or Value.of(older.get("min", least), dtype)
    return t.compute(["clamp", x, low, high or Value.of(older.get("max", most), dtype)])


def _power(t: Translator, x: Value, y: Value) -> Made:
    exact: dict[float, list[Any]] = {
        0.5: ["pow_half", x],
        2: ["mul", x, x],
        3: ["mul", ["mul", x, x], x],
    }
    if y.data is not None and not y.data.ndim and y.data.item() in exact and x.dtype.kind == "f":
        return t.compute(exact[y.data.item()])
    return t.compute(["pow", x, y])


def _elu(t: Translator, x: Value, *, alpha: float = 1.0) -> Made:
    return t.compute(["where", ["less", x, 0], ["affine", ["exp", x], alpha, -alpha], x])


def _dropout(
    t: Translator, x: Value, ratio: Value | None = None, training: Value | None = None
) -> Made:
    if training and (training.data is None or training.data.any()):
        raise UnsupportedParameter(
            "training_mode must be a constant false: training is not supported"
        )
    kept = Value.of(1, np.bool_ if t.opset >= 10 else x.dtype)
    return [x, t.node("Expand", kept, _shape(t, x))]


def _shape(t: Translator, x: Value, **attributes: int) -> Value:
    return t.several("Shape", [x], [INT64], **attributes)[0]


def _constant_of_shape(t: Translator, shape: Value, *, value: np.ndarray | None = None) -> Made:
    if value is not None and value.size != 1:
        raise InvalidParameter(f"value has shape {list(value.shape)}, and must be one number")
    return t.node("Expand", Value.of(np.float32(0) if value is None else value.flat[0]), shape)


def _constant(t: Translator, **attributes: Any) -> Made:
    if len(attributes) != 1:
        raise InvalidParameter(f"it has the attributes {list(attributes)}, and must have one")
    ((name, value),) = attributes.items()
    return Value.of(value, None if name == "value" else INT64 if "int" in name else FLOAT32)


def _split(t: Translator, x: Value, sizes: Value | None = None, **attributes: Any) -> Made:
    sizes = sizes or _integers(attributes.pop("split", None))
    count = len(t.outputs)
    if attributes.setdefault("num_outputs", count) != count:
        raise InvalidParameter(f"num_outputs is {attributes['num_outputs']}, but it has {count}")
    return t.several("Split", [x, sizes], [x.dtype] * count, **attributes)


def _pad(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Made:
    if t.opset < 11:
        inputs = (_integers(attributes.pop("pads")), Value.of(attributes.pop("value", 0), x.dtype))
    return t.node("Pad", x, *inputs, **attributes)


def _resize(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Made:
    if t.opset < 11:
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "opset_10"}
    # The region of interest counts only in tf_crop_and_resize, which is refused.
    return t.node("Resize", x, *(inputs if t.opset < 11 else inputs[1:]), **attributes)


def _softmax(t: Translator, x: Value, *, axis: int | None = None, log: int = 0) -> Made:
    default = 1 if t.opset < 13 else -1
    axis = default if axis is None else axis
    return t.node("Softmax", x, axis=axis, flatten=int(t.opset < 13), log=log)


def _arg_extreme(function: str, t: Translator, x: Value, **attributes: int) -> Made:
    return t.several("ArgExtreme", [x], [INT64], function=function, **attributes)


def _layer_normalization(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Made:
    return t.several("LayerNormalization", [x, *inputs], [x.dtype, FLOAT32, FLOAT32], **attributes)


def _gemm(t: Translator, a: Value, b: Value, c: Value | None = None, **attributes: Any) -> Made:
    if b.rank not in (2, None):
        raise InvalidParameter(f"B has rank {b.rank}, and must be a matrix")
    alpha, beta = attributes.get("alpha", 1), attributes.get("beta", 1)
    flips = {"transpose_a": attributes.get("transA", 0), "transpose_b": attributes.get("transB", 0)}
    y = t.node("MatMul", a, b, **flips)
    if alpha != 1:
        y = t.compute(["mul", y, alpha])
    if c is None or beta == 0:
        return y
    return t.compute(["add", y, c if beta == 1 else t.compute(["mul", c, beta])])


def _filter(
    op: str, t: Translator, x: Value, w: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    window = {name: value for name, value in attributes.items() if name != "group"}
    if w.rank is not None:
        Windows(**{"kernel_shape": [1] * (w.rank - 2), **window})
    return t.node(op, x, w, bias, **attributes)


def _max_pool(t: Translator, x: Value, **attributes: Any) -> Made:
    wanted = len(t.outputs) > 1 and bool(t.outputs[1])
    return t.several("MaxPool", [x], [x.dtype, INT64][: 1 + wanted], indices=wanted, **attributes)


def _quantize(
    t: Translator, x: Value, scale: Value, zero_point: Value | None = None, **attributes: Any
) -> Value:
    zero_point = zero_point or Value.of(0, attributes.get("output_dtype", np.uint8))
    axis, dtype = attributes.get("axis", 1), zero_point.dtype
    return t.node("Quantize", x, scale, zero_point, axis=axis, dtype=dtype.name)


def _dequantize(
    t: Translator, x: Value, scale: Value, zero_point: Value | None = None, **attributes: Any
) -> Value:
    zero_point = zero_point or Value.of(0, x.dtype)
    axis, dtype = attributes.get("axis", 1), attributes.get("output_dtype", scale.dtype)
    return t.node("Dequantize", x, scale, zero_point, axis=axis, dtype=dtype.name)


def _quantized_conv(t: Translator, *inputs: Value, **attributes: Any) -> Made:
    """Decompose QLinearConv, so that the passes have one form to turn into an integer layer."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *rest = inputs
    weights = _dequantize(t, w, w_scale, w_zero, axis=0)
    weights.rank, bias = w.rank, next(iter(rest), None)
    if bias:
        bias = _dequantize(t, bias, t.compute(["mul", x_scale, w_scale]), axis=0)
    y = _filter("Conv", t, _dequantize(t, x, x_scale, x_zero), weights, bias, **attributes)
    return _quantize(t, y, y_scale, y_zero)


def _control_flow(
    t: Translator, op: str, inputs: Sequence[Value | None], made: Sequence[Port], **attributes: Any
) -> Made:
    if len(t.outputs) > len(made):
        raise InvalidParameter(f"it has {len(t.outputs)} outputs, and its body gives {len(made)}")
    dtypes = [port.value.dtype for port in made]
    return t.several(op, [*inputs, *t.captured], dtypes, captured=len(t.captured), **attributes)


def _check_types(made: Sequence[Port], wanted: Sequence[np.dtype], what: str) -> None:
    if (found := [port.value.dtype for port in made]) != list(wanted):
        given, rule = ([dtype.name for dtype in each] for each in (found, wanted))
        raise InvalidParameter(f"{what} have the types {given}, and must have {rule}")


def _if(t: Translator, condition: Value, *, then_branch: Body, else_branch: Body) -> Made:
    first, second = then_branch([]), else_branch([])
    _check_types(second.outputs, [p.value.dtype for p in first.outputs], "else_branch's outputs")
    return _control_flow(t, "If", [condition], first.outputs, then_branch=first, else_branch=second)


def _loop(t: Translator, *inputs: Value, body: Body) -> Made:
    carried = [_BOOL, *(value.dtype for value in inputs[2:])]
    graph = body([INT64, *carried])
    _check_types(graph.outputs[: len(carried)], carried, "its body's first outputs")
    return _control_flow(t, "Loop", inputs, graph.outputs[1:], body=graph)


def _scan(t: Translator, *inputs: Value, body: Body, num_scan_inputs: int, **lists: Any) -> Made:
    if not 0 < num_scan_inputs <= len(inputs):
        raise InvalidParameter(f"num_scan_inputs is {num_scan_inputs}, of {len(inputs)} inputs")
    dtypes, carried = [value.dtype for value in inputs], len(inputs) - num_scan_inputs
    graph = body(dtypes)
    _check_types(graph.outputs[:carried], dtypes[:carried], "its body's first outputs")
    for name, numbers in lists.items():
        count = num_scan_inputs if "input" in name else len(graph.outputs) - carried
        if len(numbers) != count:
            raise InvalidParameter(f"{name} {numbers} must be {count} numbers")
    lists["num_scan_inputs"] = num_scan_inputs
    return _control_flow(t, "Scan", inputs, graph.outputs, body=graph, **lists)


def _top_k(t: Translator, x: Value, count: Value | None = None, **attributes: Any) -> Made:
    count = count or _integers([attributes.pop("k")])
    return t.several("TopK", [x, count], [x.dtype, INT64], **attributes)


def _indices(op: str) -> Callable[..., Made]:
    return lambda t, *inputs, **attributes: t.several(op, inputs, [INT64], **attributes)


def _direct(op: str, **fixed: Any) -> Callable[..., Made]:
    return lambda t, *inputs, **attributes: t.node(op, *inputs, **attributes, **fixed)


_BOOL = np.dtype(np.bool_)
_FUNCTIONS = "Abs Add Ceil Div Erf Exp Floor Log Mul Neg Relu Round Sigmoid Softplus Sqrt Sub Tanh"
_OPERATIONS = """AveragePool BatchNormalization Compress Concat DepthToSpace Expand Flatten
    Gather InstanceNormalization MatMul MaxUnpool Range Reshape SpaceToDepth Tile Transpose"""

TRANSLATIONS: dict[str, Callable[..., Made]] = {
    **{op: _function(op.lower()) for op in _FUNCTIONS.split()},
    **{op: _direct(op) for op in _OPERATIONS.split()},
    "ArgMax": partial(_arg_extreme, "max"),
    "ArgMin": partial(_arg_extreme, "min"),
    "Cast": lambda t, x, to: x if to == x.dtype else t.compute(["cast", x], to),
    "Clip": _clip,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": partial(_filter, "Conv"),
    "ConvTranspose": partial(_filter, "ConvTranspose"),
    "DequantizeLinear": _dequantize,
    "Dropout": _dropout,
    "Elu": _elu,
    "Equal": _function("equal", _BOOL),
    "Gelu": lambda t, x, approximate="": t.compute(["gelu" + "_tanh" * (approximate == "tanh"), x]),
    "Gemm": _gemm,
    "GlobalAveragePool": _direct("GlobalPool", function="mean"),
    "GlobalMaxPool": _direct("GlobalPool", function="max"),
    "Greater": lambda t, x, y: t.compute(["less", y, x], _BOOL),
    "HardSigmoid": lambda t, x, alpha=0.2, beta=0.5: t.compute(["hard_sigmoid", x, alpha, beta]),
    "HardSwish": _function("hard_swish"),
    "Identity": lambda t, x: x,
    "If": _if,
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": lambda t, x, alpha=0.01: t.compute(["prelu", x, alpha]),
    "Less": _function("less", _BOOL),
    "LogSoftmax": partial(_softmax, log=1),
    "Loop": _loop,
    "Max": _variadic("max"),
    "MaxPool": _max_pool,
    "Min": _variadic("min"),
    "Mish": lambda t, x: t.compute(["mul", x, ["tanh", ["softplus", x]]]),
    "NonMaxSuppression": _indices("NonMaxSuppression"),
    "NonZero": _indices("NonZero"),
    "PRelu": _function("prelu"),
    "Pad": _pad,
    "Pow": _power,
    "QLinearConv": _quantized_conv,
    "QuantizeLinear": _quantize,
    "Reciprocal": lambda t, x: t.compute(["div", 1, x], x.dtype),
    "ReduceMax": _listed("Reduce", "axes", function="max"),
    "ReduceMean": _listed("Reduce", "axes", function="mean"),
    "ReduceMin": _listed("Reduce", "axes", function="min"),
    "ReduceSum": _listed("Reduce", "axes", function="add"),
    "Resize": _resize,
    "Scan": _scan,
    "Shape": _shape,
    "Slice": _listed("Slice", "starts", "ends", "axes"),
    "Softmax": _softmax,
    "Split": _split,
    "Squeeze": _listed("Squeeze", "axes"),
    "Sum": _variadic("add"),
    "TopK": _top_k,
    "Unsqueeze": _listed("Unsqueeze", "axes"),
    "Upsample": _resize,
    "Where": lambda t, condition, x, y: t.compute(["where", condition, x, y], x.dtype),
}
