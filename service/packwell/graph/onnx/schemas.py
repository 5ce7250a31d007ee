"""Checks an ONNX node for the importer: against its schema, and what packwell implements."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.ir import Value
from packwell.graph.lowering.movement import PAD_MODES
from packwell.graph.lowering.resize import COORDINATES, POLICIES, ROUNDINGS
from packwell.graph.lowering.windows import AUTO_PADS, Windows
from packwell.graph.onnx.model_file import ModelFile
from packwell.graph.onnx.translations import TRANSLATIONS

FIRST_OPSET = 9
_LAST_REVIEWED = 29  # an operator that changed in a later opset is refused until it is read again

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
    "antialias": (0,),
    "block_size": (0,),
    "coordinate_transformation_mode": COORDINATES,
    "keep_aspect_ratio_policy": ("stretch", *POLICIES),
    "nearest_mode": ROUNDINGS,
    "precision": (0, TensorProto.FLOAT),
    "sparse_value": (),
    "stash_type": (TensorProto.FLOAT,),
    "training_mode": (0,),
    "value_string": (),
    "value_strings": (),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "Pad.mode": PAD_MODES,
    "Resize.mode": ("nearest", "linear"),
    "SpaceToDepth.mode": ("DCR", "CRD"),
    "Upsample.mode": ("nearest", "linear"),
}

# Once their values are checked, these change nothing in what is supported. The rest are passed on.
_WITHOUT_EFFECT = {
    *("antialias", "block_size", "precision", "stash_type", "training_mode"),  # one meaning left
    *("momentum", "ratio", "seed"),  # training
    *("cubic_coeff_a", "exclude_outside", "extrapolation_value"),  # cubic and cropping resizes
    *("round_mode", "saturate"),  # 8-bit floats
}
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_NAMES_A_TYPE = ("to", "output_dtype")


def element_type(number: int) -> np.dtype:
    if number not in ELEMENT_TYPES:
        known = number in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(number) if known else number
        raise UnsupportedParameter(f"the element type {name} is not supported")
    return ELEMENT_TYPES[number]


class OperatorSchema:
    """An operator as one opset defines it."""

    def __init__(self, op: str, opset: int) -> None:
        if op not in TRANSLATIONS:
            raise UnsupportedParameter("the operator is not supported")
        try:
            schema = onnx.defs.get_schema(op, opset)
        except onnx.defs.SchemaError as error:
            raise UnsupportedParameter(f"the operator does not exist in opset {opset}") from error
        if schema.since_version > _LAST_REVIEWED:
            raise UnsupportedParameter(f"its version {schema.since_version} is not supported")
        self.op, self.opset = op, opset
        self.inputs = [(formal.name, formal.type_str, formal.types) for formal in schema.inputs]
        self.optional = [formal.option == _OPTIONAL for formal in schema.inputs]
        self.homogeneous = [formal.is_homogeneous for formal in schema.inputs]
        self.counts = range(schema.min_input, schema.max_input + 1)
        self.attribute_types: dict[str, Any] = {n: a.type for n, a in schema.attributes.items()}
        self.required = {
            name for name, attribute in schema.attributes.items() if attribute.required
        }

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
        if len(found.get("kernel_shape", ())) > 2 and self.op != "MaxUnpool":
            refusals.append(
                f"kernel_shape {found['kernel_shape']} is not supported: only 1-D and 2-D are"
            )
        if refusals:
            raise UnsupportedParameter("; ".join(refusals))
        if missing := self.required - found.keys():
            raise InvalidParameter(f"the attribute {min(missing)} is missing")
        if self.op in ("AveragePool", "MaxPool"):
            Windows(**{name: found[name] for name in found.keys() & Windows.__dataclass_fields__})
        return {n: v for n, v in found.items() if n not in _WITHOUT_EFFECT and v is not None}

    def _value(self, name: str, attribute: onnx.AttributeProto, file: ModelFile) -> Any:
        if name not in self.attribute_types:
            raise UnsupportedParameter(f"the attribute {name} is unknown in opset {self.opset}")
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
        if choices is not None and value not in choices:
            supported = ", ".join(map(str, choices))
            raise UnsupportedParameter(
                f"{name} {value!r} is not supported (supported: {supported})"
            )
        return value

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
            elif _SPELLINGS[value.dtype] not in allowed:
                raise InvalidParameter(f"the input {name} cannot be {value.dtype}")
            elif (
                self.homogeneous[formal] and bound.setdefault(variable, value.dtype) != value.dtype
            ):
                raise InvalidParameter(
                    f"the input {name} is {value.dtype}, and another is {bound[variable]}"
                )


operator_schema = cache(OperatorSchema)
