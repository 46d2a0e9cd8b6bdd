"""The configured schedulers, on a clock and instances that the test drives by hand."""

import math
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import BatchLayout, InternalCaller, Request, RequestOptions
from npu_serving.scheduling.graph import Graph, GraphStep
from npu_serving.scheduling.ordering import InOrder
from npu_serving.scheduling.policy import BatchRule
from npu_serving.scheduling.priorities import PriorityLevels, PriorityPolicy, QueueRule
from npu_serving.scheduling.scheduler import Scheduler
from npu_serving.scheduling.sequences import (
    Controls,
    SequencePolicy,
    SequenceRule,
    SequenceState,
    Signal,
)
from tests.scheduling.parts import HandClock

seeded = settings(derandomize=True, max_examples=200, deadline=None)
MOST_ROWS = 4


class HandInstance:
    busy = property(lambda self: self._release is not None)
    free = property(lambda self: not self.busy)

    def __init__(self, answer):
        self.batches, self._answer, self._release = [], answer, None

    def run(self, batch, release):
        assert self._release is None, "an instance was given two batches at once"
        self.batches.append(batch)
        self._release = release

    def finish(self):
        if release := self._release:
            self._release = None
            release([self._answer(request.inputs) for request in self.batches[-1]])


class Bench:
    def __init__(
        self, policy, runners=1, keeps_order=False, answer=lambda inputs: {"y": -inputs["x"]}
    ):
        self.clock, self.runners = HandClock(), [HandInstance(answer) for _ in range(runners)]
        self.scheduler = Scheduler(policy(self.runners), self.runners, self.clock)
        self.scheduler.order = InOrder() if keeps_order else None
        self.sent, self.answers = [], []

    def send(self, rows=1, kind="same", **options):
        number = len(self.sent)
        inputs, caller = {"x": np.full(rows, number)}, SimpleNamespace(gone=False)
        finish = lambda outcome: self.answers.append((number, outcome))  # noqa: E731
        request = Request(
            inputs,
            caller,
            finish,
            math.inf,
            RequestOptions(**options),
            layout=BatchLayout(rows, kind),
        )
        self.sent.append(request)
        self.scheduler.submit(request)

    def act(self, kind, value):
        if kind == "send":
            self.send(**value)
        elif kind == "finish":
            self.runners[value % len(self.runners)].finish()
        elif kind == "leave" and self.sent:
            self.sent[value % len(self.sent)].caller.gone = True
        elif kind == "wait":
            self.clock.advance(value)

    def drain(self):
        for _ in range(4 * len(self.sent) + 4):
            self.clock.advance(5)
            for runner in self.runners:
                runner.finish()
        assert sorted(number for number, _ in self.answers) == list(range(len(self.sent)))
        assert self.scheduler.queued == 0

    def numbers(self, runner=0):
        return [[each.inputs["x"][0] for each in batch] for batch in self.runners[runner].batches]

    @property
    def served(self):
        return [
            (n, outcome) for n, outcome in self.answers if not isinstance(outcome, ServingError)
        ]


def dynamic(preferred=(), delay=0.0, levels=0, runners=1, keeps_order=False, most=8, **rule):
    queues = PriorityLevels(QueueRule(**{"capacity": 100, **rule}), levels, levels)
    return Bench(
        lambda _: PriorityPolicy("m", BatchRule(most, frozenset(preferred), delay), queues),
        runners,
        keeps_order,
    )


def scripts(requests):
    others = [
        st.tuples(st.sampled_from(["finish", "finish", "finish", "leave"]), st.integers(0, 50)),
        st.tuples(st.just("wait"), st.sampled_from([0, 0, 0.3, 1.5])),
    ]
    sends = st.tuples(st.just("send"), st.fixed_dictionaries(requests))
    return st.lists(st.one_of(sends, sends, *others), min_size=15, max_size=60)


ANY_REQUEST = {
    "rows": st.integers(1, MOST_ROWS),
    "kind": st.sampled_from(["a", "a", "b"]),
    "priority": st.integers(0, 4),
    "timeout": st.sampled_from([0, 0.5]),
}
ANY_RULE = {
    "most": st.just(MOST_ROWS),
    "preferred": st.sets(st.integers(1, MOST_ROWS)),
    "delay": st.sampled_from([0, 1]),
    "runners": st.integers(1, 3),
    "capacity": st.sampled_from([2, 100]),
    "timeout": st.sampled_from([0, 1]),
    "may_override": st.booleans(),
}


