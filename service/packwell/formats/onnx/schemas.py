"""Checks an ONNX node against its operator's schema, and against what packwell supports."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.model_file import ModelFile
from packwell.graph.ir import FLOAT32, Value
from packwell.graph.operations.resampling import (
    COORDINATES,
    PAD_MODES,
    PADDING_MODES,
    POLICIES,
    ROUNDINGS,
)
from packwell.graph.operations.windows import AUTO_PADS, Windows
from packwell_kernels.datatypes import BFLOAT16

FIRST_OPSET = 7
LAST_REVIEWED = 29
"""An operator that changed after this opset is refused, until its translation is checked again."""

ELEMENT_TYPES: dict[int, np.dtype] = {
    helper.np_dtype_to_tensor_dtype(np.dtype(code)): np.dtype(code) for code in "efdbhiqBHIQ?"
}
_TYPE_STRINGS = {
    dtype: f"tensor({TensorProto.DataType.Name(number).lower()})"
    for number, dtype in ELEMENT_TYPES.items()
}

_SCATTER_REDUCTIONS = ("none", "add", "sub", "mul", "div", "max", "min")

# The supported values of an attribute, for all operators or for one. An empty row refuses it.
_SUPPORTED_VALUES: dict[str, Collection[object]] = {
    "auto_pad": AUTO_PADS,
    "approximate": ("none", "tanh"),
    "do_rotary": (0,),
    "keep_aspect_ratio_policy": ("stretch", *POLICIES),
    "layout": (0, 1),
    "nearest_mode": ROUNDINGS,
    "padding_mode": PADDING_MODES,
    "past_present_share_buffer": (0,),
    "precision": (0, TensorProto.FLOAT),
    "qk_matmul_output_mode": (0, 1, 2, 3),
    "sparse_value": (),
    "spatial": (1,),
    "training_mode": (0,),
    "value_string": (),
    "value_strings": (),
    "BitShift.direction": ("LEFT", "RIGHT"),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "GridSample.mode": ("nearest", "linear", "cubic", "bilinear", "bicubic"),
    "com.microsoft.MatMulNBits.bits": (2, 4, 8),
    "Pad.mode": PAD_MODES,
    "Resize.coordinate_transformation_mode": COORDINATES,
    "Resize.mode": ("nearest", "linear", "cubic"),
    "RoiAlign.coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
    "RoiAlign.mode": ("avg", "max"),
    "ScatterElements.reduction": _SCATTER_REDUCTIONS,
    "ScatterND.reduction": _SCATTER_REDUCTIONS,
    "SpaceToDepth.mode": ("DCR", "CRD"),
    "TensorScatter.mode": ("linear", "circular"),
    "Upsample.mode": ("nearest", "linear"),
}

# These attributes are checked and then dropped, since no supported value of them changes a result.
_WITHOUT_EFFECT = {
    *("do_rotary", "past_present_share_buffer", "precision", "spatial"),  # one meaning only
    *("stash_type", "softmax_precision"),  # Sums are never in less than f32, or than their terms.
    "accuracy_level",  # It allows less precise products than those in f32.
    *("momentum", "ratio", "training_mode", "Dropout.seed"),  # training
    *("round_mode", "saturate"),  # 8-bit floats
}
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def element_type(number: int) -> np.dtype:
    """Return the type that a graph computes in for one of ONNX's, or raise if it has none."""
    if number == TensorProto.BFLOAT16:
        return FLOAT32
    if number not in ELEMENT_TYPES:
        is_known = number in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(number) if is_known else number
        raise UnsupportedParameter(f"the element type {name} is not supported")
    return ELEMENT_TYPES[number]


