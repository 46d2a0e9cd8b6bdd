"""Parses a server's address."""

from typing import NamedTuple
from urllib.parse import urlsplit

from npu_serving.core.errors import bad_setup, quoted

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Address(NamedTuple):
    """Holds a server's host and port, and whether it uses TLS."""

    host: str
    port: int
    tls: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(endpoint: str) -> Address:
    text = str(endpoint).strip()
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
        has_more = url.path.strip("/") or url.query or url.username or " " in text
        if url.hostname and port and url.scheme in ("", *_DEFAULT_PORTS) and not has_more:
            return Address(url.hostname.encode("idna").decode(), port, url.scheme == "https")
    except ValueError:
        pass
    raise bad_setup(
        f"expected an endpoint such as '127.0.0.1:9393' or 'https://host:443', "
        f"but got {quoted(endpoint)}"
    )
