"""Each fuzz target, briefly and always on the same inputs."""

from random import Random

import pytest

from tests.fuzz.targets import NAMES, Target

_CHAINS, _CHANGES = 100, 4


@pytest.mark.parametrize("name", NAMES)
def test_every_seed_is_accepted(name):
    target = Target(name)

    assert [seed for seed in target.seeds if not target.check(seed)] == []


@pytest.mark.parametrize("name", NAMES)
def test_no_mutation_of_a_seed_is_a_finding(name):
    target, random, accepted = Target(name), Random(name), []
    for chain in range(_CHAINS):
        data = target.seeds[chain % len(target.seeds)]
        for _ in range(_CHANGES):
            data = target.mutate(data, random)[:8192]
            try:
                accepted.append(bool(target.check(data)))
            except Exception as error:
                raise AssertionError(f"{name} fails on {data!r}") from error

    assert 0.05 < sum(accepted) / len(accepted) < 0.95, "the mutations try only one side"
