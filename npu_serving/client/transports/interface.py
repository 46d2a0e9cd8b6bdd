"""Defines what the three transports have in common."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from npu_serving.client.address import Address
from npu_serving.core.errors import ServingError
from npu_serving.protocols.paddle.messages import PACKAGE, SERVICE

FULL_SERVICE = f"{PACKAGE}.{SERVICE}"
METHOD = "inference"
PATH = f"/{FULL_SERVICE}/{METHOD}"

Answer: TypeAlias = bytes | ServingError
"""The reply's message, decompressed, or the server's refusal."""


class TlsFiles(NamedTuple):
    """Names the PEM files for an `https://` endpoint."""

    authority: str | None = None
    certificate: str | None = None
    key: str | None = None

    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.authority)
        if self.certificate:
            context.load_cert_chain(self.certificate, self.key)
        return context


@dataclass(frozen=True)
class ClientCall:
    """Holds one encoded request, and how to send it."""

    transport: type["ClientTransport"]
    body: bytes
    is_gzipped: bool
    max_reply_size: int
    path: str = PATH
    headers: Mapping[str, str] = field(default_factory=dict)
    """Names are in lower case."""
    tls_files: TlsFiles = field(default_factory=TlsFiles)


class ClientTransport(Protocol):
    """Keeps one connection's protocol state. It carries one call at a time."""

    is_reusable: bool

    def __init__(self, address: Address) -> None: ...

    def begin(self, call: ClientCall, seconds: float) -> None:
        """`seconds` is how long the caller will wait."""

    def outgoing(self) -> bytes:
        """What is due to be sent, handed over once."""

    def receive(self, data: bytes) -> Answer | None:
        """Raises ServingError if the stream makes no sense, and ConnectionError if it is over."""