@seeded
@given(
    st.fixed_dictionaries({**ANY_RULE, "levels": st.integers(0, 3), "delays": st.booleans()}),
    scripts(ANY_REQUEST),
)
def test_each_request_is_answered_once_with_its_own_rows_within_the_batch_limit(rule, script):
    bench = dynamic(**rule)
    for action in script:
        bench.act(*action)
    bench.drain()

    for number, outcome in bench.served:
        assert outcome["y"].tolist() == [-number] * bench.sent[number].layout.rows
    batches = [batch for runner in bench.runners for batch in runner.batches]
    assert sum(map(len, batches)) == len(bench.served)
    for batch in batches:
        assert sum(each.layout.rows for each in batch) <= MOST_ROWS
        assert len({each.layout.batch_key for each in batch}) == 1


@seeded
@given(st.fixed_dictionaries(ANY_RULE), scripts(ANY_REQUEST))
def test_preserved_order_is_the_order_of_arrival(rule, script):
    bench = dynamic(**rule, keeps_order=True)
    for action in script:
        bench.act(*action)
    bench.drain()

    assert [n for n, _ in bench.served] == sorted(n for n, _ in bench.served)


@pytest.mark.parametrize(
    ("preferred", "rows", "first"),
    [
        ((2, 4), [1, 1, 1, 1, 1], [0, 1, 2, 3]),
        ((2, 4), [1, 1, 1], [0, 1]),
        ((4,), [3, 2, 1], [0]),
        ((8,), [4, 3, 2, 1], [0, 1]),
        ((2,), [5], [0]),
    ],
)
def test_before_the_delay_only_a_preferred_or_a_blocked_batch_leaves(preferred, rows, first):
    bench = dynamic(preferred, delay=5)
    for count in rows:
        bench.send(count)
    bench.clock.advance()

    assert bench.numbers() == [first]


def test_a_batch_under_the_preferred_size_waits_out_the_delay_and_no_longer():
    bench = dynamic((4,), delay=5)
    bench.send()
    bench.clock.advance(4.9)
    bench.send()
    bench.clock.advance()
    assert bench.numbers() == []

    bench.clock.advance(0.11)
    assert bench.numbers() == [[0, 1]]


def test_a_delayed_request_goes_behind_those_that_have_not_timed_out():
    bench = dynamic(most=1, timeout=1, delays=True)
    bench.send()
    bench.send()
    bench.clock.advance()
    bench.clock.advance(2)
    bench.send()
    bench.runners[0].finish()
    bench.clock.advance()
    bench.drain()

    assert bench.numbers() == [[0], [2], [1]]


def test_a_burst_is_not_refused_while_an_instance_is_free():
    bench = dynamic(most=1, capacity=2)
    for _ in range(4):
        bench.send()

    [(number, refusal)] = bench.answers
    assert (number, refusal.cause) == (3, Cause.OVERLOADED)


def sequences(is_direct, runners=1, delay=0.0, least=1, idle=1000.0):
    rule = SequenceRule(
        2 if is_direct else 3, idle, 100, BatchRule(2, delay=delay), is_direct, least
    )
    controls = Controls(
        signals={"ready": Signal("ready", (np.array([False]), np.array([True])))},
        id_input=("id", np.dtype(np.uint64)),
        states=[SequenceState("sum", "y", np.zeros(1, int))],
    )
    policy = partial(SequencePolicy, "m", rule, controls)
    return Bench(policy, runners, answer=lambda inputs: {"y": inputs["sum"] + inputs["x"]})


ANY_STEP = {
    "sequence": st.integers(1, 5),
    "kind": st.sampled_from(["a", "a", "b"]),
    "starts": st.booleans(),
    "ends": st.sampled_from([False, False, False, True]),
}


