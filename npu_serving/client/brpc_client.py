"""Defines `Client` and `AsyncClient`, which speak brpc and return arrays."""

import random
from typing import Any, NamedTuple

from npu_serving.client import replies, requests
from npu_serving.client.base import AsyncContext, BaseClient, Endpoints, at_least
from npu_serving.client.cluster import Cluster
from npu_serving.client.requests import Feed, FetchNames, feed_tensors, fetch_names
from npu_serving.client.transports.brpc import Brpc
from npu_serving.client.waiting import run_blocking
from npu_serving.core.errors import bad_setup

_RANDOM = random.SystemRandom()  # So that the caller's seeded generator does not advance.


class _Variant(NamedTuple):
    tag: str
    cluster: Cluster
    weight: float


class _BrpcClient(BaseClient):
    def __init__(self) -> None:
        super().__init__(timeout_ms=200_000)
        self._added: list[_Variant] = []
        self._connected: list[_Variant] = []

    def add_variant(self, tag: str, cluster: Endpoints, variant_weight: float | str) -> None:
        """For an A/B test: these servers get a share of the calls, by weight."""
        is_digits = isinstance(variant_weight, str) and variant_weight.isdecimal()
        weight = at_least(0, "a weight", int(variant_weight) if is_digits else variant_weight)
        self._added.append(_Variant(tag, Cluster(self._addresses(cluster)), weight))

    def connect(self, endpoints: Endpoints | None = None, encryption: bool = False) -> None:
        """Names the servers; connections open as calls need them. Variants take precedence."""
        variants = list(self._added)
        if endpoints is not None and not variants:
            variants = [_Variant("default", Cluster(self._addresses(endpoints, encryption)), 1)]
        if not any(variant.weight for variant in variants):
            raise bad_setup("connect() needs endpoints, or add_variant() with a weight above 0")
        self.release()
        self._connected = variants

    def set_rpc_timeout_ms(self, rpc_timeout: float) -> None:
        self.set_timeout_ms(rpc_timeout)

    def release(self) -> None:
        for variant in self._connected:
            variant.cluster.close()

    async def _predict(
        self, feed: Feed | None, fetch: FetchNames, batch: bool, need_variant_tag: bool, log_id: int
    ) -> Any:
        variant = self._choose_variant()
        tensors, names = feed_tensors(self._config, feed, batch), fetch_names(self._config, fetch)
        call = self._call(Brpc, requests.as_protobuf(tensors, names, log_id))
        reply = await variant.cluster.call(call, self._timeout_ms, self._retries, self._waiter)
        outputs = replies.read_arrays(reply)
        return [outputs, variant.tag] if need_variant_tag else outputs

    def _choose_variant(self) -> _Variant:
        if not (variants := self._connected):
            raise bad_setup("call connect(['host:port']) before predict()")
        if len(variants) == 1:
            return variants[0]
        return _RANDOM.choices(variants, [variant.weight for variant in variants])[0]


class Client(_BrpcClient):
    """Calls a model over brpc, and blocks. It is safe to share between threads."""

    def predict(
        self,
        feed: Feed | None = None,
        fetch: FetchNames = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
    ) -> Any:
        """`{name: array}`, or `[that, tag]` if `need_variant_tag`. Raises ServingError.

        `batch` says that the inputs already have their batch axis.
        """
        return run_blocking(self._predict(feed, fetch, batch, need_variant_tag, log_id))


class AsyncClient(_BrpcClient, AsyncContext):
    """Is `Client` for asyncio. Only `predict` is awaited, and any number may run at once."""

    async def predict(
        self,
        feed: Feed | None = None,
        fetch: FetchNames = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
    ) -> Any:
        return await self._predict(feed, fetch, batch, need_variant_tag, log_id)
