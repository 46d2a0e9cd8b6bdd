"""Greedy answers in fp32 equal those of `transformers`, token for token."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.language import (
    SMOLLM,
    cases_of,
    downloaded,
    loaded,
    reference,
    tiny,
    tokens_from,
)

FAMILIES = ["llama", "llama3", "qwen2", "qwen3", "mistral", "glm", "glm4"]
TWO_BY_TWO = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}


def answers(model, cases, at_once=1, key="prompt"):
    def answer(case):
        return tokens_from(model, case[key], adapter=case.get("adapter"))

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(answer, cases))


def expected(cases):
    return [case["answer"] for case in cases]


@pytest.mark.parametrize("name", [*FAMILIES, "chatglm", "export-optimum", "export-chatglm"])
def test_each_form_answers_the_same_alone_and_among_eight(name):
    cases = cases_of(tiny(name))
    assert len({token for case in cases for token in case["answer"]}) > 20

    with loaded(tiny(name)) as model:
        assert answers(model, cases) == expected(cases)
        assert answers(model, cases * 3, at_once=8) == expected(cases * 3)


@pytest.mark.parametrize("name", ["llama3", "qwen3", "glm4", "chatglm"])
def test_a_model_cut_two_by_two_answers_the_same(name):
    cases = cases_of(tiny(name)) * 2

    with loaded(tiny(name), **TWO_BY_TWO) as model:
        assert answers(model, cases, at_once=8) == expected(cases)


@pytest.mark.parametrize("sizes", [{}, TWO_BY_TWO], ids=["whole", "2x2"])
def test_adapters_and_their_base_share_a_batch(sizes):
    adapters = {name: str(tiny(name)) for name in ("poet", "coder")}
    cases = [{**c, "adapter": a} for a in (None, *adapters) for c in cases_of(tiny(a or "llama"))]
    assert len({tuple(case["answer"]) for case in cases}) == len(cases)

    with loaded(tiny(), lora=adapters, max_streams=12, **sizes) as model:
        assert answers(model, cases, at_once=12) == expected(cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"precision": "int8"}, {"precision": "int8", **TWO_BY_TWO}]
)
def test_narrower_weights_move_the_odds_a_little(options):
    text = cases_of(tiny())[2]["prompt"]
    with loaded(tiny()) as exact, loaded(tiny(), **options) as narrow:
        moved = np.abs(np.subtract(exact.score(text), narrow.score(text)))

    assert 0 < moved.mean() < (0.02 if options["precision"] == "fp16" else 0.15)


@pytest.mark.slow
def test_smollm_answers_twenty_prompts_the_same_alone_and_among_eight():
    cases = cases_of(reference("real", downloaded(SMOLLM)))
    assert len(cases) == 20

    with loaded(SMOLLM) as model:
        assert answers(model, cases, key="given") == expected(cases)
        assert answers(model, cases, at_once=8, key="given") == expected(cases)
