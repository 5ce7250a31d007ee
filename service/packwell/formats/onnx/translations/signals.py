"""Translates Fourier transforms and random numbers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.precision import widened
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import FLOAT32, INT32, INT64, Value


def _dft(
    t: Translator,
    x: Value,
    length: Value | None = None,
    axis_input: Value | None = None,
    **attributes: int,
) -> Outputs:
    """Translate DFT, whose axis was an attribute with another default before opset 20."""
    default = 1 if t.opset < 20 else -2
    axis = axis_input or Value.of(attributes.pop("axis", default))
    return t.node("DFT", x, length, axis, **attributes)


def _stft(
    t: Translator,
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Outputs:
    if not length:
        length = t.size(window, 0) if window else t.size(x, 1)
    frames = t.node("Frames", x, step, length)
    if window:
        frames = t.Mul(widened(t, frames), t.Unsqueeze(widened(t, window), [1]))
    return t.CastLike(t.node("DFT", frames, None, Value.of(2), onesided=onesided), x)


def _random(
    normal: bool,
    t: Translator,
    like: Value | None = None,
    *,
    dtype: np.dtype | None = None,
    shape: Sequence[int] = (),
    seed: float | None = None,
    **attributes: float,
) -> Outputs:
    """Draw standard normal or uniform numbers, and then scale and shift them."""
    dtype = dtype or (like.dtype if like else FLOAT32)
    if dtype.kind != "f":
        raise InvalidParameter(f"dtype is {dtype}, and must be a float type")
    sizes = t.Shape(like) if like else Value.of(shape, INT64)
    drawn = t.node("Random", sizes, normal=int(normal), dtype=dtype.name, seed=seed)
    if normal:
        shift = attributes.get("mean", 0.0)
        scale = attributes.get("scale", 1.0)
    else:
        shift = attributes.get("low", 0.0)
        scale = attributes.get("high", 1.0) - shift
    return t.compute(["affine", drawn, scale, shift])


def _multinomial(t: Translator, x: Value, *, dtype: np.dtype = INT32, **attributes: Any) -> Outputs:
    return t.node("Multinomial", x, dtype=dtype.name, **attributes)


def _mel_weights(t: Translator, *inputs: Value, output_datatype: np.dtype = FLOAT32) -> Outputs:
    return t.node("MelWeightMatrix", *inputs, dtype=output_datatype.name)


TRANSLATIONS: Translations = {
    "DFT": _dft,
    "MelWeightMatrix": _mel_weights,
    "Multinomial": _multinomial,
    "RandomNormal": partial(_random, True),
    "RandomNormalLike": partial(_random, True),
    "RandomUniform": partial(_random, False),
    "RandomUniformLike": partial(_random, False),
    "STFT": _stft,
}
