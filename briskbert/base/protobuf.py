"""TensorFlow's small protocol buffers and checksums, without TensorFlow."""

from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is (number, type, name), where the type is a scalar's or another message's name; `*` marks it repeated.
Schema = dict[str, list[tuple[int, str, str]]]


def message_classes(schema: Schema) -> dict[str, Any]:
    """A class for each message, which the protobuf library parses."""
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="briskbert.proto", syntax="proto3")
    for message, fields in schema.items():
        declared = file.message_type.add(name=message)
        for number, kind, name in fields:
            label = field_type.LABEL_REPEATED if kind.endswith("*") else field_type.LABEL_OPTIONAL
            field = declared.field.add(name=name, number=number, label=label)
            kind = kind.removesuffix("*")
            if kind in schema:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {message: message_factory.GetMessageClass(pool.FindMessageTypeByName(message)) for message in schema}


def masked_crc32c(data: bytes) -> int:
    """The checksum as TensorFlow and LevelDB store it: rotated and offset."""
    crc = int(google_crc32c.value(data))
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
