"""The settings that guard the server: its limits, and who may call it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from npu_serving.core import values
from npu_serving.core.bounds import Bounds
from npu_serving.core.values import one_of, truth, whole
from npu_serving.settings.flag import repeated, setting, stock
from npu_serving.transport.access import AccessRules
from npu_serving.transport.access_log import CHOICES
from npu_serving.transport.connection import TransportConfig
from npu_serving.transport.limits import TransportLimits
from npu_serving.transport.origins import read_origin

_WIRE, _CODECS = TransportLimits(), Bounds()


@dataclass(frozen=True)
class GuardSettings:
    max_body_size: int = stock(
        _WIRE.max_body_size, whole(0), "bytes in a request; never under 64 MiB"
    )
    max_inflated_size: int = setting(
        _WIRE.max_inflated_size, whole(1), "bytes that a compressed one may inflate to"
    )
    max_header_size: int = setting(
        _WIRE.max_header_size, whole(4096, 1 << 24), "bytes in a request's headers"
    )
    max_nesting: int = setting(_CODECS.max_nesting, whole(8, 256), "levels of brackets in JSON")
    max_tensors: int = setting(_CODECS.max_tensors, whole(1), "tensors in a request")
    max_tensor_elements: int = setting(
        _CODECS.max_tensor_elements, whole(1, 1 << 40), "elements in a tensor"
    )
    max_listed_values: int = setting(
        _CODECS.max_listed_values, whole(1, 1 << 40), "values in a request, outside raw bytes"
    )
    max_structure_size: int = setting(
        _CODECS.max_structure_size, whole(16 << 20), "bytes that a request's strings and lists take"
    )
    max_connections: int = setting(_WIRE.max_connections, whole(1, 1 << 20), "open connections")
    max_calls_per_connection: int = setting(
        _WIRE.max_calls_per_connection, whole(1, 1 << 20), "streams or pipelined requests on one"
    )
    max_queued_bytes: int | None = setting(
        None,
        whole(1 << 20, 1 << 47),
        "bytes held for all clients together (default: a quarter of the memory)",
    )
    client_timeout: float = setting(
        _WIRE.client_timeout, values.seconds, "seconds that a client may stall, sending or reading"
    )
    drain_delay: float = setting(
        0.0, values.pause, "seconds to go on serving after SIGTERM has turned readiness off"
    )
    log_requests: str = setting(
        TransportConfig.log_requests,
        one_of(*CHOICES),
        f"the requests that get a line: {', '.join(CHOICES)}",
    )

    api_keys_file: Path | None = setting(
        None, values.path, "keys, one a line, without which no call is taken"
    )
    admin_token_file: Path | None = setting(
        None, values.path, "the token that a call needs to change the server"
    )
    trust_loopback: bool = setting(
        AccessRules.trusts_loopback,
        truth,
        "with no key and no token, let this host's programs change it",
    )
    allow_origin: Sequence[str] = repeated(
        read_origin, "an origin whose web pages may call it, such as https://app.example"
    )
    tls_cert: Path | None = setting(
        None, values.path, "a PEM certificate; ports then take only TLS"
    )
    tls_key: Path | None = setting(None, values.path, "its key (default: in the same file)")
    tls_client_ca: Path | None = setting(
        None, values.path, "a PEM authority that must have signed each client's certificate"
    )
