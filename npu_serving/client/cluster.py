"""Balances calls over servers that hold the same model, and fails over between them."""

import itertools
import random
import time
from collections.abc import Sequence

from npu_serving.client.address import Address
from npu_serving.client.pool import Pool
from npu_serving.client.transports.interface import ClientCall
from npu_serving.client.waiting import Waiter
from npu_serving.core.backoff import growing_delays
from npu_serving.core.errors import Cause, ServingError

_AVOID_FAILED_SECONDS = 5.0
_ANOTHER_MAY_SERVE = (Cause.OVERLOADED, Cause.UNAVAILABLE)


class Cluster:
    """Sends each call to the least busy server, and to another if that one fails."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self.urls = [f"{'https' if address.tls else 'http'}://{address}" for address in addresses]
        self._pools = [Pool(address) for address in addresses]
        self._turns = itertools.count(random.SystemRandom().randrange(len(addresses)))

    async def call(
        self, call: ClientCall, timeout_ms: float, retries: int, waiter: Waiter
    ) -> bytes:
        """Tries each server once, and up to `retries` times more while none can be reached."""
        deadline = time.monotonic() + timeout_ms / 1000
        faults: dict[Address, str] = {}
        for pause in [0, *itertools.islice(growing_delays(0.05, 1), retries)]:
            if pause:
                if time.monotonic() + pause >= deadline:
                    break
                await waiter.sleep(pause)
            refusal = None
            for pool in self._in_order():
                try:
                    answer = await pool.call(call, deadline, waiter)
                except OSError as error:
                    pool.failed_at = time.monotonic()
                    if pool.failed_at >= deadline:
                        raise _timed_out(pool.address, timeout_ms) from None
                    faults[pool.address] = error.strerror or str(error)
                    continue
                if isinstance(answer, bytes):
                    return answer
                refusal = answer
                if refusal.cause not in _ANOTHER_MAY_SERVE:
                    break
            if refusal:
                raise refusal
        raise _unreachable(faults)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _in_order(self) -> list[Pool]:
        """The least busy first, equals in turn, and those that lately failed last."""
        first = next(self._turns) % len(self._pools)
        lately = time.monotonic() - _AVOID_FAILED_SECONDS
        return sorted(
            self._pools[first:] + self._pools[:first],
            key=lambda pool: (pool.failed_at > lately, len(pool.in_flight)),
        )


def _timed_out(address: Address, timeout_ms: float) -> ServingError:
    return ServingError(
        Cause.DEADLINE,
        f"no answer from {address} in {timeout_ms:g} ms; allow longer with set_timeout_ms()",
    )


def _unreachable(faults: dict[Address, str]) -> ServingError:
    listed = ", ".join(f"{address} ({why})" for address, why in faults.items())
    return ServingError(
        Cause.UNAVAILABLE, f"cannot reach {listed}; check that the server is running there"
    )
