"""Checks the nodes of ONNX Runtime's own domain, for which the `onnx` package has no schemas.

A translation's signature says which inputs it needs, and the operators that it uses check types.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache

import onnx

from packwell.errors import InvalidParameter
from packwell.formats.onnx.schemas import AttributeReader
from packwell.formats.onnx.translations import TRANSLATIONS
from packwell.graph.ir import Value

DOMAIN = "com.microsoft."

_Type = onnx.defs.OpSchema.AttrType
_NAMES_BY_TYPE = {
    _Type.FLOAT: "activation_alpha activation_beta activation_gamma alpha beta clip epsilon "
    "mask_filter_value scale",
    _Type.FLOATS: "activation_params",
    _Type.INTS: "dilations kernel_shape pads qkv_hidden_sizes strides",
    _Type.STRING: "activation auto_pad direction",
    _Type.STRINGS: "activations",
}
# An attribute that is not listed here is an INT.
_TYPES = {name: kind for kind, names in _NAMES_BY_TYPE.items() for name in names.split()}

_ATTENTION = "num_heads! scale mask_filter_value unidirectional"
_WINDOW = "auto_pad kernel_shape pads strides"
_NORMALIZATION = "axis epsilon stash_type"
# The attributes of each operator that has any. Those that end in "!" are required.
_ATTRIBUTES = {
    "Attention": f"{_ATTENTION} do_rotary past_present_share_buffer qkv_hidden_sizes",
    "DequantizeLinear": "axis",
    "DynamicQuantizeLSTM": "activation_alpha activation_beta activations clip direction "
    "hidden_size input_forget",
    "EmbedLayerNormalization": "epsilon mask_index_type",
    "FusedConv": f"{_WINDOW} activation activation_params dilations group",
    "FusedGemm": "activation activation_alpha activation_beta activation_gamma alpha beta transA "
    "transB",
    "FusedMatMul": "alpha transA transB transBatchA transBatchB",
    "LayerNormalization": _NORMALIZATION,
    "MatMulNBits": "K! N! accuracy_level bits block_size!",
    "MultiHeadAttention": _ATTENTION,
    "QAttention": f"{_ATTENTION} do_rotary past_present_share_buffer",
    "QEmbedLayerNormalization": "epsilon",
    "QGemm": "alpha transA transB",
    "QLinearAveragePool": f"{_WINDOW} kernel_shape! ceil_mode channels_last count_include_pad",
    "QLinearConcat": "axis!",
    "QLinearGlobalAveragePool": "channels_last",
    "QLinearLeakyRelu": "alpha",
    "QLinearSoftmax": "axis opset",
    "QuantizeLinear": "axis",
    "QuickGelu": "alpha",
    "SimplifiedLayerNormalization": _NORMALIZATION,
    "SkipLayerNormalization": "epsilon",
    "SkipSimplifiedLayerNormalization": "epsilon",
}


class VendorSchema(AttributeReader):
    """Checks the nodes of one `com.microsoft` operator that has a translation."""

    def __init__(self, op: str) -> None:
        listed = _ATTRIBUTES.get(op.removeprefix(DOMAIN), "").split()
        names = [name.removesuffix("!") for name in listed]
        types = {name: _TYPES.get(name, _Type.INT) for name in names}
        if "activations" in types:  # An operator with several has a list of each parameter.
            types |= dict.fromkeys(("activation_alpha", "activation_beta"), _Type.FLOATS)
        super().__init__(op, types, [name[:-1] for name in listed if name.endswith("!")])
        self._signature = inspect.signature(TRANSLATIONS[op])

    def check_inputs(self, inputs: Sequence[Value | None]) -> None:
        """Raise InvalidParameter unless the translation's signature accepts these inputs.

        An input is required if its parameter is annotated as a plain `Value`.
        """
        try:
            bound = self._signature.bind(None, *inputs, **dict.fromkeys(self.required))
        except TypeError as error:
            raise InvalidParameter(f"the operator cannot take {len(inputs)} inputs") from error
        # The first argument is the translator.
        for position, (name, value) in enumerate(bound.arguments.items(), -1):
            if value is None and self._signature.parameters[name].annotation is Value:
                raise InvalidParameter(f"input number {position} is missing")
        if any(value and value.element for value in inputs):
            raise InvalidParameter("the operator takes no sequence")


vendor_schema: Callable[[str], VendorSchema] = cache(VendorSchema)
