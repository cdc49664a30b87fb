"""The protobuf message classes, built from descriptors.binpb in a private descriptor pool.

tritonclient registers the same `inference.*` names in the default pool, so generated modules could not be imported
beside it. Unlike generated code, a descriptor set also works with any version of protobuf.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor

Message = Any

INFERENCE_SERVICE = "inference.GRPCInferenceService"
ENGINE_SERVICE = "trtserve.v1.EngineService"

POOL = descriptor_pool.DescriptorPool()
_compiled = resources.files("trtserve.protocol").joinpath("descriptors.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_compiled).file:
    POOL.AddSerializedFile(_file.SerializeToString())


class _ProtoPackage:
    """Has the message classes of a protobuf package as attributes, each built on first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        message = message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{self._name}.{name}"))
        setattr(self, name, message)
        return message


inference = _ProtoPackage("inference")
v1 = _ProtoPackage("trtserve.v1")


def message_types(service: str, method: str) -> tuple[Any, Any]:
    """Return a method's request and response classes."""
    found = POOL.FindServiceByName(service).methods_by_name[method]
    return message_factory.GetMessageClass(found.input_type), message_factory.GetMessageClass(found.output_type)


def as_document(message: Message) -> dict[str, Any]:
    """A message as JSON. Unlike protobuf's own form, it includes defaults, and 64-bit numbers are not strings."""
    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _value(entry, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            document[field.name] = [_value(field, each) for each in value]
        else:
            document[field.name] = _value(field, value)
    return document


def _value(field: FieldDescriptor, value: Any) -> Any:
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value if field.message_type is None else as_document(value)
