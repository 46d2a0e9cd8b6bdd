"""Binds to HCCL through ctypes, to sum tensors across the cards of one process.

Each card has a thread, with a context of that card current. Every call releases the GIL.
The names and numbers are Huawei's, from `hccl/hccl.h`.
"""

import ctypes
import logging
from collections.abc import Sequence
from typing import Any

from npu_serving.cann import abi
from npu_serving.cann.acl import Acl, decoded
from npu_serving.core.errors import Cause, ServingError, one_line, unavailable

log = logging.getLogger(__name__)

LIBRARY = "libhccl.so"


class RootInfo(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 4108),)


SIGNATURES: dict[str, tuple[str, ...]] = {
    "HcclGetRootInfo": ("HcclRootInfo *",),
    "HcclCommInitRootInfo": ("uint32_t", "const HcclRootInfo *", "uint32_t", "HcclComm *"),
    "HcclAllReduce": (
        *("void *", "void *", "uint64_t"),
        *("HcclDataType", "HcclReduceOp", "HcclComm", "aclrtStream"),
    ),
    "HcclCommDestroy": ("HcclComm",),
}
"""Argument types. Each returns an HcclResult."""

SCALARS: dict[str, Any] = {
    "HcclResult": ctypes.c_int,
    "HcclDataType": ctypes.c_int,
    "HcclReduceOp": ctypes.c_int,
    "HcclComm": ctypes.c_void_p,
}
CONSTANTS = {"HCCL_SUCCESS": 0, "HCCL_REDUCE_SUM": 0, "HCCL_DATA_TYPE_FP32": 4}
ERRORS = {
    "HCCL_E_PARA": (1, "an argument was refused"),
    "HCCL_E_MEMORY": (3, "out of memory"),
    "HCCL_E_INTERNAL": (4, "an internal error"),
    "HCCL_E_NOT_SUPPORT": (5, "these cards do not support it"),
    "HCCL_E_UNAVAIL": (7, "a resource is taken, perhaps by another process on these cards"),
    "HCCL_E_TIMEOUT": (9, "a card did not answer in time"),
    "HCCL_E_TCP_CONNECT": (11, "the ranks could not connect"),
    "HCCL_E_RUNTIME": (15, "the run time failed"),
    "HCCL_E_DRV": (16, "the driver failed"),
}


class HcclGroup:
    """Joins cards that sum together, ranked as given. Make it with the first one current."""

    def __init__(self, runtime_ids: Sequence[int]) -> None:
        self.has_failed = False
        self._size = len(runtime_ids)
        self._library = _Library(runtime_ids)
        self._root = RootInfo()
        self._library.call(Cause.UNAVAILABLE, "HcclGetRootInfo", self._root)

    def abort(self) -> None:
        """Records that a rank has failed. HCCL has no call that tells the others, so they poll."""
        self.has_failed = True

    def join(self, rank: int) -> "HcclRank":
        """Once for each rank, on its own thread. Waits for the rest, up to HCCL_CONNECT_TIMEOUT.

        On an Atlas 300I Duo it must come before any of the card's memory is taken.
        """
        # Not HcclCommInitAll: it makes these same calls in each card's default context, and its
        # communicators reset the card when they are destroyed.
        handle = ctypes.c_void_p()
        arguments = self._size, self._root, rank, handle
        self._library.call(Cause.UNAVAILABLE, "HcclCommInitRootInfo", *arguments)
        return HcclRank(self._library, handle)


class HcclRank:
    """One rank's communicator, for the thread that joined."""

    def __init__(self, library: "_Library", handle: ctypes.c_void_p) -> None:
        self._library = library
        self._handle: ctypes.c_void_p | None = handle

    def sum(self, source: int, target: int, count: int, stream: ctypes.c_void_p) -> None:
        """Queue an all-reduce of float32 between device addresses, which may be the same.

        The stream stops there until every rank's has come, up to HCCL_EXEC_TIMEOUT.
        """
        if self._handle is None:
            raise ServingError(Cause.DEVICE, "this card has left its HCCL ring")
        kind = CONSTANTS["HCCL_DATA_TYPE_FP32"], CONSTANTS["HCCL_REDUCE_SUM"]
        arguments = source, target, count, *kind, self._handle, stream
        self._library.call(Cause.DEVICE, "HcclAllReduce", *arguments)

    def close(self) -> None:
        """After the stream is synchronised, and before the context goes."""
        handle, self._handle = self._handle, None
        if handle is None:
            return
        try:
            self._library.call(Cause.DEVICE, "HcclCommDestroy", handle)
        except ServingError as error:
            # On a failed card this fails too, and the rest must still be released.
            log.warning("while releasing the card: %s", error)


class _Library:
    def __init__(self, runtime_ids: Sequence[int]) -> None:
        self._acl = Acl()
        self._devices = ", ".join(map(str, runtime_ids))
        try:
            library = ctypes.CDLL(LIBRARY)
            self._functions = {name: library[name] for name in SIGNATURES}
        except (OSError, AttributeError) as error:
            raise unavailable(
                f"cannot load HCCL: {one_line(error)}; install a CANN toolkit that has {LIBRARY}"
            ) from None
        for name, function in self._functions.items():
            function.restype = SCALARS["HcclResult"]
            function.argtypes = [_ctype(spelling) for spelling in SIGNATURES[name]]

    def call(self, cause: Cause, name: str, *arguments: object) -> None:
        code = self._functions[name](*arguments)
        if code == CONSTANTS["HCCL_SUCCESS"]:
            return
        meaning = dict(ERRORS.values()).get(code, "an unlisted error")
        message = f"{name} gave {code} for devices {self._devices}: {meaning}"
        if self._acl.has("aclGetRecentErrMsg") and (detail := self._acl.aclGetRecentErrMsg()):
            message += f" ({one_line(decoded(detail), 300)})"
        raise ServingError(cause, f"{message}; see the CANN logs in ~/ascend/log")


def _ctype(spelling: str) -> Any:
    own = {**SCALARS, "HcclRootInfo": RootInfo}
    name = spelling.removeprefix("const ").removesuffix(" *")
    if name not in own:
        return abi.ctype(spelling)
    return ctypes.POINTER(own[name]) if spelling.endswith("*") else own[name]
