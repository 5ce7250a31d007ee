"""Builds protobuf message classes from tables of their fields.

The descriptors go in a pool of our own. In protobuf's default pool they would clash with those of
tritonclient or kserve, which define the same names.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

_PACKAGE = "inference"
_POOL = descriptor_pool.DescriptorPool()


class Field(NamedTuple):
    """A field of a message.

    `type` is a scalar type, a message, an enum, `list[T]` or `map[K, V]`. A message or an enum is
    looked up as in a .proto file: within the field's own message first, and then outwards.
    """

    number: int
    name: str
    type: str
    oneof: str | None = None


Messages = Mapping[str, Sequence[Field]]
"""The fields of each message. A nested one is named `Outer.Inner`, and comes after `Outer`."""
Enums = Mapping[str, Sequence[str]]
"""The values of each enum, which are numbered from 0."""


def build_classes(
    file_name: str, messages: Messages, enums: Enums, imports: Sequence[str] = ()
) -> dict[str, Any]:
    """Add a proto3 file to the pool, and return the class of each of its messages by name.

    `imports` names the files, built before, whose messages this one uses.
    """
    file = FileDescriptorProto(
        name=file_name, package=_PACKAGE, syntax="proto3", dependency=imports
    )
    descriptors: dict[str, Any] = {}
    for full_name, fields in messages.items():
        outer, _, name = full_name.rpartition(".")
        siblings = descriptors[outer].nested_type if outer else file.message_type
        descriptors[full_name] = siblings.add(name=name)
        for field in fields:
            _add_field(descriptors[full_name], field)
    for full_name, values in enums.items():
        outer, _, name = full_name.rpartition(".")
        scope = descriptors[outer] if outer else file
        enum = scope.enum_type.add(name=name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    _POOL.Add(file)
    return {
        name: message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
        for name in messages
    }


def _add_field(message: Any, field: Field) -> None:
    descriptor = message.field.add(
        number=field.number, name=field.name, label=FieldDescriptorProto.LABEL_REPEATED
    )
    match re.findall(r"[\w.]+", field.type):
        case ["map", key_type, value_type]:
            descriptor.type_name = _add_map_entry(message, field.name, key_type, value_type)
        case ["list", element_type]:
            _set_type(descriptor, element_type)
        case _:
            descriptor.label = FieldDescriptorProto.LABEL_OPTIONAL
            _set_type(descriptor, field.type)
    if field.oneof:
        if field.oneof not in (oneof.name for oneof in message.oneof_decl):
            message.oneof_decl.add(name=field.oneof)
        descriptor.oneof_index = [oneof.name for oneof in message.oneof_decl].index(field.oneof)


def _add_map_entry(message: Any, field_name: str, key_type: str, value_type: str) -> str:
    """Add the nested message that protobuf wants for a map's entries, and return its name."""
    name = field_name.title().replace("_", "") + "Entry"
    entry = message.nested_type.add(name=name, options={"map_entry": True})
    _add_field(entry, Field(1, "key", key_type))
    _add_field(entry, Field(2, "value", value_type))
    return name


def _set_type(descriptor: Any, type_name: str) -> None:
    if type_name.islower():
        descriptor.type = FieldDescriptorProto.Type.Value(f"TYPE_{type_name.upper()}")
    else:
        descriptor.type_name = type_name
