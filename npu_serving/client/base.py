"""Holds what every client shares: the model's config, the settings and the servers."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TypeAlias, TypeVar

from npu_serving.client.address import Address, parse_address
from npu_serving.client.transports.errors import too_large
from npu_serving.client.transports.interface import PATH, ClientCall, ClientTransport, TlsFiles
from npu_serving.client.waiting import Asyncio, Blocking, Waiter
from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.shortages import cannot_read
from npu_serving.core.spec import Signature
from npu_serving.formats.prototxt import CLIENT_CONFIG, SERVER_CONFIG, read_config
from npu_serving.transport.compression import gzip

FilePath: TypeAlias = str | os.PathLike[str]
Endpoints: TypeAlias = str | Sequence[str]

_Self = TypeVar("_Self", bound="BaseClient")
_SMALLEST_COMPRESSED_REQUEST = 512


class BaseClient(ABC):
    """Holds a client's settings, and builds its calls."""

    _waiter: Waiter = Blocking()

    def __init__(self, timeout_ms: float) -> None:
        self._config: Signature | None = None
        self._timeout_ms = timeout_ms
        self._retries = 2
        self._max_body_size = 512 << 20
        self._compresses_requests = False
        self._key: bytes | None = None
        self._credentials: dict[str, str] = {}
        self._tls_files = TlsFiles()

    def load_client_config(self, model_config_path_list: FilePath | Sequence[FilePath]) -> None:
        """A client folder or its prototxt; for a chain of models, a list of them in order."""
        given = model_config_path_list
        paths = [given] if isinstance(given, str | os.PathLike) else given
        if not (configs := [read_config(_config_file(Path(path))) for path in paths]):
            raise bad_setup("load_client_config needs at least one path")
        self._config = Signature(configs[0].inputs, configs[-1].outputs)

    def get_feed_names(self) -> list[str]:
        return [spec.public_name for spec in self._config.inputs] if self._config else []

    def get_fetch_names(self) -> list[str]:
        return [spec.public_name for spec in self._config.outputs] if self._config else []

    # Stock scripts read these two as attributes.
    feed_names_ = property(get_feed_names)
    fetch_names_ = property(get_fetch_names)

    def set_timeout_ms(self, timeout_ms: float) -> None:
        """For a whole call, its retries included."""
        self._timeout_ms = at_least(1, "the timeout", timeout_ms)

    def set_max_retries(self, retry_times: int = 3) -> None:
        """Further rounds of the endpoints, while none of them can be reached."""
        self._retries = int(at_least(0, "retry_times", retry_times))

    def set_max_body_size(self, max_body_size: int) -> None:
        self._max_body_size = int(at_least(1, "max_body_size", max_body_size))

    def set_request_compress(self, try_request_gzip: bool) -> None:
        self._compresses_requests = try_request_gzip

    def set_api_key(self, api_key: str) -> None:
        """Sent with every call. The admin token will do too."""
        if not re.fullmatch(r"[!-~]+", key := str(api_key).strip()):
            raise bad_setup("an API key is one word of ASCII characters")
        self._credentials = {"authorization": f"Bearer {key}"}

    def set_tls(
        self,
        authority: FilePath | None = None,
        certificate: FilePath | None = None,
        key: FilePath | None = None,
    ) -> None:
        """For `https://` endpoints: who signed the server's certificate, and the client's own."""
        tls_files = TlsFiles(
            *(os.fspath(each) if each else None for each in (authority, certificate, key))
        )
        try:
            tls_files.context()
        except OSError as error:
            raise bad_setup(
                f"cannot use {list(filter(None, tls_files))} for TLS: {error}"
            ) from None
        self._tls_files = tls_files
        self.release()

    def use_key(self, key_filename: FilePath) -> None:
        """The key that `connect(..., encryption=True)` sends."""
        try:
            self._key = Path(key_filename).read_bytes()
        except OSError as error:
            raise cannot_read(f"the key {key_filename}", error) from None

    @abstractmethod
    def release(self) -> None:
        """Closes the connections. A later call opens new ones."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _addresses(self, endpoints: Endpoints, encryption: bool = False) -> list[Address]:
        listed = endpoints if isinstance(endpoints, Sequence) else [endpoints]
        addresses = list(map(parse_address, [listed] if isinstance(listed, str) else listed))
        if not addresses:
            raise bad_setup("expected at least one endpoint, such as '127.0.0.1:9393'")
        if not encryption:
            return addresses
        from npu_serving.client.encryption import unlock

        options = (self._timeout_ms / 1000, self._credentials, self._tls_files)
        return [unlock(address, self._key, *options) for address in addresses]

    def _call(
        self,
        transport: type[ClientTransport],
        body: bytes,
        path: str = PATH,
        headers: Mapping[str, str] = {},
    ) -> ClientCall:
        if len(body) > self._max_body_size:
            raise too_large("request", self._max_body_size)
        is_gzipped = self._compresses_requests and len(body) > _SMALLEST_COMPRESSED_REQUEST
        body, headers = gzip(body) if is_gzipped else body, {**self._credentials, **headers}
        return ClientCall(
            transport, body, is_gzipped, self._max_body_size, path, headers, self._tls_files
        )


class AsyncContext(BaseClient):
    _waiter = Asyncio()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.release()


def at_least(least: int, name: str, value: object) -> float:
    if not isinstance(value, Real) or not least <= float(value) < math.inf:
        raise bad_setup(f"expected {name} to be a number from {least} up, but got {quoted(value)}")
    return float(value)


def _config_file(path: Path) -> Path:
    """A server's folder will do too: its config has the same content."""
    path = path.expanduser()
    if not path.is_dir():
        return path
    for name in (CLIENT_CONFIG, SERVER_CONFIG):
        if (path / name).exists():
            return path / name
    raise bad_setup(f"{path} has no {CLIENT_CONFIG}; name the model's client folder")
