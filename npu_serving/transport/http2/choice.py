"""Chooses the library that implements HTTP/2."""

import logging
import os
from contextlib import suppress
from functools import cache
from importlib import import_module

from npu_serving.transport.http2.session import NewSession

log = logging.getLogger(__name__)

VARIABLE = "NPU_SERVING_HTTP2"


def preload_library() -> None:
    with suppress(ImportError):
        if os.environ.get(VARIABLE) != "h2":
            import_module("npu_serving.transport.http2._nghttp2")
            return
    import_module("npu_serving.transport.http2.on_h2")


@cache
def session_type() -> NewSession:
    """Cached, so that the log tells of the slow path once."""
    if os.environ.get(VARIABLE) == "h2":
        cause, fix = f"{VARIABLE}=h2", "unset it"
    else:
        try:
            from npu_serving.transport.http2._nghttp2 import Session
        except ImportError as error:
            cause = str(error)
            fix = (
                "install the system's libnghttp2 (libnghttp2-14 on Debian and Ubuntu)"
                if cause.startswith("libnghttp2")
                else "reinstall npu-serving from source, with a C compiler and Python's headers"
            )
        else:
            return Session
    log.warning(
        "gRPC is on the h2 library, which takes many times the CPU of libnghttp2 (%s). "
        "For the quick path, %s",
        cause,
        fix,
    )
    from npu_serving.transport.http2.on_h2 import H2Session

    return H2Session
