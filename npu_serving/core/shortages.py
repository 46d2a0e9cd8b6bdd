"""Reports that the host has run out of something. That is not a model's fault, and can pass."""

import errno
import os
import resource
import shutil
from pathlib import Path

from npu_serving.core.errors import Cause, NoRoom, ServingError, bad_setup

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_SHORTAGES = (*NO_ROOM, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_SIGNS = (*map(os.strerror, _SHORTAGES), "MemoryError", "bad_alloc", "can't start new thread")
_NEARLY_FULL_BYTES = 64 * 1024


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def tells_of_shortage(error: ServingError) -> bool:
    """By its words, which are all that is left of an error in a child or in a user's code."""
    return isinstance(error, NoRoom) or any(sign in error.message for sign in _SIGNS)


def cannot_read(what: object, error: OSError) -> ServingError:
    """A shortage can pass. Any other reason is a mistake in the user's files."""
    if is_shortage(error):
        return cannot(f"read {what}", error)
    return bad_setup(f"cannot read {what}: {error.strerror}")


def cannot(work: str, error: OSError) -> ServingError:
    reason = error.strerror or str(error)
    if error.errno == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        reason += f" (the limit is {limit}; raise it with ulimit -n)"
    elif error.filename:
        reason += f" ({error.filename})"
    return ServingError(Cause.UNAVAILABLE, f"cannot {work}: {reason}")


def check_room(folder: Path, output: str) -> None:
    """Raises OSError if a child that wrote to `folder`, and printed `output`, failed for room."""
    is_told = any(os.strerror(number) in output for number in NO_ROOM)
    usage = shutil.disk_usage(folder)
    # Some file systems give no size at all.
    if is_told or (usage.total and usage.free < _NEARLY_FULL_BYTES):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
