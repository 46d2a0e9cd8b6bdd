"""Checks HCCL, which sums across the cards that share a language model."""

import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import combinations

import numpy as np

from npu_serving.backends.ascend.session import AclSession
from npu_serving.cann.hccl import LIBRARY
from npu_serving.cann.toolkit import Toolkit
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import EngineOptions
from npu_serving.core.tensors import Array
from npu_serving.devices.card import Card
from npu_serving.devices.probe import folders
from npu_serving.generation.hccl_rules import claim_hccl, hccl_environment, why_no_hccl
from npu_serving.generation.worker.decoder import join_with_hccl
from npu_serving.generation.worker.shard import Shard
from npu_serving.tools.selftest.checks import error_of, problem_with
from npu_serving.tools.selftest.on_card import SelftestStep, run_on_card
from npu_serving.tools.selftest.report import CardResult, CheckResult

SUM, RELEASE = "HCCL sum", "HCCL release"
_COUNT, _RUNS = 1 << 16, 20
_SECONDS_ALONE = 0.4


def try_hccl(
    devices: Sequence[Device], cards: Sequence[Card], toolkit: Toolkit, timeout: float
) -> CardResult:
    """Runs the checks on the first two of these devices that HCCL can join."""
    try:
        pair = _choose_pair(devices, cards, toolkit)
    except ServingError as error:
        return CardResult("two cards", "", [CheckResult(SUM, skipped=str(error))])
    environment = toolkit.environment() | hccl_environment(4 * _COUNT)
    checks, output = list[CheckResult](), ""
    # Each has a process of its own, since a Duo must join before it takes any memory.
    for name, run in [(SUM, _sum), (RELEASE, _release)]:
        step = SelftestStep(name, partial(run, pair, cards))
        outcome = run_on_card(pair[0], [step], environment, timeout)
        checks, output = checks + outcome.checks, output + outcome.output
        if any(check.problem for check in checks):
            break
    return CardResult(" and ".join(map(str, pair)), pair[0].chip, checks, output)


def _choose_pair(
    devices: Sequence[Device], cards: Sequence[Card], toolkit: Toolkit
) -> Sequence[Device]:
    searched = folders(toolkit.environment().get("LD_LIBRARY_PATH", ""))
    if not any((folder / LIBRARY).exists() for folder in searched):
        raise ServingError(Cause.UNSUPPORTED, f"{toolkit.home} has no {LIBRARY}")
    reason = "it needs two cards of one chip that passed the other checks"
    for pair in combinations(devices, 2):
        if pair[0].chip == pair[1].chip and not (reason := why_no_hccl(pair, cards) or ""):
            try:
                claim_hccl(pair).close()
                return pair
            except ServingError as error:
                reason = str(error)
    raise ServingError(Cause.UNSUPPORTED, reason)


@contextmanager
def _joined(pair: Sequence[Device], cards: Sequence[Card]) -> Iterator[list[Shard]]:
    shards = [Shard(device, rank, is_alone=False) for rank, device in enumerate(pair)]
    with ExitStack() as claim:
        try:
            for shard in shards:
                shard.submit(shard.open, SUM, EngineOptions()).result()
            claim.push(join_with_hccl(shards, cards))
            yield shards
        finally:
            wait([shard.submit(shard.close) for shard in shards])


def _add_up(shard: Shard, part: Array) -> Array:
    try:
        return shard.place.get(shard.add_up(shard.place.put("part", part)))
    except BaseException:
        shard.on_failure()
        raise


def _sum(
    pair: Sequence[Device], cards: Sequence[Card], name: str, session: AclSession, device: Device
) -> CheckResult:
    parts = np.random.default_rng(0).normal(size=(_RUNS, 2, _COUNT)).astype(np.float32)
    errors, seconds, started = [], [], time.perf_counter()
    with _joined(pair, cards) as shards:
        join_seconds = time.perf_counter() - started
        for both in parts:
            started = time.perf_counter()
            sums = [shard.submit(_add_up, shard, both[shard.rank]) for shard in shards]
            # The rank that really failed comes first, and the one that it woke last.
            sums.sort(key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
            errors += [error_of(each.result(), both.sum(axis=0)) for each in sums]
            seconds.append(time.perf_counter() - started)
    worst, run_ms = max(errors), 1000 * statistics.median(seconds)
    detail = f"{_COUNT} float32 values"
    return CheckResult(name, problem_with(worst), detail, worst, None, join_seconds, run_ms)


def _release(
    pair: Sequence[Device], cards: Sequence[Card], name: str, session: AclSession, device: Device
) -> CheckResult:
    """One rank waits in a sum, and the other reports a failure and never comes."""
    if not session.can_stop_waiting:
        why = "this toolkit cannot stop a wait, so the server ends the worker"
        return CheckResult(name, skipped=why)
    with _joined(pair, cards) as (waiting, failing):

        def wait_alone() -> bool:
            held = waiting.place.put("part", np.ones(_COUNT, np.float32))
            threading.Timer(_SECONDS_ALONE, failing.on_failure).start()
            with suppress(threading.BrokenBarrierError):
                waiting.add_up(held)
                return False
            return True

        if not waiting.submit(wait_alone).result():
            return CheckResult(name, "a sum ended although one of its two cards took no part")
    return CheckResult(name, None, "a rank stopped waiting for one that had failed")
