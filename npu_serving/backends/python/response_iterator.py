"""Gives a Python model the stream of responses of another model that it has called."""

import _thread
import asyncio
import threading
from concurrent.futures import Future
from typing import Any

from npu_serving.backends.python.responses import InferenceResponse, size_of, unpack_response
from npu_serving.backends.python.server_proxy import SERVER, running_future

_MOST_UNREAD_BYTES = 8 << 20
_RESPONSE_BYTES = 2048
"""About what a response takes beside its values."""


class IncomingStream:
    """Makes a call and collects its responses. It tells the server while many are unread."""

    def __init__(self, call: tuple[object, ...], result: Future[Any]) -> None:
        """`result` gets the iterator, with the first response."""
        self.responses: list[Future[InferenceResponse]] = [running_future()]
        """Until the stream ends, the last of these is still to come."""
        self._result: Future[Any] | None = result
        self._unread_bytes = 0
        self._is_abandoned = False
        self._counting = threading.RLock()
        with self._counting:  # A response may come before the number does.
            self.number = SERVER.ask_for_many(self._take, "infer", *call)

    def count(self, response: InferenceResponse, is_read: bool) -> None:
        size = _RESPONSE_BYTES + size_of(response._tensors)
        with self._counting:
            was_behind = self._is_behind
            self._unread_bytes += -size if is_read else size
            if self._is_behind != was_behind:
                SERVER.tell("behind", self.number, not was_behind)

    def abandon(self) -> None:
        """The other model runs to its end, as in Triton, but its responses are dropped."""
        with self._counting:
            self._is_abandoned = True
            SERVER.tell("behind", self.number, False)

    @property
    def _is_behind(self) -> bool:
        return self._unread_bytes > _MOST_UNREAD_BYTES and not self._is_abandoned

    def _take(self, packed: object, is_last: bool) -> None:
        if self._is_abandoned:
            return
        awaited, response = self.responses[-1], unpack_response(packed)
        if not is_last:
            self.responses.append(running_future())
        self.count(response, is_read=False)
        awaited.set_result(response)
        result, self._result = self._result, None  # Only the model may keep the iterator alive.
        if result:
            result.set_result(ResponseIterator(self))


class ResponseIterator:
    """Gives the responses of a call to another model, to `for` or to `async for`.

    As in Triton, the last response is empty if the model sent its final flag alone, and a loop
    that begins after the last response starts again from the first.
    """

    def __init__(self, stream: IncomingStream) -> None:
        self._stream, self._responses = stream, stream.responses
        self._at = 0

    def __iter__(self) -> "ResponseIterator":
        if self._at == len(self._responses):
            self._at = 0
        return self

    def __next__(self) -> InferenceResponse:
        if self._at == len(self._responses):
            raise StopIteration
        response = self._responses[self._at].result()
        self._at += 1
        self._stream.count(response, is_read=True)
        return response

    __aiter__ = __iter__

    async def __anext__(self) -> InferenceResponse:
        if self._at == len(self._responses):
            raise StopAsyncIteration
        await asyncio.wrap_future(self._responses[self._at])
        return next(self)

    def cancel(self) -> None:
        SERVER.tell("cancel", self._stream.number)

    def __del__(self) -> None:
        if not self._responses[-1].done():
            # This thread may be in the middle of sending something else.
            _thread.start_new_thread(self._stream.abandon, ())