class AttributeReader:
    """Reads and checks an operator's attributes. `types` gives ONNX's type for each name."""

    is_function = False  # whether ONNX defines the operator in terms of others

    def __init__(self, op: str, types: Mapping[str, Any], required: Collection[str] = ()) -> None:
        self.op = op
        self.attribute_types = types
        self.required = set(required)

    def check_names(self, names: Iterable[str]) -> None:
        """Raise UnsupportedParameter if the operator has no attribute of one of these names."""
        if unknown := [name for name in names if name not in self.attribute_types]:
            raise UnsupportedParameter(f"the attribute {unknown[0]} is unknown")

    def attributes(
        self, protos: Mapping[str, onnx.AttributeProto], file: ModelFile
    ) -> dict[str, Any]:
        """Decode the attributes that have an effect. One error lists all the unsupported ones."""
        values = {}
        refusals = []
        for name, attribute in protos.items():
            try:
                values[name] = self._decode(name, attribute, file)
            except UnsupportedParameter as error:
                refusals.append(str(error))
        if refusals:
            raise UnsupportedParameter("; ".join(refusals))
        if missing := self.required - values.keys():
            raise InvalidParameter(f"the attribute {min(missing)} is missing")
        if self.op in ("AveragePool", "LpPool", "MaxPool"):
            # Making the windows checks their sizes, strides and padding against each other.
            Windows(**{name: values[name] for name in values.keys() & Windows.__dataclass_fields__})
        return {
            name: value
            for name, value in values.items()
            if value is not None and self._has_effect(name)
        }

    def _has_effect(self, name: str) -> bool:
        return name not in _WITHOUT_EFFECT and f"{self.op}.{name}" not in _WITHOUT_EFFECT

    def _decode(self, name: str, attribute: onnx.AttributeProto, file: ModelFile) -> Any:
        """Check one attribute, and return it as a number, a string, a list, an array or a dtype."""
        self.check_names([name])
        if attribute.type != int(self.attribute_types[name]) or attribute.ref_attr_name:
            expected_type = self.attribute_types[name].name
            raise InvalidParameter(f"the attribute {name} must be of type {expected_type}")
        choices = _SUPPORTED_VALUES.get(f"{self.op}.{name}", _SUPPORTED_VALUES.get(name))
        if choices == ():
            raise UnsupportedParameter(f"the attribute {name} is not supported")
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            dtype = element_type(value.data_type)
            return file.array(value).astype(dtype, copy=False)
        if self.op == "Cast" and name == "to" and value == TensorProto.BFLOAT16:
            return BFLOAT16.numpy
        if name in _TYPE_ATTRIBUTES:
            is_unset = value == TensorProto.UNDEFINED and name != "to"
            return None if is_unset else element_type(value)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if name == "auto_pad" and not value:
            value = "NOTSET"
        if attribute.type == onnx.AttributeProto.STRINGS:
            value = [text.decode(errors="replace") for text in value]
        if choices is not None and value not in choices:
            supported = ", ".join(map(str, choices))
            raise UnsupportedParameter(
                f"{name} {value!r} is not supported (supported: {supported})"
            )
        return value


class _FormalInput(NamedTuple):
    """One input in an operator's schema."""

    name: str
    type_variable: str  # Homogeneous inputs with the same variable must have the same type.
    allowed_types: Collection[str]
    is_optional: bool
    is_homogeneous: bool


class OperatorSchema(AttributeReader):
    """Checks the nodes of a standard operator, as one opset defines it."""

    def __init__(self, op: str, opset: int) -> None:
        if not onnx.defs.has(op):
            raise UnsupportedParameter("the operator is not supported")
        try:
            self.schema = schema = onnx.defs.get_schema(op, opset)
        except onnx.defs.SchemaError as error:
            raise UnsupportedParameter(f"the operator does not exist in opset {opset}") from error
        if schema.since_version > LAST_REVIEWED:
            raise UnsupportedParameter(f"its version {schema.since_version} is not supported")
        required = [name for name, attribute in schema.attributes.items() if attribute.required]
        types = {name: attribute.type for name, attribute in schema.attributes.items()}
        super().__init__(op, types, required)
        self._inputs = [
            _FormalInput(
                formal.name,
                formal.type_str,
                formal.types,
                is_optional=formal.option == _OPTIONAL,
                is_homogeneous=formal.is_homogeneous,
            )
            for formal in schema.inputs
        ]
        self.is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        self._input_counts = range(schema.min_input, schema.max_input + 1)

    def check_inputs(self, inputs: Sequence[Value | None]) -> None:
        """Raise InvalidParameter unless the inputs' number and types fit the schema."""
        if len(inputs) not in self._input_counts:
            raise InvalidParameter(f"the operator cannot take {len(inputs)} inputs")
        bound: dict[str, np.dtype] = {}
        for position, value in enumerate(inputs):
            formal = self._inputs[min(position, len(self._inputs) - 1)]  # The last may be variadic.
            if value is None:
                # Exporters leave out Resize's roi and scales even where opset 11 requires them.
                if formal.is_optional or (self.op == "Resize" and position > 0):
                    continue
                raise InvalidParameter(f"the input {formal.name} is missing")
            type_string = _type_string(value)
            if type_string not in formal.allowed_types:
                shown = type_string if value.element else value.dtype
                raise InvalidParameter(f"the input {formal.name} cannot be {shown}")
            if formal.is_homogeneous:
                expected = bound.setdefault(formal.type_variable, value.dtype)
                if value.dtype != expected:
                    raise InvalidParameter(
                        f"the input {formal.name} is {value.dtype}, and another is {expected}"
                    )


def _type_string(value: Value) -> str:
    """Return a value's type as ONNX's schemas write it, such as "tensor(float)"."""
    return f"seq({_TYPE_STRINGS[value.element]})" if value.element else _TYPE_STRINGS[value.dtype]


operator_schema = cache(OperatorSchema)
