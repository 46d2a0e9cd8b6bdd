"""Defines `HttpClient` and `AsyncHttpClient`, which speak HTTP or gRPC and return raw replies."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from npu_serving.client import replies, requests
from npu_serving.client.base import AsyncContext, BaseClient, Endpoints
from npu_serving.client.cluster import Cluster
from npu_serving.client.requests import Feed, FetchNames, feed_tensors, fetch_names
from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.transports.http import Http
from npu_serving.client.waiting import run_blocking
from npu_serving.core.errors import bad_setup, quoted

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class _HttpClient(BaseClient):
    def __init__(
        self,
        ip: str = "127.0.0.1",
        port: str | int = "9393",
        service_name: str = "/GeneralModelService/inference",
    ) -> None:
        super().__init__(timeout_ms=20_000)
        self._cluster = Cluster(self._addresses(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"))
        self._headers: dict[str, str] = {}
        self._uses_protobuf = True
        self._uses_grpc = False
        self._wants_compressed_replies = False
        self.set_service_name(service_name)

    def connect(self, url: Endpoints | None = None, encryption: bool = False) -> None:
        """Names the servers; connections open as calls need them."""
        cluster = Cluster(self._addresses(self._cluster.urls if url is None else url, encryption))
        self.release()
        self._cluster = cluster

    def set_service_name(self, service_name: str) -> None:
        """The path that HTTP calls go to."""
        self._path = "/" + quote(service_name.removeprefix("/"), safe="/%?&=:")

    def set_http_proto(self, http_proto: bool) -> None:
        """False sends JSON."""
        self._uses_protobuf = http_proto

    def set_use_grpc_client(self, use_grpc_client: bool) -> None:
        self._uses_grpc = use_grpc_client

    def set_response_compress(self, try_response_gzip: bool) -> None:
        self._wants_compressed_replies = try_response_gzip

    def add_http_headers(self, headers: Mapping[str, str]) -> None:
        """Sent with every call; over gRPC, as metadata."""
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name) or not str(value).isprintable():
                raise bad_setup(f"header {quoted(name)} has a character that HTTP does not allow")
        self._headers = self._headers | {k.lower(): str(v).strip() for k, v in headers.items()}

    def release(self) -> None:
        self._cluster.close()

    async def _predict(
        self, over_grpc: bool, feed: Feed | None, fetch: FetchNames, batch: bool, log_id: int
    ) -> Any:
        is_json = not (over_grpc or self._uses_protobuf)
        encode = requests.as_json if is_json else requests.as_protobuf
        tensors, names = feed_tensors(self._config, feed, batch), fetch_names(self._config, fetch)
        body = encode(tensors, names, log_id)
        if over_grpc:
            call = self._call(Grpc, body, headers=self._grpc_headers())
        else:
            call = self._call(Http, body, self._path, self._http_headers(is_json))
        reply = await self._cluster.call(call, self._timeout_ms, self._retries, self._waiter)
        return replies.read_json(reply) if is_json else replies.read_protobuf(reply)

    def _http_headers(self, is_json: bool) -> dict[str, str]:
        headers = {"content-type": "application/json" if is_json else "application/proto"}
        if self._wants_compressed_replies:
            # Our server compresses a reply only if the request names an encoding of its own.
            headers |= {"accept-encoding": "gzip", "content-encoding": "identity"}
        return self._headers | headers

    def _grpc_headers(self) -> dict[str, str]:
        accepted = "gzip" if self._wants_compressed_replies else "identity"
        return self._headers | {"grpc-accept-encoding": accepted}


class HttpClient(_HttpClient):
    """Calls a model over HTTP or gRPC, and blocks.

    Safe to share between threads. As in the stock class, `need_variant_tag` does nothing.
    """

    def predict(
        self,
        feed: Feed | None = None,
        fetch: FetchNames = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
    ) -> Any:
        """The protobuf Response, or for JSON a dict; see `to_arrays`. Raises ServingError."""
        return run_blocking(self._predict(self._uses_grpc, feed, fetch, batch, log_id))

    def http_client_predict(
        self,
        feed: Feed | None = None,
        fetch: FetchNames = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
    ) -> Any:
        return run_blocking(self._predict(False, feed, fetch, batch, log_id))

    def grpc_client_predict(
        self,
        feed: Feed | None = None,
        fetch: FetchNames = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
    ) -> Any:
        return run_blocking(self._predict(True, feed, fetch, batch, log_id))


class AsyncHttpClient(_HttpClient, AsyncContext):
    """Is `HttpClient` for asyncio. Only `predict` is awaited, and many may run at once."""

    async def predict(
        self,
        feed: Feed | None = None,
        fetch: FetchNames = None,
        batch: bool = False,
        need_variant_tag: bool = False,
        log_id: int = 0,
    ) -> Any:
        return await self._predict(self._uses_grpc, feed, fetch, batch, log_id)
