"""Describes the server under load and what is sent to it, and makes single calls to it."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any

import orjson

from npu_serving.client.address import Address
from npu_serving.client.pool import Pool
from npu_serving.client.transports.errors import malformed_reply
from npu_serving.client.transports.http import Http, http_refusal
from npu_serving.client.transports.interface import ClientCall, ClientTransport
from npu_serving.client.waiting import Blocking, run_blocking
from npu_serving.core.errors import Cause, ServingError, one_line

_LARGEST_REPLY = 2 << 30


class NoAnswer(ServingError):
    """The server is absent or stalled, so other calls to it would fail too."""


@dataclass(frozen=True)
class Target:
    """Names the server, protocol and model to measure."""

    address: Address
    protocol: str
    model: str = ""
    timeout: float = 30.0
    headers: Mapping[str, str] = field(default_factory=dict)
    metrics: Address | None = None
    """Where /metrics is, if not at `address`."""

    @property
    def family(self) -> str:
        """kserve, paddle, pipeline or openai."""
        return self.protocol.partition("-")[0]

    @property
    def form(self) -> str:
        """The rest of the protocol's name, such as grpc."""
        return self.protocol.partition("-")[2]

    def call(
        self,
        transport: type[ClientTransport],
        path: str,
        body: bytes,
        headers: Mapping[str, str] = {},
    ) -> ClientCall:
        return ClientCall(transport, body, False, _LARGEST_REPLY, path, {**headers, **self.headers})

    def json_call(self, path: str, body: bytes) -> ClientCall:
        return self.call(Http, path, body, {"content-type": "application/json"})

    def send(self, call: ClientCall) -> bytes:
        deadline = time.monotonic() + self.timeout
        with closing(Pool(self.address)) as pool:
            try:
                answer = run_blocking(pool.call(call, deadline, Blocking()))
            except OSError as error:
                raise self._no_answer(error, deadline) from None
        if isinstance(answer, ServingError):
            raise _on_one_line(answer)
        return answer

    def get(self, path: str) -> bytes:
        host, port, is_tls = self.address
        connect = HTTPSConnection if is_tls else HTTPConnection
        deadline = time.monotonic() + self.timeout
        try:
            with closing(connect(host, port, timeout=self.timeout)) as connection:
                connection.request("GET", path, headers=self.headers)
                response = connection.getresponse()
                body = response.read()
        except OSError as error:
            raise self._no_answer(error, deadline) from None
        except HTTPException as error:
            raise malformed_reply("HTTP", type(error).__name__) from None
        if response.status != 200:
            raise _on_one_line(http_refusal(response.status, body, most_text=100))
        return body

    def _no_answer(self, error: OSError, deadline: float) -> NoAnswer:
        if time.monotonic() >= deadline:
            message = f"no answer from {self.address} in {self.timeout:g} s; if the model is that "
            return NoAnswer(Cause.DEADLINE, message + "slow, raise --timeout")
        return NoAnswer(
            Cause.UNAVAILABLE,
            f"cannot reach {self.address} ({one_line(error.strerror or error)}); "
            f"check that a server is running there, and that it speaks {self.protocol}",
        )


def parsed(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise malformed_reply("JSON", error) from None


def _on_one_line(error: ServingError) -> ServingError:
    return ServingError(error.cause, one_line(error))


def _accept_any(reply: bytes) -> int:
    return 0


@dataclass(frozen=True)
class BenchWorkload:
    """Holds the requests to send, and tells a good reply from a bad one."""

    calls: Sequence[ClientCall]
    """Encoded once, and sent in turn."""
    check: Callable[[bytes], int] = _accept_any
    """The tokens in a reply. Raises ServingError for a failure that came with a good status."""
    first_token: re.Pattern[bytes] | None = None
    """What marks text in a streamed reply."""
