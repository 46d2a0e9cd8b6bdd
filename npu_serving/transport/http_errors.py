"""An error as an HTTP body, and back."""

import orjson

_OPENAIS_ROUTES = b"/v1/"


def error_body(url: bytes, status: int, message: str) -> bytes:
    """OpenAI's clients show a message only if it comes in their own shape."""
    if url.startswith(_OPENAIS_ROUTES):
        return openai_error_body(status, message)
    return orjson.dumps({"error": message})


def openai_error_body(
    status: int, message: str, parameter: str | None = None, code: str | None = None
) -> bytes:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    described = {"message": message, "type": kind, "param": parameter, "code": code}
    return orjson.dumps({"error": described})


def reason_in(body: bytes) -> str | None:
    try:
        error = orjson.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        return None
