"""Answers a repeated request from memory, forgetting the least recently used first."""

import hashlib
from collections import OrderedDict
from functools import partial

from npu_serving.core.errors import ServingError
from npu_serving.core.request import Outcome, Request, Servable, with_parameters_of
from npu_serving.core.spec import Signature
from npu_serving.core.tenants import tenant_of
from npu_serving.core.tensors import STRING, Tensors
from npu_serving.scheduling.stats import stats_of

_BOOKKEEPING_BYTES = 256


class Replies:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._room = max_bytes
        self._replies: OrderedDict[bytes, Tensors] = OrderedDict()
        self._era = 0

    def key_of(self, request: Request, scope: object = None) -> bytes:
        """Each API key has its own replies, or a quick one would tell what another had asked."""
        digest = hashlib.sha256(repr((self._era, tenant_of(request.caller), scope)).encode())
        for name, array in sorted(request.inputs.items()):
            digest.update(repr((name, array.dtype.str, array.shape)).encode())
            is_text = array.dtype == STRING
            digest.update(repr(array.tolist()).encode() if is_text else array.tobytes())
        return digest.digest()

    def get(self, key: bytes) -> Tensors | None:
        if key in self._replies:
            self._replies.move_to_end(key)
        return self._replies.get(key)

    def keep(self, key: bytes, outputs: Tensors) -> None:
        if key not in self._replies and (size := _size(outputs)) <= self._max_bytes:
            # Copies, since a view would keep its whole batch alive.
            copies = {name: array.copy() for name, array in outputs.items()}
            self._replies[key] = with_parameters_of(outputs, copies)
            self._room -= size
            while self._room < 0:
                self._room += _size(self._replies.popitem(last=False)[1])

    def forget(self) -> None:
        """Replies that are still on their way have old keys, which nothing will ask for."""
        self._era += 1
        self._replies.clear()
        self._room = self._max_bytes


class ReplyCache:
    def __init__(self, model: Servable, replies: Replies) -> None:
        self.name = model.name
        self._model = model
        self._replies = replies
        self._traffic = stats_of(self.name)

    @property
    def signature(self) -> Signature:
        return self._model.signature

    def submit(self, request: Request) -> None:
        self._traffic.follow(request)
        key = self._replies.key_of(request)
        if (known := self._replies.get(key)) is not None:
            request.finish(known)
        else:
            self._model.submit(request.derive(request.inputs, partial(self._keep, key, request)))

    def _keep(self, key: bytes, request: Request, outcome: Outcome) -> None:
        if not isinstance(outcome, ServingError):
            self._replies.keep(key, outcome)
        request.finish(outcome)


def _size(tensors: Tensors) -> int:
    text = sum(len(item) for each in tensors.values() if each.dtype == STRING for item in each.flat)
    return (
        text
        + sum(array.nbytes for array in tensors.values())
        + _BOOKKEEPING_BYTES * (len(tensors) or 1)
    )
