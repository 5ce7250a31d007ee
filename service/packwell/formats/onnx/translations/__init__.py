"""Lists the translation of each ONNX operator, by family. `translator` says how to write one.

A standard operator that is not here, but that ONNX defines as a function, is expanded instead.
"""

from packwell.formats.onnx.translations import (
    attention,
    control_flow,
    elementwise,
    images,
    layers,
    losses,
    microsoft,
    normalization,
    quantization,
    recurrent,
    reductions,
    signals,
    tensors,
)
from packwell.formats.onnx.translator import Translations

_FAMILIES = (
    attention,
    control_flow,
    elementwise,
    images,
    layers,
    losses,
    microsoft,
    normalization,
    quantization,
    recurrent,
    reductions,
    signals,
    tensors,
)

TRANSLATIONS: Translations = {
    op: translation for family in _FAMILIES for op, translation in family.TRANSLATIONS.items()
}
