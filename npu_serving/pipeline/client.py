"""Calls a pipeline over gRPC, with the methods of Paddle Serving's client."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from npu_serving.client.base import BaseClient, Endpoints
from npu_serving.client.cluster import Cluster
from npu_serving.client.transports.grpc import Grpc
from npu_serving.client.waiting import Blocking, run_blocking
from npu_serving.core.errors import bad_setup
from npu_serving.core.tensors import lod_key
from npu_serving.pipeline.worker.job import CURRENT_JOB
from npu_serving.protocols.pipeline.messages import PROFILE_KEY, RPC_PATH, Request, Response
from npu_serving.protocols.pipeline.tensors import write_tensor
from npu_serving.protocols.pipeline.text_arrays import array_text

_MOST_CALLS_IN_FLIGHT = 64


class PipelineClient(BaseClient):
    """Sends requests to a pipeline. It is safe to share between threads."""

    def __init__(self) -> None:
        super().__init__(timeout_ms=3_600_000)
        self._cluster: Cluster | None = None
        self._threads: dict[int, ThreadPoolExecutor] = {}  # By process: a fork leaves them behind.

    def connect(self, endpoints: Endpoints) -> None:
        self.release()
        self._cluster = Cluster(self._addresses(endpoints))

    def release(self) -> None:
        if self._cluster:
            self._cluster.close()

    def predict(
        self,
        feed_dict: dict[str, Any],
        fetch: object = None,
        asyn: bool = False,
        pack_tensor_format: bool = False,
        use_tensor_bytes: bool = False,
        profile: bool = False,
        log_id: int = 0,
    ) -> Any:
        """The Response, or with `asyn` a future of it. `fetch` is never sent.

        A pipeline's own errors are in `err_no`. A failure to reach it raises ServingError.
        """
        if not isinstance(feed_dict, dict):
            raise TypeError(f"expected a dict to send, but got a {type(feed_dict).__name__}")
        feed = {**feed_dict, **({PROFILE_KEY: "1"} if profile else {})}
        named_id = int(feed.pop("logid", 0))
        request = Request(logid=log_id or named_id, clientip=feed.pop("clientip", ""))
        if pack_tensor_format:
            _add_tensors(request, feed, use_tensor_bytes)
        else:
            request.key.extend(feed)
            request.value.extend(map(_as_text, feed.values()))
        job = CURRENT_JOB.get()  # In an op, the remote pipeline continues the request's trace.
        headers = json.loads(job.trace) if job and job.trace else {}
        if not asyn:
            return self._send(request, headers)
        threads = self._threads.setdefault(os.getpid(), ThreadPoolExecutor(_MOST_CALLS_IN_FLIGHT))
        return threads.submit(self._send, request, headers)

    def _send(self, request: Any, headers: dict[str, str]) -> Any:
        if self._cluster is None:
            raise bad_setup("call connect(['host:port']) before predict()")
        call = self._call(Grpc, request.SerializeToString(), RPC_PATH, headers)
        sending = self._cluster.call(call, self._timeout_ms, self._retries, Blocking())
        return Response.FromString(run_blocking(sending))


def _checked(value: object) -> Any:
    if not isinstance(value, str | list | np.ndarray):
        raise TypeError(f"expected a string, list or array, but got a {type(value).__name__}")
    return value if isinstance(value, str) else np.asarray(value)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else array_text(_checked(value))


def _add_tensors(request: Any, feed: dict[str, Any], as_npy: bool) -> None:
    for name, value in feed.items():
        if name == PROFILE_KEY:
            request.key.append(name)
            request.value.append(value)
        elif not name.endswith(".lod"):
            offsets = np.ravel(feed.get(lod_key(name), [])).tolist()
            write_tensor(request.tensors.add(name=name, lod=offsets), _checked(value), as_npy)
