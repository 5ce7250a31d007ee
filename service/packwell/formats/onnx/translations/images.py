"""Pooling, resizing and sampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.precision import widened
from packwell.formats.onnx.translator import Made, Table, Translator, direct
from packwell.graph.ir import FLOAT32, INT64, Value


def _max_pool(t: Translator, x: Value, **attributes: Any) -> Made:
    wanted = len(t.outputs) > 1 and bool(t.outputs[1])
    return t.several("MaxPool", [x], [x.dtype, INT64][: 1 + wanted], indices=wanted, **attributes)


def p_norm(t: Translator, x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """Return a norm in the working type of `x`. `total` sums the powers."""
    if p < 1:
        raise InvalidParameter(f"p is {p}, and must be 1 or more")
    powers = t.Pow(t.Abs(widened(t, x)), float(p))
    return t.Pow(total(powers), 1 / p)


def _lp_pool(t: Translator, x: Value, *, p: int = 2, **window: Any) -> Made:
    sums = partial(t.node, "AveragePool", **window, count_include_pad=1, divides=0)
    return t.CastLike(p_norm(t, x, p, sums), x)


def _global_lp_pool(t: Translator, x: Value, *, p: int = 2) -> Made:
    return t.CastLike(p_norm(t, x, p, partial(t.node, "GlobalPool", function="add")), x)


def _resize(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Made:
    if t.opset < 11:
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "opset_10"}
        scales = inputs[0] if inputs else Value.of(attributes.pop("scales"), FLOAT32)
        return t.node("Resize", x, scales, **attributes)
    roi, scales, sizes, *_ = *inputs, None, None, None
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return t.node("Resize", x, scales, sizes, roi if crops else None, **attributes)


def _grid_sample(
    t: Translator, x: Value, grid: Value, *, mode: str = "linear", **given: Any
) -> Made:
    return t.node("GridSample", x, grid, mode=mode.removeprefix("bi"), **given)


def _roi_align(t: Translator, x: Value, boxes: Value, images: Value, **attributes: Any) -> Made:
    default = "output_half_pixel" if t.opset < 16 else "half_pixel"
    attributes.setdefault("coordinate_transformation_mode", default)
    y = t.node("RoiAlign", widened(t, x), widened(t, boxes), images, **attributes)
    return t.CastLike(y, x)


TRANSLATIONS: Table = {
    "AveragePool": direct("AveragePool"),
    "GlobalAveragePool": direct("GlobalPool", function="mean"),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": direct("GlobalPool", function="max"),
    "GridSample": _grid_sample,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": direct("MaxUnpool"),
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Upsample": _resize,
}
