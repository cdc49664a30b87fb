"""Overload, and the queue policies of a config.pbtxt."""

import random
import time

import numpy as np
import pytest

from tests.server.local import LocalCall
from tests.support import RELU, build, floats, model, run
from trtserve import InputError

ROW = floats(1, 4)
HOUR = 3600 * 10**6


@pytest.fixture(scope="module")
def engine():
    return build(RELU, max_batch=8)


def batching(text, max_batch=8):
    return f"max_batch_size: {max_batch} dynamic_batching {{ {text} }}"


def refusal(answer):
    """It must be there at once."""
    return answer.exception(0).status, str(answer.exception(0))


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (None, {"max_queue_requests": 3}, "3 requests: try again later, or raise `max_queue`"),
        (None, {"max_queue_bytes": 3 * ROW.nbytes}, "`max_queue_size`"),
        (batching("default_queue_policy { max_queue_size: 3 }"), {}, "max_queue_size in its config.pbtxt"),
    ],
)
def test_a_full_queue_refuses_at_once_and_recovers(serve, engine, config, options, words):
    served = serve(engine, config, **options)
    with served.busy():
        accepted, (status, message) = [served.send(x=ROW) for _ in range(3)], refusal(served.send(x=ROW))
        assert (served.model.report().waiting, served.model.report().waiting_bytes) == (3, 3 * ROW.nbytes)
    assert status == "RESOURCE_EXHAUSTED" and words in message
    assert all(each.result(30) for each in accepted) and served.send(x=ROW).result(30)
    assert served.model.statistics.counts().failures == {"REJECTED": 1}


def test_a_request_larger_than_the_queue_is_taken_alone(serve, engine):
    assert serve(engine, max_queue_bytes=1).send(x=ROW).result(30)


def test_cancelled_requests_make_room(serve, engine):
    served, call = serve(engine, max_queue_requests=2), LocalCall()
    with served.busy():
        gone = [served.send(call, x=floats(3, 4)) for _ in range(2)]
        call.cancelled = True
        kept = served.send(x=ROW)
        assert [refusal(each)[0] for each in gone] == ["CANCELLED"] * 2
    assert kept.result(30) and served.runs() == {1: 1}


def test_priorities(serve, engine):
    served = serve(engine, batching("priority_levels: 3 default_priority_level: 2", max_batch=1))
    with served.busy():
        sent = [served.send(parameters={"priority": level}, x=ROW) for level in (3, 0, 1, 99, 2, 1)]
    assert all(each.result(30) for each in sent)
    assert [sent.index(each) for each in served.answered] == [2, 5, 1, 3, 4, 0]


def test_a_level_has_its_own_bound(serve, engine):
    policy = "priority_queue_policy { key: 2 value { max_queue_size: 1 } }"
    served = serve(engine, batching(f"priority_levels: 2 default_priority_level: 2 {policy}"))
    with served.busy():
        sent = [served.send(parameters={"priority": level}, x=ROW) for level in (2, 2, 1, 1)]
        assert [each.done() for each in sent] == [False, True, False, False]


@pytest.mark.parametrize(
    ("policy", "parameters"),
    [
        ("default_timeout_microseconds: 1000", {}),
        ("default_timeout_microseconds: 1000 allow_timeout_override: true", {"timeout": HOUR}),
        (f"default_timeout_microseconds: {HOUR} allow_timeout_override: true", {"timeout": 1000}),
    ],
)
def test_a_request_that_times_out_hears_of_it_while_the_model_is_busy(serve, engine, policy, parameters):
    served = serve(
        engine,
        batching(
            f"priority_levels: 2 default_priority_level: 1 priority_queue_policy {{ key: 2 value {{ {policy} }} }}"
        ),
    )
    with served.busy():
        error = served.send(parameters=parameters | {"priority": 2}, x=ROW).exception(30)
    assert error.status == "UNAVAILABLE" and "timeout" in str(error)
    assert served.runs() == {}


def test_a_requests_own_timeout_counts_only_where_allowed(serve, engine):
    served = serve(engine, batching(""))
    with served.busy():
        answer = served.send(parameters={"timeout": 1}, x=ROW)
        time.sleep(0.02)
    assert answer.result(30)


def test_the_delay_action_sends_a_late_request_to_the_back(serve, engine):
    policy = "default_queue_policy { timeout_action: DELAY allow_timeout_override: true }"
    served = serve(engine, batching(policy, max_batch=1))
    with served.busy():
        late, patient = served.send(parameters={"timeout": 1}, x=ROW), served.send(x=ROW)
    assert late.result(30) and served.answered == [patient, late]


def test_a_request_is_delayed_until_a_preferred_size_or_a_shutdown(serve, engine):
    served = serve(engine, batching(f"preferred_batch_size: [3] max_queue_delay_microseconds: {HOUR}"))
    sent = [served.send(x=ROW) for _ in range(4)]
    assert all(each.result(30) for each in sent[:3])
    assert (served.runs(), sent[3].done()) == ({3: 1}, False)
    served.model_host.drain()
    assert sent[3].result(30)


def test_a_full_batch_or_the_end_of_the_delay_ends_the_wait(serve, engine):
    served = serve(engine, batching(f"max_queue_delay_microseconds: {2**64 - 1}", max_batch=2))
    assert all(each.result(30) for each in [served.send(x=ROW), served.send(x=ROW)])
    assert serve(engine, batching("max_queue_delay_microseconds: 20000")).send(x=ROW).result(30).queue_us >= 20000


@pytest.mark.parametrize("seed", range(6))
def test_batched_answers_equal_solo_ones(serve, seed):
    """Among requests of other shapes and priorities, some cancelled and some that make the model fail."""
    rng, text = (
        random.Random(seed),
        """(int64[N,L] ids, float[N,1] gain) => (float[N,L,3] y, float[N,3] total) {
        rows = Gather(table, ids)  wide = Unsqueeze(gain, last)  y = Mul(rows, wide)
        total = ReduceMax<axes=[1], keepdims=0>(y)
    }""",
    )
    engine = build(model(text, table=floats(50, 3), last=[2]), max_batch=8)
    preferred = rng.choice(["", "preferred_batch_size: [2, 5]", "max_queue_delay_microseconds: 500"])
    served = serve(engine, batching(f"priority_levels: 3 default_priority_level: 2 {preferred}"))
    sent = []
    with served.busy():
        for number in range(120):
            rows, fate, call = (
                rng.randint(1, 5),
                rng.choices(["good", "faulty", "cancelled"], [10, 1, 1])[0],
                LocalCall(),
            )
            ids = np.random.default_rng(number).integers(50, size=(rows, rng.randint(1, 3)))
            ids[-1, -1] += 99 * (fate == "faulty")
            inputs = {"ids": ids, "gain": floats(rows, 1, seed=number)}
            sent.append((fate, inputs, served.send(call, {"priority": rng.randint(0, 3)}, **inputs)))
            call.cancelled = fate == "cancelled"
    for fate, inputs, answer in sent:
        if fate == "good":
            for name, expected in run(engine, **inputs).items():
                np.testing.assert_array_equal(answer.result(30)[name], expected, strict=True)
        elif fate == "faulty":
            assert isinstance(answer.exception(30), InputError)
        else:
            assert answer.exception(30).status == "CANCELLED"
    counts, good = served.model.statistics.counts(), [inputs for fate, inputs, _ in sent if fate == "good"]
    assert counts.rows == sum(len(inputs["ids"]) for inputs in good)
    assert counts.runs_by_rows.total() < len(good) and max(counts.runs_by_rows) <= 8
