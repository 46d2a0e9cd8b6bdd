"""What every parser must do, whatever it is given."""

from contextlib import contextmanager

from npu_serving.core.bounds import BOUNDS
from npu_serving.core.errors import Cause, ServingError

CALLERS_FAULT = (Cause.INVALID_INPUT, Cause.TOO_LARGE)


def unless_refused(causes, parse, *arguments):
    """The result, or None after a refusal that has one of `causes` and can be sent."""
    try:
        return parse(*arguments)
    except ServingError as error:
        assert error.cause in causes, f"{error.cause}: {error}"
        assert error.message.encode()
        return None


def described(tensors):
    """For comparing, with every NaN alike."""
    return {name: (each.dtype, each.shape, repr(each.tolist())) for name, each in tensors.items()}


@contextmanager
def bounded(**limits):
    before = {name: getattr(BOUNDS, name) for name in limits}
    try:
        for name, limit in limits.items():
            setattr(BOUNDS, name, limit)
        yield
    finally:
        for name, limit in before.items():
            setattr(BOUNDS, name, limit)
