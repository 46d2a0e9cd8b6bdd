"""Turns what users' code raises or returns into an error for the caller, and logs it."""

import logging
from enum import Enum
from numbers import Integral

from npu_serving.core.errors import Cause, ServingError, one_line, quoted
from npu_serving.core.redaction import redacted, redacted_traceback
from npu_serving.pipeline.channel import CustomException
from npu_serving.pipeline.worker.job import CURRENT_JOB
from npu_serving.protocols.pipeline.codes import ChannelDataErrcode, PipelineError

log = logging.getLogger(__name__)

_INT32 = range(-(2**31), 2**31)


def failure_of(
    error: BaseException, op: str, hook: str, code: ChannelDataErrcode = ChannelDataErrcode.UNKNOW
) -> PipelineError:
    if isinstance(error, PipelineError) and error.code is ChannelDataErrcode.PRODUCT_ERROR:
        return error
    job = CURRENT_JOB.get()
    ids = f" (log_id={job.log_id} data_id={job.data_id})" if job else ""
    where, is_ours = f"op {op!r} failed in {hook}{ids}", isinstance(error, ServingError)
    cause = one_line(error) if is_ours else f"{type(error).__name__}: {one_line(error)}"
    cause = cause.encode(errors="replace").decode()
    if job:
        traceback = None if is_ours else redacted_traceback(error)
        extra = {"request_id": job.request_id, "traceback": traceback}
        log.error("%s: %s", where, redacted(error), extra=extra)
    else:
        log.error("%s: %s", where, cause, exc_info=None if is_ours else error)
    if isinstance(error, PipelineError):
        return PipelineError(error.code, f"{where}: {cause}", error.err_no)
    if isinstance(error, ServingError) and error.cause is Cause.DEADLINE:
        code = ChannelDataErrcode.TIMEOUT
    if isinstance(error, CustomException):
        told = cause if error.is_for_caller else "the server's log says where"
        return PipelineError(code, f"{where}: {told}", error_number(error.code))
    return PipelineError(code, f"{where}: {cause}")


def product_error(code: object, text: object) -> PipelineError:
    message = str(text or "").encode(errors="replace").decode()
    return PipelineError(ChannelDataErrcode.PRODUCT_ERROR, message, error_number(code))


def error_number(code: object) -> int:
    number = code.value if isinstance(code, Enum) else code
    if not isinstance(number, Integral) or int(number) not in _INT32:
        message = f"expected an error code to be None or a 32-bit integer, but got {quoted(code)}"
        raise PipelineError(ChannelDataErrcode.RPC_PACKAGE_ERROR, message)
    return int(number)
