"""Translates the operators that make, reshape, move and index tensors."""

from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.translator import (
    Outputs,
    Translations,
    Translator,
    attributes_as_inputs,
    int64_constant,
    one_to_one,
)
from packwell.graph.ir import BOOL, FLOAT32, INT64, Value


def _dropout(
    t: Translator, x: Value, ratio: Value | None = None, training: Value | None = None
) -> Outputs:
    """Translate Dropout for inference: the input is unchanged, and the mask keeps everything."""
    if training and (training.data is None or training.data.any()):
        raise UnsupportedParameter(
            "training_mode must be a constant false: training is not supported"
        )
    mask_value = Value.of(1, np.bool_ if t.opset >= 10 else x.dtype)
    return [x, t.node("Expand", mask_value, t.Shape(x))]


def _shape(t: Translator, x: Value, **attributes: int) -> Value:
    return t.add_node("Shape", [x], [INT64], **attributes)[0]


def _constant_of_shape(t: Translator, shape: Value, *, value: np.ndarray | None = None) -> Outputs:
    if value is not None and value.size != 1:
        raise InvalidParameter(f"value has shape {list(value.shape)}, and must be one number")
    return t.node("Expand", Value.of(np.float32(0) if value is None else value.flat[0]), shape)


def _constant(t: Translator, **attributes: Any) -> Outputs:
    if len(attributes) != 1:
        raise InvalidParameter(f"it has the attributes {list(attributes)}, and must have one")
    ((name, value),) = attributes.items()
    if name == "value":
        return Value.of(value)
    return Value.of(value, INT64 if name in ("value_int", "value_ints") else FLOAT32)


def _split(t: Translator, x: Value, sizes: Value | None = None, **attributes: Any) -> Outputs:
    sizes = sizes or int64_constant(attributes.pop("split", None))
    count = len(t.outputs)
    if attributes.setdefault("num_outputs", count) != count:
        raise InvalidParameter(f"num_outputs is {attributes['num_outputs']}, but it has {count}")
    return t.add_node("Split", [x, sizes], [x.dtype] * count, **attributes)


def _pad(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Outputs:
    """Translate Pad, whose amounts and value were attributes before opset 11."""
    if t.opset < 11:
        inputs = (
            int64_constant(attributes.pop("pads")),
            Value.of(attributes.pop("value", 0), x.dtype),
        )
    return t.node("Pad", x, *inputs, **attributes)


def _diagonals(t: Translator, x: Value) -> Value:
    """Return a matrix like `x` in which each element is its column minus its row."""
    return t.compute(["sub", t.positions(x, -1), t.Unsqueeze(t.positions(x, -2), [1])])


def _triangle(t: Translator, x: Value, k: Value | None = None, *, upper: int = 1) -> Outputs:
    diagonals = _diagonals(t, x)
    edge = t.Reshape(k, []) if k else 0
    outside = t.compute(["less", diagonals, edge] if upper else ["less", edge, diagonals], BOOL)
    return t.compute(["where", outside, 0, x], x.dtype)


def _eye(t: Translator, x: Value, *, dtype: np.dtype | None = None, k: int = 0) -> Outputs:
    return t.compute(["equal", _diagonals(t, x), k], dtype or x.dtype)


def _one_hot(
    t: Translator, indices: Value, depth: Value, values: Value, *, axis: int = -1
) -> Outputs:
    index = t.Unsqueeze(t.Cast(indices, to=INT64), [-1])
    count = t.Cast(t.Reshape(depth, []), to=INT64)
    place = ["where", ["less", index, 0], ["add", index, count], index]
    is_hot = t.compute(["equal", place, t.Range(0, count, 1)], BOOL)
    return t.move_axis(t.Where(is_hot, t.Gather(values, 1), t.Gather(values, 0)), -1, axis)


def _reverse_sequence(
    t: Translator, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Outputs:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidParameter("batch_axis and time_axis must be 0 and 1, in either order")
    time = t.positions(x, time_axis)
    end = t.Unsqueeze(lengths, [1])
    source = t.compute(["where", ["less", time, end], ["sub", ["sub", end, time], 1], time])
    taken = t.GatherND(t.move_axis(x, batch_axis, 0), t.Unsqueeze(source, [2]), batch_dims=1)
    return t.move_axis(taken, 0, batch_axis)


def _tensor_scatter(
    t: Translator,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Outputs:
    """Write each batch entry's update into a key-value cache, from that entry's start on."""
    rows = t.Unsqueeze(t.positions(update, 0), [1])
    first = t.Unsqueeze(starts, [1]) if starts else t.Mul(rows, 0)
    places = t.Add(first, t.positions(update, axis))
    if mode == "circular":
        places = t.Mod(places, t.size(cache, axis))
    pairs = (t.Unsqueeze(indices, [2]) for indices in (t.Expand(rows, t.Shape(places)), places))
    updated = t.ScatterND(
        t.move_axis(cache, axis, 1), t.Concat(*pairs, axis=2), t.move_axis(update, axis, 1)
    )
    return t.move_axis(updated, 1, axis)


_SAME_IN_THE_IR = """Col2Im Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Range
    Reshape ScatterElements ScatterND SpaceToDepth Tile Transpose"""

TRANSLATIONS: Translations = {
    **{op: one_to_one(op) for op in _SAME_IN_THE_IR.split()},
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "EyeLike": _eye,
    "Identity": lambda t, x: x,
    "OneHot": _one_hot,
    "Pad": _pad,
    "ReverseSequence": _reverse_sequence,
    "Scatter": one_to_one("ScatterElements"),
    "Shape": _shape,
    "Size": lambda t, x: t.ReduceProd(t.Shape(x), keepdims=0),
    "Slice": attributes_as_inputs("Slice", "starts", "ends", "axes"),
    "Split": _split,
    "Squeeze": attributes_as_inputs("Squeeze", "axes"),
    "TensorScatter": _tensor_scatter,
    "Trilu": _triangle,
    "Unsqueeze": attributes_as_inputs("Unsqueeze", "axes"),
}
