from npu_serving.core.errors import invalid
from npu_serving.scheduling.graph import Graph, GraphStep
from tests.scheduling.parts import outcome_of, request


def diamond():
    """x feeds a and b, and both feed c. The requests that each step has been given, by name."""
    given = {name: [] for name in "abc"}
    needs = {"a": ("x",), "b": ("x",), "c": ("a", "b")}
    whole = request(1)
    Graph([GraphStep(needs[name], given[name].append) for name in given], ["c"]).submit(whole)
    return whole, given


def test_branches_start_together_and_a_join_waits_for_both():
    whole, given = diamond()

    given["b"][0].finish({"b": 2})
    assert given["c"] == []
    given["a"][0].finish({"a": 1})
    assert given["c"][0].inputs == {"a": 1, "b": 2}
    given["c"][0].finish({"c": 3, "spare": 4})
    assert outcome_of(whole) == {"c": 3}


def test_the_first_error_is_the_only_answer_and_nothing_starts_after_it():
    whole, given = diamond()

    given["a"][0].finish(error := invalid("no"))
    given["b"][0].finish({"a": 1, "b": 2})

    assert outcome_of(whole) is error and given["c"] == []


def test_a_step_may_give_a_later_ones_value_and_so_skip_it():
    whole, given = diamond()

    given["a"][0].finish({"c": 9})

    assert outcome_of(whole) == {"c": 9} and given["c"] == []


def test_a_graph_that_can_go_no_further_fails_and_does_not_hang():
    whole, given = diamond()

    given["a"][0].finish({})
    given["b"][0].finish({"b": 2})

    assert "no step gave ['c']" in outcome_of(whole).message


def forked(window=2):
    """x feeds a step that forks, and each of its replies feeds another step."""
    forks, afters, replies, whole = [], [], [], request(1)
    whole.on_reply = replies.append
    fork = GraphStep(("x",), forks.append, ("a",), lambda: window)
    Graph([fork, GraphStep(("a",), afters.append, ("b",))], ["b"]).submit(whole)
    return whole, forks[0], afters, replies


def test_a_forks_room_returns_only_as_its_replies_leave_in_order():
    _, fork, afters, replies = forked(window=2)
    fork.on_reply({"a": 1})
    fork.on_reply({"a": 2})

    afters[1].finish({"b": 2})
    assert (fork.room(True), replies) == (0, [])
    afters[0].finish({"b": 1})
    assert (fork.room(False), replies) == (2, [{"b": 1}, {"b": 2}])


def test_a_fork_has_no_room_while_its_caller_has_none():
    whole, fork, _, _ = forked()
    whole.room = lambda is_urgent: 9 if is_urgent else 0

    assert (fork.room(False), fork.room(True)) == (0, 2)


def test_an_error_ends_a_stream_after_the_earlier_replies_and_cancels_the_rest():
    whole, fork, afters, replies = forked()
    for number in range(3):
        fork.on_reply({"a": number})

    afters[2].finish({"b": 2})
    afters[1].finish(error := invalid("no"))
    afters[0].finish({"b": 0})
    fork.on_reply({"a": 3})
    fork.finish({})

    assert replies == [{"b": 0}] and outcome_of(whole) is error
    assert fork.caller.gone and len(afters) == 3
