"""Decides which web pages may call the server from a browser, and writes CORS headers."""

import re
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping

from npu_serving.core.errors import Cause, ServingError, quoted

_Headers = Mapping[bytes, bytes]
_ORIGIN = re.compile(r"[a-z][a-z\d+.-]*://([a-z\d_.-]+|\[[a-f\d:.]+\])(:\d{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_EXPOSED = b"X-Request-Id, Inference-Header-Content-Length, WWW-Authenticate"
# A page of another origin can add this header only after a preflight, which is refused.
_OWN_PAGE = b"x-npu-serving-page"


def read_origin(text: str) -> str:
    """A setting's value, spelt as browsers spell it."""
    origin = _DEFAULT_PORT.sub(r"\1\2", text.strip().lower().removesuffix("/"))
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ArgumentTypeError(
            f"expected an origin with no path, such as https://app.example:8443, or * for every "
            f"origin, but got {quoted(text)}"
        )
    return origin


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        self._allowed = {each.encode() for each in allowed}

    def refusal(self, method: bytes, headers: _Headers) -> ServingError | None:
        """For a call that a browser made."""
        if self._allows(headers) or _is_same_origin(headers) or _follows_a_link(method, headers):
            return None
        origin = headers.get(b"origin", b"").decode(errors="replace")
        page = f"of {quoted(origin)}" if origin else "of another origin"
        message = f"a web page {page} may not call this server; allow it with --allow_origin"
        return ServingError(Cause.FORBIDDEN, message)

    def reply_lines(self, headers: _Headers) -> bytes:
        if not self._allows(headers):
            return b""
        return (
            b"Access-Control-Allow-Origin: %b\r\nAccess-Control-Expose-Headers: %b\r\n"
            b"Vary: Origin\r\n" % (headers[b"origin"], _EXPOSED)
        )

    def _allows(self, headers: _Headers) -> bool:
        origin = headers.get(b"origin")
        return origin is not None and (origin in self._allowed or b"*" in self._allowed)


def preflight_lines(headers: _Headers) -> bytes:
    return (
        b"Access-Control-Allow-Methods: GET, POST\r\nAccess-Control-Allow-Headers: %b\r\n"
        b"Access-Control-Max-Age: 600\r\n" % headers.get(b"access-control-request-headers", b"")
    )


def _is_same_origin(headers: _Headers) -> bool:
    if context := headers.get(b"sec-fetch-site"):
        return context in (b"same-origin", b"none")
    # Browsers send that header only to HTTPS and to localhost. A proxy may have changed Host.
    host = headers.get(b"x-forwarded-host") or headers.get(b"host", b"")
    own = host.partition(b",")[0].strip().lower()
    return _OWN_PAGE in headers or headers.get(b"origin") in (b"http://" + own, b"https://" + own)


def _follows_a_link(method: bytes, headers: _Headers) -> bool:
    """The user sees the reply, and the page that had the link does not."""
    return method == b"GET" and headers.get(b"sec-fetch-dest") == b"document"