@seeded
@given(
    st.booleans(),
    st.integers(1, 3),
    st.sampled_from([0, 1]),
    st.sampled_from([1, 10]),
    scripts(ANY_STEP),
)
def test_a_sequence_runs_in_order_on_one_instance_with_its_own_state(
    is_direct, runners, delay, idle, script
):
    bench = sequences(is_direct, runners, delay, least=2, idle=idle)
    for action in script:
        bench.act(*action)
    bench.drain()

    places = {}
    for index, runner in enumerate(bench.runners):
        for batch in runner.batches:
            assert len(batch) <= 2
            for row, each in enumerate(batch):
                if each.inputs["ready"]:
                    assert each.inputs["id"] == each.options.sequence
                    places[each.inputs["x"][0]] = (index, row if is_direct else None)
    steps, finished_as = defaultdict(list), {n: at for at, (n, _) in enumerate(bench.served)}
    for number, outcome in sorted(bench.served, key=lambda pair: pair[0]):
        options = bench.sent[number].options
        if options.starts:
            steps[options.sequence] = []
        (so_far := steps[options.sequence]).append(number)
        assert outcome["y"].item() == sum(so_far)
        assert len({places[each] for each in so_far}) == 1
        assert sorted(so_far, key=finished_as.get) == so_far
    assert len(places) == len(bench.served)


def test_under_the_direct_strategy_an_idle_slot_gets_a_row_that_is_not_ready():
    bench = sequences(is_direct=True)
    bench.send(sequence=1, starts=True)
    bench.send(sequence=2, starts=True)
    bench.send(sequence=2)
    bench.drain()

    assert [
        [each.inputs["ready"].item() for each in batch] for batch in bench.runners[0].batches
    ] == [
        [True, True],
        [False, True],
    ]


def test_a_sequences_next_step_waits_until_the_state_of_its_last_has_been_kept():
    bench = sequences(is_direct=False)
    bench.send(sequence=1, starts=True)
    bench.send(sequence=1)
    bench.clock.advance()
    policy, [runner] = bench.scheduler.policy, bench.runners

    assert policy.take(runner, now=0) == []
    runner.finish()
    assert len(policy.take(runner, now=0)) == 1


def test_a_sequence_that_waits_for_a_slot_past_its_timeout_is_refused():
    bench = sequences(is_direct=True)
    for number in (1, 2, 3):
        bench.send(sequence=number, starts=True, timeout=1)
    bench.clock.advance()
    bench.clock.advance(2)

    [(number, refusal)] = bench.answers
    assert number == 2
    assert "timeout of the corresponding sequence has been expired" in refusal.message


@seeded
@given(st.integers(0, 3), st.integers(0, 3), st.randoms(use_true_random=False))
def test_replies_keep_their_order_through_two_forks_however_the_steps_finish(outer, inner, random):
    pending, replies, ends = [], [], []

    def fork(needs, gives, count):
        def submit(request):
            for number in range(count):
                request.on_reply({gives: (*request.inputs[needs], number)})
            request.finish({})

        return GraphStep(
            (needs,),
            lambda request: pending.append(lambda: submit(request)),
            (gives,),
            lambda: math.inf,
        )

    def step(needs, gives):
        def submit(request):
            pending.append(lambda: request.finish({gives: request.inputs[needs]}))

        return GraphStep((needs,), submit, (gives,))

    steps = [
        step("x", "a"),
        fork("a", "b", outer),
        step("b", "c"),
        fork("c", "d", inner),
        step("d", "y"),
    ]
    Graph(steps, ["y"]).submit(
        Request({"x": ()}, InternalCaller(), ends.append, math.inf, on_reply=replies.append)
    )
    while pending:
        assert not ends
        pending.pop(random.randrange(len(pending)))()

    assert [each["y"] for each in replies] == [(a, b) for a in range(outer) for b in range(inner)]
    assert ends == [{}]


@seeded
@given(st.integers(1, 4), st.integers(1, 20), st.frozensets(st.integers(1, 12)), st.booleans())
def test_a_group_is_the_batch_that_its_requests_would_have_formed(rows, count, preferred, waits):
    rule = BatchRule(12, preferred, delay=float(waits))
    waiting = [SimpleNamespace(layout=BatchLayout(rows, (), 12), queued_at=0.0)] * count

    leaving = rule.leaving_at_once(rows, count)

    # A full batch of no preferred size leaves at once too, but as ordinary requests.
    assert leaving == rule.form(waiting, 0.0)[0] or (waits and leaving == 0)
