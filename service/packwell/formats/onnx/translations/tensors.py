"""The operators that make, reshape, move and index tensors."""

from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.translator import Made, Table, Translator, direct, integers, listed
from packwell.graph.ir import BOOL, FLOAT32, INT64, Value


def _dropout(
    t: Translator, x: Value, ratio: Value | None = None, training: Value | None = None
) -> Made:
    if training and (training.data is None or training.data.any()):
        raise UnsupportedParameter(
            "training_mode must be a constant false: training is not supported"
        )
    kept = Value.of(1, np.bool_ if t.opset >= 10 else x.dtype)
    return [x, t.node("Expand", kept, t.Shape(x))]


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
    sizes = sizes or integers(attributes.pop("split", None))
    count = len(t.outputs)
    if attributes.setdefault("num_outputs", count) != count:
        raise InvalidParameter(f"num_outputs is {attributes['num_outputs']}, but it has {count}")
    return t.several("Split", [x, sizes], [x.dtype] * count, **attributes)


def _pad(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Made:
    if t.opset < 11:
        inputs = (integers(attributes.pop("pads")), Value.of(attributes.pop("value", 0), x.dtype))
    return t.node("Pad", x, *inputs, **attributes)


def _diagonals(t: Translator, x: Value) -> Value:
    """For each element of a matrix like `x`, its column less its row."""
    return t.compute(["sub", t.positions(x, -1), t.Unsqueeze(t.positions(x, -2), [1])])


def _triangle(t: Translator, x: Value, k: Value | None = None, *, upper: int = 1) -> Made:
    sides = [_diagonals(t, x), t.Reshape(k, []) if k else 0]
    outside = t.compute(["less", *(sides if upper else sides[::-1])], BOOL)
    return t.compute(["where", outside, 0, x], x.dtype)


def _eye(t: Translator, x: Value, *, dtype: np.dtype | None = None, k: int = 0) -> Made:
    return t.compute(["equal", _diagonals(t, x), k], dtype or x.dtype)


def _one_hot(t: Translator, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Made:
    at, count = t.Unsqueeze(t.Cast(indices, to=INT64), [-1]), t.Cast(t.Reshape(depth, []), to=INT64)
    place = ["where", ["less", at, 0], ["add", at, count], at]
    is_hot = t.compute(["equal", place, t.Range(0, count, 1)], BOOL)
    return t.moved(t.Where(is_hot, t.Gather(values, 1), t.Gather(values, 0)), -1, axis)


def _reverse_sequence(
    t: Translator, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Made:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidParameter("batch_axis and time_axis must be 0 and 1, in either order")
    now, end = t.positions(x, time_axis), t.Unsqueeze(lengths, [1])
    source = t.compute(["where", ["less", now, end], ["sub", ["sub", end, now], 1], now])
    taken = t.GatherND(t.moved(x, batch_axis, 0), t.Unsqueeze(source, [2]), batch_dims=1)
    return t.moved(taken, 0, batch_axis)


def _tensor_scatter(
    t: Translator,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Made:
    rows = t.Unsqueeze(t.positions(update, 0), [1])
    places = t.Add(
        t.Unsqueeze(starts, [1]) if starts else t.Mul(rows, 0), t.positions(update, axis)
    )
    places = t.Mod(places, t.size(cache, axis)) if mode == "circular" else places
    pairs = (t.Unsqueeze(each, [2]) for each in (t.Expand(rows, t.Shape(places)), places))
    made = t.ScatterND(t.moved(cache, axis, 1), t.Concat(*pairs, axis=2), t.moved(update, axis, 1))
    return t.moved(made, 1, axis)


_AS_THEY_ARE = """Col2Im Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Range
    Reshape ScatterElements ScatterND SpaceToDepth Tile Transpose"""

TRANSLATIONS: Table = {
    **{op: direct(op) for op in _AS_THEY_ARE.split()},
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "EyeLike": _eye,
    "Identity": lambda t, x: x,
    "OneHot": _one_hot,
    "Pad": _pad,
    "ReverseSequence": _reverse_sequence,
    "Scatter": direct("ScatterElements"),
    "Shape": _shape,
    "Size": lambda t, x: t.ReduceProd(t.Shape(x), keepdims=0),
    "Slice": listed("Slice", "starts", "ends", "axes"),
    "Split": _split,
    "Squeeze": listed("Squeeze", "axes"),
    "TensorScatter": _tensor_scatter,
    "Trilu": _triangle,
    "Unsqueeze": listed("Unsqueeze", "axes"),
}
