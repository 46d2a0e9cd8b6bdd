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
