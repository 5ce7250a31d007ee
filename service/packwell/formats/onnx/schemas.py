"""Checks an ONNX node for the importer: against its schema, and what packwell implements."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.model_file import ModelFile
from packwell.graph.ir import Value
from packwell.graph.operations.resampling import (
    COORDINATES,
    PAD_MODES,
    PADDING_MODES,
    POLICIES,
    ROUNDINGS,
)
from packwell.graph.operations.windows import AUTO_PADS, Windows

FIRST_OPSET = 7
LAST_REVIEWED = 29  # an operator that changed in a later opset is refused until it is read again

ELEMENT_TYPES: dict[int, np.dtype] = {
    helper.np_dtype_to_tensor_dtype(np.dtype(code)): np.dtype(code) for code in "efdbhiqBHIQ?"
}
_SPELLINGS = {
    dtype: f"tensor({TensorProto.DataType.Name(number).lower()})"
    for number, dtype in ELEMENT_TYPES.items()
}

# The supported values, by attribute or by operator and attribute. One with none is refused.
_CHOICES: dict[str, Collection[object]] = {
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
    "Pad.mode": PAD_MODES,
    "Resize.coordinate_transformation_mode": COORDINATES,
    "Resize.mode": ("nearest", "linear", "cubic"),
    "RoiAlign.coordinate_transformation_mode": ("half_pixel", "output_half_pixel"),
    "RoiAlign.mode": ("avg", "max"),
    "ScatterElements.reduction": (
        _REDUCTIONS := ("none", "add", "sub", "mul", "div", "max", "min")
    ),
    "ScatterND.reduction": _REDUCTIONS,
    "SpaceToDepth.mode": ("DCR", "CRD"),
    "TensorScatter.mode": ("linear", "circular"),
    "Upsample.mode": ("nearest", "linear"),
}

# Once their values are checked, these change nothing in what is supported. The rest are passed on.
_WITHOUT_EFFECT = {
    *("do_rotary", "past_present_share_buffer", "precision", "spatial"),  # one meaning left
    *("stash_type", "softmax_precision"),  # Sums are never in less than f32, or than their terms.
    *("momentum", "ratio", "training_mode", "Dropout.seed"),  # training
    *("round_mode", "saturate"),  # 8-bit floats
}
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_NAMES_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype")


def element_type(number: int) -> np.dtype:
    if number not in ELEMENT_TYPES:
        known = number in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(number) if known else number
        raise UnsupportedParameter(f"the element type {name} is not supported")
    return ELEMENT_TYPES[number]


class AttributeReader:
    """Reads and checks the attributes of an operator. They map names to ONNX's attribute types."""

    is_function = False  # ONNX defines it by other operators

    def __init__(self, op: str, types: Mapping[str, Any], required: Collection[str] = ()) -> None:
        self.op, self.attribute_types, self.required = op, types, set(required)

    def check_names(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self.attribute_types]:
            raise UnsupportedParameter(f"the attribute {unknown[0]} is unknown")

    def attributes(
        self, given: Mapping[str, onnx.AttributeProto], file: ModelFile
    ) -> dict[str, Any]:
        """Return the attributes that have an effect. One error lists all unsupported ones."""
        found, refusals = {}, []
        for name, attribute in given.items():
            try:
                found[name] = self._value(name, attribute, file)
            except UnsupportedParameter as error:
                refusals.append(str(error))
        if refusals:
            raise UnsupportedParameter("; ".join(refusals))
        if missing := self.required - found.keys():
            raise InvalidParameter(f"the attribute {min(missing)} is missing")
        if self.op in ("AveragePool", "LpPool", "MaxPool"):
            Windows(**{name: found[name] for name in found.keys() & Windows.__dataclass_fields__})
        effective = (name for name in found if not {name, f"{self.op}.{name}"} & _WITHOUT_EFFECT)
        return {name: found[name] for name in effective if found[name] is not None}

    def _value(self, name: str, attribute: onnx.AttributeProto, file: ModelFile) -> Any:
        self.check_names([name])
        if attribute.type != int(self.attribute_types[name]) or attribute.ref_attr_name:
            wanted = self.attribute_types[name].name
            raise InvalidParameter(f"the attribute {name} must be of type {wanted}")
        choices = _CHOICES.get(f"{self.op}.{name}", _CHOICES.get(name))
        if choices == ():
            raise UnsupportedParameter(f"the attribute {name} is not supported")
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            element_type(value.data_type)
            return file.array(value)
        if name in _NAMES_A_TYPE:
            return element_type(value) if value or name == "to" else None
        if isinstance(value, bytes):
            value = value.decode(errors="replace") or ("NOTSET" if name == "auto_pad" else "")
        if attribute.type == onnx.AttributeProto.STRINGS:
            value = [each.decode(errors="replace") for each in value]
        if choices is not None and value not in choices:
            supported = ", ".join(map(str, choices))
            raise UnsupportedParameter(
                f"{name} {value!r} is not supported (supported: {supported})"
            )
        return value


class OperatorSchema(AttributeReader):
    """A standard operator as one opset defines it."""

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
        super().__init__(
            op, {name: each.type for name, each in schema.attributes.items()}, required
        )
        self.inputs = [(formal.name, formal.type_str, formal.types) for formal in schema.inputs]
        self.optional = [formal.option == _OPTIONAL for formal in schema.inputs]
        self.homogeneous = [formal.is_homogeneous for formal in schema.inputs]
        self.is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        self.counts = range(schema.min_input, schema.max_input + 1)

    def check_inputs(self, inputs: Sequence[Value | None]) -> None:
        if len(inputs) not in self.counts:
            raise InvalidParameter(f"the operator cannot take {len(inputs)} inputs")
        bound: dict[str, np.dtype] = {}
        for position, value in enumerate(inputs):
            formal = min(position, len(self.inputs) - 1)
            name, variable, allowed = self.inputs[formal]
            if value is None:
                # Exporters leave out Resize's roi and scales even where opset 11 requires them.
                if not self.optional[formal] and not (self.op == "Resize" and position):
                    raise InvalidParameter(f"the input {name} is missing")
            elif (spelling := _spelling(value)) not in allowed:
                raise InvalidParameter(
                    f"the input {name} cannot be {spelling if value.element else value.dtype}"
                )
            elif (
                self.homogeneous[formal] and bound.setdefault(variable, value.dtype) != value.dtype
            ):
                raise InvalidParameter(
                    f"the input {name} is {value.dtype}, and another is {bound[variable]}"
                )


def _spelling(value: Value) -> str:
    return f"seq({_SPELLINGS[value.element]})" if value.element else _SPELLINGS[value.dtype]


operator_schema = cache(OperatorSchema)
