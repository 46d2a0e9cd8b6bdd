"""Builds protobuf message classes from a table, so that the package needs no generated code."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
Schema = Mapping[str, Sequence[tuple[int, str, str]] | dict[str, int]]
"""Message name to fields, each (number, type, name), or enum name to values.

The type `T[]` is a list, and `T[K]` a map from K. The name `a.b` is field b of the oneof a.
"""

_built: dict[bytes, dict[str, Any]] = {}


def message_classes(
    package: str, schema: Schema, syntax: Literal["proto2", "proto3"]
) -> dict[str, Any]:
    """Each schema has a pool of its own, so it cannot clash with the stock packages' messages."""
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax=syntax
    )
    for name, members in schema.items():
        if isinstance(members, dict):
            values = [{"name": value, "number": number} for value, number in members.items()]
            file.enum_type.add(name=name, value=values)
        else:
            message = file.message_type.add(name=name)
            for member in members:
                _add_field(message, *member, schema)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    classes = {
        each.name: message_factory.GetMessageClass(
            pool.FindMessageTypeByName(f"{package}.{each.name}")
        )
        for each in file.message_type
    }
    # Threads that ask at the same time must get the same classes, or their messages would not mix.
    return _built.setdefault(file.SerializeToString(), classes)


def _add_field(message: Any, number: int, declared: str, name: str, schema: Schema) -> None:
    kind, bracket, key = declared.removesuffix("]").partition("[")
    choice, _, name = name.rpartition(".")
    label = _Field.LABEL_REPEATED if bracket else _Field.LABEL_OPTIONAL
    field = message.field.add(name=name, number=number, label=label)
    if key:
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, 1, key, "key", schema)
        _add_field(entry, 2, kind, "value", schema)
        field.type, field.type_name = _Field.TYPE_MESSAGE, entry.name
    elif kind in schema:
        field.type = _Field.TYPE_ENUM if isinstance(schema[kind], dict) else _Field.TYPE_MESSAGE
        field.type_name = kind
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    if choice:
        if choice not in [each.name for each in message.oneof_decl]:
            message.oneof_decl.add(name=choice)
        field.oneof_index = [each.name for each in message.oneof_decl].index(choice)
