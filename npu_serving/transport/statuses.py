"""Each cause, in each transport's own terms."""

from collections.abc import Mapping
from typing import NamedTuple

from npu_serving.core.errors import Cause


class Status(NamedTuple):
    http: int
    grpc: int
    brpc: int


# Overload on brpc is EAGAIN (11), not brpc's own 2004: on that the stock client stops sending.
STATUS_OF = {
    Cause.INVALID_INPUT: Status(400, 3, 1003),
    Cause.TOO_LARGE: Status(413, 8, 1003),
    Cause.NOT_FOUND: Status(404, 12, 1002),
    Cause.OVERLOADED: Status(503, 8, 11),
    Cause.DEADLINE: Status(504, 4, 1008),
    Cause.UNAVAILABLE: Status(503, 14, 2003),
    Cause.UNSUPPORTED: Status(501, 12, 2001),
    Cause.BAD_SETUP: Status(500, 9, 2001),
    Cause.ENGINE: Status(400, 3, 1003),
    Cause.CRASH: Status(500, 13, 2001),
    Cause.DEVICE: Status(500, 13, 2001),
    Cause.INTERNAL: Status(500, 13, 2001),
    Cause.FORBIDDEN: Status(403, 7, 1004),
    Cause.UNAUTHENTICATED: Status(401, 16, 1004),
    Cause.TOO_SLOW: Status(408, 4, 1008),
    Cause.ALREADY_EXISTS: Status(400, 6, 1003),
    Cause.CANCELLED: Status(400, 1, 2001),
    Cause.UNKNOWN: Status(400, 2, 2001),
}

Statuses = Mapping[Cause, Status]

TRITON_STATUS_OF = STATUS_OF | {
    Cause.NOT_FOUND: Status(404, 5, 1002),
    Cause.OVERLOADED: Status(503, 14, 11),
    Cause.BAD_SETUP: STATUS_OF[Cause.INTERNAL],
    Cause.ENGINE: STATUS_OF[Cause.INTERNAL],
}
