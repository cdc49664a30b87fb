"""Read and check the `sequence_batching` of a config.pbtxt."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trtserve.core import dtypes
from trtserve.core.errors import InputError, ModelError
from trtserve.core.input_validation import as_bytes, as_text
from trtserve.core.option_names import option
from trtserve.core.shapes import DYNAMIC, Shape
from trtserve.core.sizes import format_size
from trtserve.protocol import codec
from trtserve.protocol.messages import Message, inference
from trtserve.server.repository.declared_signature import DTYPES
from trtserve.server.repository.version import Version
from trtserve.server.scheduling.base import QueuePolicy, SchedulerConfig
from trtserve.server.scheduling.sequence_config import (
    CORRID,
    MAX_SEQUENCES,
    Control,
    SequenceConfig,
    State,
    filled,
    read_only,
)

DEFAULT_IDLE_MICROSECONDS = 1_000_000  # As in Triton.
_FLAG_TYPES = {"int32_false_true": "int32", "fp32_false_true": "float32", "bool_false_true": "bool"}
_ID_TYPES = ("uint64", "int64", "uint32", "int32", "string")


def idle_seconds(config: Message) -> float:
    """How long a sequence stays open without a request."""
    return float(config.sequence_batching.max_sequence_idle_microseconds or DEFAULT_IDLE_MICROSECONDS) / 1e6


def with_sequences(scheduling: SchedulerConfig, config: Message, version: Version, max_batch: int) -> SchedulerConfig:
    given, rows = config.sequence_batching, min(max(max_batch, 1), MAX_SEQUENCES)
    if given.iterative_sequence:
        raise ModelError(
            "config.pbtxt asks for iterative_sequence, which trtserve does not support: "
            "make the model decoupled, and let it loop over a request's steps itself"
        )
    if given.state and config.model_transaction_policy.decoupled:
        raise ModelError(
            "config.pbtxt has a state and is decoupled, so no one reply holds the next state: "
            "keep the state in the model, under each sequence's id"
        )
    if given.HasField("oldest"):
        slots, delay_us = given.oldest.max_candidate_sequences or rows, given.oldest.max_queue_delay_microseconds
        preferred = frozenset(given.oldest.preferred_batch_size)
        if slots < 0:
            raise ModelError(f"config.pbtxt has max_candidate_sequences {slots}, expected 1 or more")
    else:
        if not 0 <= (share := given.direct.minimum_slot_utilization) <= 1:
            raise ModelError(f"config.pbtxt has minimum_slot_utilization {share:g}, expected 0 to 1")
        slots, delay_us = rows, given.direct.max_queue_delay_microseconds if share else 0
        least = math.ceil(share * rows * (1 - 1e-6))  # The field is a float32, in which 0.3 of 10 is over 3.
        preferred = frozenset(range(least, rows + 1) if delay_us else ())
    lead = (1,) if max_batch else ()
    sequences = SequenceConfig(
        model_name=version.name,
        slots=slots,
        idle_ns=round(idle_seconds(config) * 1e9),
        fills_slots=not given.HasField("oldest"),
        takes_bytes=version.is_python,
        controls=tuple(controls(config, lead)),
        states=tuple(_state(each, lead, version, scheduling.max_bytes) for each in given.state),
    )
    _refuse_repeats("control", [control.kind for control in sequences.controls])
    _refuse_repeats("state output", [state.output_name for state in sequences.states])
    _refuse_repeats("control or state input", added_inputs(config))
    return replace(
        scheduling,
        sequences=sequences,
        preferred_rows=preferred if scheduling.max_rows else frozenset(),
        delay_ns=1000 * delay_us if scheduling.max_rows else 0,
        default_policy=QueuePolicy(request_may_shorten=True),
    )


def controls(config: Message, lead: Shape = ()) -> Iterator[Control]:
    for given in config.sequence_batching.control_input:
        if not given.name or len(given.control) != 1:
            raise ModelError(f"config.pbtxt has the control_input {given.name!r}, expected a name and one control")
        (control,), subject = given.control, f"config.pbtxt gives the control_input {given.name!r}"
        kind = inference.ModelSequenceBatching.Control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
        pairs = {dtype: values for key, dtype in _FLAG_TYPES.items() if (values := tuple(getattr(control, key)))}
        if kind == CORRID:
            dtype, false_true = DTYPES.get(control.data_type), ()
            if pairs or dtype is None or dtype.name not in _ID_TYPES:
                known = ", ".join(dtypes.BY_NAME[name].in_config for name in _ID_TYPES)
                raise ModelError(f"{subject} the wrong fields, expected only a data_type: one of {known}")
        else:
            if [len(values) for values in pairs.values()] != [2]:
                raise ModelError(f"{subject} the wrong values, expected two in one of {', '.join(_FLAG_TYPES)}")
            ((name, false_true),) = pairs.items()
            dtype = dtypes.BY_NAME[name]
        yield Control(name=given.name, kind=kind, dtype=dtype, shape=(*lead, 1), false_true=false_true)


def added_inputs(config: Message) -> list[str]:
    """The names of the inputs that the server adds to a request."""
    given = config.sequence_batching
    return [control.name for control in given.control_input] + [state.input_name for state in given.state]


def _state(given: Message, lead: Shape, version: Version, max_bytes: int) -> State:
    subject, dtype, dims = f"config.pbtxt gives the state {given.input_name!r}", DTYPES.get(given.data_type), given.dims
    if not (given.input_name and given.output_name and dtype and dims) or min(dims) < DYNAMIC:
        raise ModelError(f"{subject} too little, expected an input_name, an output_name, a data_type and dims")
    if len(given.initial_state) > 1:
        raise ModelError(f"{subject} {len(given.initial_state)} of initial_state, expected one at most")
    sizes, file = [1 if size == DYNAMIC else size for size in dims], ""
    for initial in given.initial_state:
        sizes, file = list(initial.dims), initial.data_file
        if initial.data_type != given.data_type or not (file or initial.zero_data):
            raise ModelError(f"{subject} a wrong initial_state, expected its own data_type, and zero_data or data_file")
        if len(sizes) != len(dims) or any(a < 0 or b not in (DYNAMIC, a) for a, b in zip(sizes, dims, strict=True)):
            raise ModelError(f"{subject} the initial dims {sizes}, expected fixed sizes that fit its dims {list(dims)}")
    shape, is_text = (*lead, *sizes), dtype is dtypes.STRING
    if (size := math.prod(shape) * dtype.numpy.itemsize) > max_bytes:
        raise ModelError(f"{subject} {format_size(size)}: make it smaller, or raise {option('max_queue_size')}")
    if file:  # As in Triton, a file of numbers may be longer than the state.
        raw = version.initial_state_files[file][: None if is_text else size]
        try:
            array = codec.from_raw(given.input_name, dtype, shape, raw, as_bytes if version.is_python else as_text)
        except InputError as error:
            raise ModelError(f"{subject} the data_file {file!r}, which does not fit it: {error}") from None
    else:
        array = filled(shape, (b"" if version.is_python else "") if is_text else 0, dtype.numpy)
    return State(
        input_name=given.input_name, output_name=given.output_name, shape=(*lead, *dims), initial=read_only(array)
    )


def _refuse_repeats(role: str, names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ModelError(f"config.pbtxt has the {role} {name!r} twice in its sequence_batching: remove one")
        seen.add(name)
