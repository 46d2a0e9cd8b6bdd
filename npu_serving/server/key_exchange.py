"""Takes an encrypted model's key from a Paddle Serving client, and tells it the port."""

import asyncio
import base64
import hmac
import logging
from collections.abc import Awaitable, Callable
from functools import partial

import orjson

from npu_serving.core.background import Tasks
from npu_serving.core.errors import Cause, ServingError, invalid
from npu_serving.core.json_text import read_json
from npu_serving.core.offload import result_of
from npu_serving.core.pieces import Bytes
from npu_serving.transport.call import check_may_manage
from npu_serving.transport.connection import for_caller
from npu_serving.transport.http_call import HttpCall
from npu_serving.transport.routes import Routes
from npu_serving.transport.statuses import STATUS_OF, counted

log = logging.getLogger(__name__)


class KeyExchange:
    """Waits for a client to post the key, and checks it."""

    def __init__(
        self, key: bytes | None, try_key: Callable[[bytes], Awaitable[None]], port: int | None
    ) -> None:
        """`try_key` raises ServingError for a wrong one. The key is never written anywhere."""
        self.key = key
        self.has_loaded = asyncio.Event()
        self._try_key = try_key
        self._port = port
        self._has_key = asyncio.Event()
        self._trying = asyncio.Lock()
        self._tasks = Tasks()

    def add_to(self, routes: Routes) -> None:
        routes.http.setdefault(b"/", {})[b"POST"] = self._start

    async def wait_for_key(self) -> None:
        if self.key is None:
            log.info("waiting for a client that may manage the server to send the model's key")
            await self._has_key.wait()

    def _start(self, call: HttpCall) -> None:
        self._tasks.start(self._answer(call))

    async def _answer(self, call: HttpCall) -> None:
        try:
            await self._take(call, await result_of(call, partial(_key_in, call.body)))
        except Exception as error:
            refusal = counted(for_caller(error))
            document = {"message": refusal.message, "error": refusal.message}
            call.respond(orjson.dumps(document), status=STATUS_OF[refusal.cause].http)
        else:
            await self.has_loaded.wait()  # The stock client calls as soon as it has the port.
            call.respond(orjson.dumps({"endpoint_list": [self._port or _port_asked(call)]}))

    async def _take(self, call: HttpCall, key: bytes) -> None:
        async with self._trying:
            if self.key is None:
                check_may_manage(call)
                await self._try_key(key)
                self.key = key
                self._has_key.set()
        if not hmac.compare_digest(key, self.key):
            raise ServingError(Cause.FORBIDDEN, "this is not the model's key")


def _key_in(body: Bytes) -> bytes:
    try:
        return base64.b64decode(read_json(body)["key"])
    except (LookupError, TypeError, ValueError):
        raise invalid('expected {"key": BASE64}; call use_key() before connect()') from None


def _port_asked(call: HttpCall) -> int:
    """As the client knows it, which behind a port mapping is not as we do."""
    port = call.headers.get(b"host", b"").rpartition(b":")[2]
    return int(port) if port.isdigit() and len(port) <= 5 else 80
