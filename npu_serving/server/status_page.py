"""The routes of the status page, whose files are in `page/`."""

from functools import partial
from pathlib import Path

from npu_serving.transport.http_call import HttpCall
from npu_serving.transport.routes import Routes

_FOLDER = Path(__file__).with_name("page")
_TYPE_OF = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
# With no trusted type, the browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    f"Content-Security-Policy: {_POLICY}\r\n"
    "X-Content-Type-Options: nosniff\r\n"
    "X-Frame-Options: DENY\r\n"
    "Referrer-Policy: no-referrer\r\n"
    "Cache-Control: no-cache\r\n"
).encode()


def add_page_to(routes: Routes) -> None:
    """Each file is a route of its own, so no caller's text ever becomes a file's path."""
    for file in _FOLDER.iterdir():
        if file.suffix in _TYPE_OF:
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            routes.http.setdefault(path.encode(), {})[b"GET"] = partial(
                _send, file.read_bytes(), _TYPE_OF[file.suffix]
            )
    # A path loses its last slash, so `/?anything` is looked up as no path at all.
    routes.finders.append(lambda path: None if path else routes.http[b"/"])


def _send(content: bytes, content_type: bytes, call: HttpCall) -> None:
    call.respond(content, content_type, extra=_HEADERS)
