"""The importer's table of ONNX operators, by family. `translator` says how to write one.

A standard operator that is not here, but that ONNX defines as a function, is expanded instead.
"""

from packwell.formats.onnx.translations import (
    attention,
    control_flow,
    elementwise,
    images,
    layers,
    losses,
    normalization,
    quantization,
    recurrent,
    reductions,
    signals,
    tensors,
)
from packwell.formats.onnx.translations.microsoft import floats as microsoft
from packwell.formats.onnx.translations.microsoft import quantized as microsoft_quantized
from packwell.formats.onnx.translator import Table

_FAMILIES = (
    attention,
    control_flow,
    elementwise,
    images,
    layers,
    losses,
    microsoft,
    microsoft_quantized,
    normalization,
    quantization,
    recurrent,
    reductions,
    signals,
    tensors,
)

TRANSLATIONS: Table = {op: each for family in _FAMILIES for op, each in family.TRANSLATIONS.items()}
