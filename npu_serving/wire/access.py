"""Who may call the server, and who may change it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.text import read_text
from npu_serving.wire.secret_lists import digests_in_file
from npu_serving.wire.secrets import Digests, FromFiles, digest

Headers = Mapping[bytes, bytes]

# Probes and scrapers carry no key, and the status page must load before it can ask for one.
_OPEN_PATHS = {b"", b"/openapi.json", b"/metrics", b"/v2/health/live", b"/v2/health/ready"}
_OPEN_FOLDER = b"/page/"
OPEN_METHODS = {
    "/grpc.health.v1.Health/Check",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
}
# A browser names the page that made it call, and a proxy the client that it calls for.
# native/receive.c lists these too.
_FOR_ANOTHER = (b"origin", b"forwarded", b"x-forwarded-for", b"x-real-ip")


@dataclass(frozen=True)
class Secrets:
    """Where one kind of secret comes from."""

    file: Path | None = None
    given: Digests = frozenset()

    def __bool__(self) -> bool:
        return bool(self.file or self.given)

    def read(self) -> Digests:
        if self.file is None:
            return self.given
        return self.given | digests_in_file(read_text(self.file), self.file)


@dataclass(frozen=True)
class AccessRules:
    api_keys: Secrets = Secrets()
    admin_tokens: Secrets = Secrets()
    trusts_loopback: bool = True


class Access:
    def __init__(self, rules: AccessRules) -> None:
        self.needs_key = bool(rules.api_keys)
        self._trusts_loopback = rules.trusts_loopback
        self._keys = FromFiles(rules.api_keys.read, [rules.api_keys.file])
        self._tokens = FromFiles(rules.admin_tokens.read, [rules.admin_tokens.file])

    def check_key(self, headers: Headers) -> None:
        """The admin token is a key too."""
        if not (shown := _bearer(headers)):
            message = "this server needs an API key; send the header Authorization: Bearer KEY"
            raise ServingError(Cause.UNAUTHENTICATED, message)
        if shown not in self._keys.value and shown not in self._tokens.value:
            raise ServingError(Cause.UNAUTHENTICATED, "the API key is not one of this server's")

    def may_manage(self, headers: Headers, is_loopback: bool) -> bool:
        if is_loopback and self._trusts_loopback and headers.keys().isdisjoint(_FOR_ANOTHER):
            return True
        return _bearer(headers) in self._tokens.value


def is_open_page(method: bytes, path: bytes) -> bool:
    return method in (b"GET", b"HEAD") and (path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER))


def _bearer(headers: Headers) -> bytes | None:
    scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
    return digest(secret.strip()) if scheme.lower() == b"bearer" else None
