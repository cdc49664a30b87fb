"""A Python model's configuration, with the defaults and in the JSON form that Triton gives to model.py."""

import json

from google.protobuf import json_format

from trtserve.backends import nvidia
from trtserve.core.errors import ModelError
from trtserve.protocol.messages import Message, as_document, inference
from trtserve.server.options import ServerOptions
from trtserve.server.repository.runtime_config import MAX_CONTEXTS
from trtserve.server.repository.sequence_settings import DEFAULT_IDLE_MICROSECONDS

_COMPLETED_FIELDS = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")
_Group = inference.ModelInstanceGroup


def resolve_groups(config: Message, options: ServerOptions) -> list[dict[str, str]]:
    """Fill in the instance groups. Returns the arguments of `initialize` that differ among the instances."""
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    may_use_gpu = any(group.kind in (_Group.KIND_AUTO, _Group.KIND_GPU) for group in config.instance_group)
    gpus = range(len(nvidia.find_gpus().names) if may_use_gpu else 0)
    instances: list[dict[str, str]] = []
    for index, group in enumerate(config.instance_group):
        if group.count < 0:
            raise ModelError("config.pbtxt has an instance group with a negative count: correct it")
        group.name, group.count = group.name or f"{config.name}_{index}", group.count or 1
        devices = list(group.gpus or options.devices or (gpus if options.all_gpus else ()) or (0,))
        has_devices = all(device in gpus for device in devices)
        if group.kind == _Group.KIND_AUTO:
            group.kind = _Group.KIND_GPU if has_devices else _Group.KIND_CPU
        if group.kind != _Group.KIND_GPU:
            devices = [0]
        elif has_devices:
            group.gpus[:] = devices
        else:
            raise ModelError(
                f"config.pbtxt asks for KIND_GPU on the GPUs {devices}, but this machine has {len(gpus)}: "
                "change its instance_group, such as to KIND_CPU"
            )
        if len(instances) + group.count * len(devices) > MAX_CONTEXTS:
            raise ModelError(f"config.pbtxt asks for more than {MAX_CONTEXTS} instances: lower its count")
        kind = _Group.Kind.Name(group.kind).removeprefix("KIND_")
        instances += [
            {
                "model_instance_name": f"{group.name}_{number}",
                "model_instance_kind": kind,
                "model_instance_device_id": str(device),
            }
            for number in range(0 if group.passive else group.count)
            for device in devices
        ]
    if not instances:
        raise ModelError("config.pbtxt has only passive instance groups, so nothing would run: remove `passive`")
    return instances


def as_json(given: Message) -> str:
    config = inference.ModelConfig()
    config.CopyFrom(given)
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    sequences = config.sequence_batching
    for parent, name in ((config, "dynamic_batching"), (sequences, "oldest")):
        if parent.HasField(name) and config.max_batch_size and not getattr(parent, name).preferred_batch_size:
            getattr(parent, name).preferred_batch_size.append(config.max_batch_size)
    if config.HasField("sequence_batching") and not sequences.max_sequence_idle_microseconds:
        sequences.max_sequence_idle_microseconds = DEFAULT_IDLE_MICROSECONDS
    for name in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(name):
            getattr(config.optimization, name).enable = True
    return json.dumps(as_document(config), ensure_ascii=False, separators=(",", ":"))


def complete(config: Message, completed_json: str) -> None:
    """Take what `auto_complete_config` may set from its result."""
    given, completed = json.loads(completed_json), inference.ModelConfig()
    fields = {name: given[name] for name in _COMPLETED_FIELDS if name in given}
    if config.HasField("dynamic_batching"):  # The JSON has a default that would change the scheduling.
        fields.pop("dynamic_batching", None)
    try:
        json_format.ParseDict(fields, completed)
    except json_format.ParseError as error:
        raise ModelError(f"auto_complete_config gave an invalid configuration: {error}") from None
    for name in fields:
        config.ClearField(name)
    config.MergeFrom(completed)
