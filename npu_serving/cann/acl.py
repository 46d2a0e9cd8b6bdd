"""Binds to AscendCL through ctypes. Every call releases the GIL.

Use it only in a process that was started with `Toolkit.environment()`, and that never forks.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from npu_serving.cann import abi
from npu_serving.cann.codes import meaning_of
from npu_serving.core.errors import ServingError, one_line, unavailable, unsupported


class AclError(ServingError):
    """Reports an AscendCL call that failed. Its cause is that of a run; see `at_load`."""

    def __init__(self, call: str, code: int, detail: str = "") -> None:
        self.call, self.code, self.detail = call, code, detail
        self.meaning = meaning_of(code)
        message = f"{call} gave {code}: {self.meaning.text}"
        if detail:
            message += f" ({one_line(detail, 300)})"
        if self.meaning.remedy:
            message += f"; {self.meaning.remedy}"
        super().__init__(self.meaning.cause(), message)

    def __reduce__(self) -> tuple[Any, ...]:
        return AclError, (self.call, self.code, self.detail)

    def at_load(self, what: str) -> ServingError:
        return ServingError(self.meaning.cause(loading=True), f"{what}: {self}")


class Acl:
    """Offers each function of `abi.FUNCTIONS` by its own name. An error code is raised."""

    def __init__(self) -> None:
        self._libraries = _open_libraries()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # Bound at first use, so that an old toolkit lacks only the features that need a new call.
        if name not in abi.FUNCTIONS:
            raise AttributeError(name)
        function = self._find(name)
        if function is None:
            raise unsupported(f"this AscendCL has no {name}; upgrade CANN")
        declared = abi.FUNCTIONS[name]
        function.restype = abi.ctype(declared.result)
        function.argtypes = [abi.ctype(argument) for argument in declared.arguments]
        if declared.result == "aclError":
            function.errcheck = lambda code, *_: self._check(name, code)
        setattr(self, name, function)
        return function  # type: ignore[no-any-return]

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def init(self) -> None:
        """`aclInit`, which another library in this process may already have called."""
        try:
            self.aclInit(None)
        except AclError as error:
            if error.code != abi.CONSTANTS["ACL_ERROR_REPEAT_INITIALIZE"]:
                raise

    def device_count(self) -> int:
        count = ctypes.c_uint32()
        self.aclrtGetDeviceCount(count)
        return count.value

    def soc_name(self) -> str | None:
        """The first device's `soc_version`."""
        return decoded(self.aclrtGetSocName()) or None

    def physical_id(self, runtime_id: int) -> int | None:
        """The N of /dev/davinciN; None if this toolkit is too old to say."""
        if not self.has("aclrtGetPhyDevIdByUserDevId"):
            return None
        physical = ctypes.c_int32()
        self.aclrtGetPhyDevIdByUserDevId(runtime_id, physical)
        return physical.value

    def memory(self) -> tuple[int, int]:
        """Free and total bytes on the current device."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.aclrtGetMemInfo(abi.CONSTANTS["ACL_HBM_MEM"], free, total)
        if not total.value:
            self.aclrtGetMemInfo(abi.CONSTANTS["ACL_DDR_MEM"], free, total)
        return free.value, total.value

    @cached_property
    def has_small_workspace(self) -> bool:
        """Whether a load can leave inputs and outputs out of a model's working memory."""
        try:
            with self._small_workspace_config():
                return True
        except ServingError:  # An older toolkit has the calls, and refuses only the option.
            return False

    def load_model(self, path: Path) -> int:
        """Loads an `.om` with as little working memory as the toolkit allows. Returns its id."""
        model_id, name = ctypes.c_uint32(), ctypes.c_char_p(os.fsencode(path))
        if not self.has_small_workspace:
            self.aclmdlLoadFromFile(name, model_id)
            return model_id.value
        with self._small_workspace_config() as config:
            from_file = ctypes.c_size_t(abi.LOAD_OPTIONS["ACL_MDL_LOAD_FROM_FILE"])
            self._set_option(config, "ACL_MDL_LOAD_TYPE_SIZET", from_file)
            self._set_option(config, "ACL_MDL_PATH_PTR", name)
            self.aclmdlLoadWithConfig(config, model_id)
        return model_id.value

    def model_sizes(self, path: Path) -> tuple[int, int]:
        """Returns the bytes of an `.om`'s working memory, with its tensors, and of its weights."""
        work, weights = ctypes.c_size_t(), ctypes.c_size_t()
        self.aclmdlQuerySize(os.fsencode(path), work, weights)
        return work.value, weights.value

    @contextmanager
    def _small_workspace_config(self) -> Iterator[int]:
        config = self.aclmdlCreateConfigHandle()
        try:
            small = ctypes.c_size_t(abi.LOAD_OPTIONS["ACL_WORKSPACE_MEM_OPTIMIZE_INPUTOUTPUT"])
            self._set_option(config, "ACL_MDL_WORKSPACE_MEM_OPTIMIZE", small)
            yield config
        finally:
            self.aclmdlDestroyConfigHandle(config)

    def _set_option(self, config: int, name: str, value: Any) -> None:
        option = abi.LOAD_OPTIONS[name]
        self.aclmdlSetConfigOpt(config, option, ctypes.byref(value), ctypes.sizeof(value))

    def _find(self, name: str) -> Any:
        return next((library[name] for library in self._libraries if hasattr(library, name)), None)

    def _check(self, name: str, code: int) -> None:
        if code != abi.CONSTANTS["ACL_SUCCESS"]:
            detail = self.aclGetRecentErrMsg() if self.has("aclGetRecentErrMsg") else None
            raise AclError(name, code, decoded(detail))


def decoded(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def _open_libraries() -> list[ctypes.CDLL]:
    try:
        return [ctypes.CDLL("libascendcl.so")]
    except OSError as error:
        reason = one_line(error)
    try:
        return [ctypes.CDLL("libacl_rt.so"), ctypes.CDLL("libacl_mdl.so")]
    except OSError as error:
        if reason.startswith("libascendcl.so") and not str(error).startswith("libacl_rt.so"):
            reason = one_line(error)
    raise unavailable(
        f"cannot load AscendCL: {reason}; install the CANN toolkit or nnrt, and in a container "
        "mount /usr/local/Ascend/driver"
    )
