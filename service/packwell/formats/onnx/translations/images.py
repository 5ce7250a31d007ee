"""Translates the operators that pool, resize and sample images."""

from functools import partial
from typing import Any

from packwell.formats.onnx.translations.precision import widened
from packwell.formats.onnx.translations.reductions import p_norm
from packwell.formats.onnx.translator import Outputs, Translations, Translator, one_to_one
from packwell.graph.ir import FLOAT32, INT64, Value


def _max_pool(t: Translator, x: Value, **attributes: Any) -> Outputs:
    has_indices = t.wants(1)
    types = [x.dtype, INT64] if has_indices else [x.dtype]
    return t.add_node("MaxPool", [x], types, indices=has_indices, **attributes)


def _lp_pool(t: Translator, x: Value, *, p: int = 2, **window: Any) -> Outputs:
    sums = partial(t.node, "AveragePool", **window, count_include_pad=1, divides=0)
    return t.CastLike(p_norm(t, x, p, sums), x)


def _global_lp_pool(t: Translator, x: Value, *, p: int = 2) -> Outputs:
    return t.CastLike(p_norm(t, x, p, partial(t.node, "GlobalPool", function="add")), x)


def _resize(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Outputs:
    """Translate Resize or Upsample. Before opset 11 they had only scales, and one way to sample."""
    if t.opset < 11:
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "opset_10"}
        scales = inputs[0] if inputs else Value.of(attributes.pop("scales"), FLOAT32)
        return t.node("Resize", x, scales, **attributes)
    roi, scales, sizes, *_ = *inputs, None, None, None
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return t.node("Resize", x, scales, sizes, roi if crops else None, **attributes)


def _grid_sample(
    t: Translator, x: Value, grid: Value, *, mode: str = "linear", **attributes: Any
) -> Outputs:
    """Translate GridSample, whose modes were "bilinear" and "bicubic" before opset 20."""
    return t.node("GridSample", x, grid, mode=mode.removeprefix("bi"), **attributes)


def _roi_align(t: Translator, x: Value, boxes: Value, images: Value, **attributes: Any) -> Outputs:
    default = "output_half_pixel" if t.opset < 16 else "half_pixel"
    attributes.setdefault("coordinate_transformation_mode", default)
    y = t.node("RoiAlign", widened(t, x), widened(t, boxes), images, **attributes)
    return t.CastLike(y, x)


TRANSLATIONS: Translations = {
    "AveragePool": one_to_one("AveragePool"),
    "GlobalAveragePool": one_to_one("GlobalPool", function="mean"),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": one_to_one("GlobalPool", function="max"),
    "GridSample": _grid_sample,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": one_to_one("MaxUnpool"),
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Upsample": _resize,
}
