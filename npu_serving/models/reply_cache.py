"""Answers a repeated request from memory, forgetting the least recently used first."""

import hashlib
from collections import OrderedDict

from npu_serving.core.request import Request, with_parameters_of
from npu_serving.core.tenants import tenant_of
from npu_serving.core.tensors import STRING, Tensors

_BOOKKEEPING_BYTES = 256


class ReplyCache:
    """Holds recent replies, within a number of bytes. A registry's models share one."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._room = max_bytes
        self._replies: OrderedDict[bytes, Tensors] = OrderedDict()
        self._generation = 0

    def key_of(self, request: Request, scope: object) -> bytes:
        """Each API key has its own replies, or a quick one would tell what another had asked."""
        digest = hashlib.sha256(repr((self._generation, tenant_of(request.caller), scope)).encode())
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

    def clear(self) -> None:
        """Replies that are still on their way have old keys, which nothing will ask for."""
        self._generation += 1
        self._replies.clear()
        self._room = self._max_bytes


def _size(tensors: Tensors) -> int:
    text = sum(len(item) for each in tensors.values() if each.dtype == STRING for item in each.flat)
    arrays = sum(array.nbytes for array in tensors.values())
    return text + arrays + _BOOKKEEPING_BYTES * (len(tensors) or 1)
