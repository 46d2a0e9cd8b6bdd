"""Tells whose a request is. A tenant is the digest of an API key, or empty if none is needed."""

import os
from collections.abc import Iterable

from npu_serving.core.request import Caller, Request

WITHHELD = "the message is withheld, since it may quote a request of another API key"


def tenant_of(caller: Caller) -> bytes:
    return getattr(caller, "tenant", b"")


def is_shared(requests: Iterable[Request]) -> bool:
    return len({tenant_of(request.caller) for request in requests}) > 1


def common_tenant(requests: Iterable[Request]) -> bytes:
    """For work that is done for any of them. If they differ, it is one that never comes again."""
    tenants = {tenant_of(request.caller) for request in requests} or {b""}
    return tenants.pop() if len(tenants) == 1 else os.urandom(16)
