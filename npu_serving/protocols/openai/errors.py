"""Errors in OpenAI's shape."""

from npu_serving.core.errors import Cause, ServingError
from npu_serving.transport.http_call import HttpCall
from npu_serving.transport.statuses import TRITON_STATUS_OF, openai_error_body


def error_body(error: ServingError) -> bytes:
    usual_code = "model_not_found" if error.cause is Cause.NOT_FOUND else None
    parameter, code = getattr(error, "parameter", None), getattr(error, "code", usual_code)
    return openai_error_body(TRITON_STATUS_OF[error.cause].http, error.message, parameter, code)


def fail(call: HttpCall, error: ServingError) -> None:
    """A stream that has begun has sent its status, so the error is its last event."""
    if call.streamed is None:
        call.respond(error_body(error), status=TRITON_STATUS_OF[error.cause].http)
    else:
        call.send_event(error_body(error))
        call.end_events()
