"""Turns the headers that match Triton's forward patterns into a request's parameters."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from npu_serving.core.errors import invalid, quoted
from npu_serving.core.request import RequestOptions
from npu_serving.protocols.kserve.inference import is_reserved
from npu_serving.transport.access import Access
from npu_serving.transport.http_call import HttpCall

_LONGEST_NAME = 256  # Python's patterns backtrack, so a long name could hold up the event loop.
# gRPC's own libraries keep these from a server's handlers.
_NOT_METADATA = frozenset(
    {b"te", b"content-type", b"grpc-timeout", b"grpc-encoding", b"grpc-accept-encoding"}
)


@dataclass(frozen=True)
class HeaderForwarding:
    """Holds a pattern for each transport. It may match any part of a header's name."""

    http: re.Pattern[str] | None
    grpc: re.Pattern[str] | None
    access: Access

    def applies_to(self, call: Any) -> bool:
        return any(self._matches(call))

    def added_to(self, options: RequestOptions, call: Any) -> RequestOptions:
        """A header wins over a parameter of its name, since a trusted proxy may have set it."""
        added = {}
        for name, value in self._matches(call):
            if is_reserved(name):
                raise invalid(
                    f"Header {quoted(name)} is reserved for Triton usage and cannot be forwarded."
                )
            if not self.access.is_secret(value, call.headers):
                added[name] = value.decode(errors="replace")
        if not added:
            return options
        return replace(options, parameters={**options.parameters, **added}, forwarded=tuple(added))

    def _matches(self, call: Any) -> Iterator[tuple[str, bytes]]:
        """Each name is spelt as the client sent it."""
        if is_http := isinstance(call, HttpCall):
            pattern, names = self.http, list(call.head.spellings.values())
        else:
            pattern = self.grpc
            names = [n for n in call.headers if n not in _NOT_METADATA and not n.startswith(b":")]
        for name in names:
            text = name.decode("latin-1")
            if pattern and len(text) <= _LONGEST_NAME and pattern.search(text):
                value = call.headers[name.lower()]
                yield text, value if is_http or not text.endswith("-bin") else _binary(value)


def _binary(value: bytes) -> bytes:
    """gRPC sends binary metadata as base64, with or without padding."""
    try:
        return base64.b64decode(value + b"==")
    except ValueError:
        return value
