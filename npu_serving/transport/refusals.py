"""Counts the calls that fail outside inference, which has counters of its own."""

from collections import Counter

from npu_serving.core.errors import Cause, ServingError

REFUSALS: Counter[Cause] = Counter()
"""This process's. A front end hands its own to the main process."""


def counted(refusal: ServingError) -> ServingError:
    REFUSALS[refusal.cause] += 1
    return refusal
