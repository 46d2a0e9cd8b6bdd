"""Runs `atc`, Huawei's compiler, with its operator cache and log, and explains its failures."""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from npu_serving.cann.toolkit import Toolkit
from npu_serving.compiler import atc_options
from npu_serving.compiler.atc_options import Flags
from npu_serving.core.cache_holds import Holds, hold_folder
from npu_serving.core.children import Finished, run_child
from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError, bad_setup, one_line
from npu_serving.core.progress import working
from npu_serving.core.shortages import check_room
from npu_serving.core.temporary_caches import is_private

_ONNX = 5
_STEM = "compiled"
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./-]+")
_ERROR = re.compile(
    r"\b(E[A-Z0-9]\d{4})\)?:?[ \t]*(?:\[PID: ?\d+\][ \t]*)?(?:\d{4}-\d\d-\d\d-[\d:.]+[ \t]*)?(.*)"
)
_OPERATOR = re.compile(r"op_?type ?\[([^\]]+)\]", re.IGNORECASE)
_NAMED = re.compile(r"\[([^],[]+)")
_HOST_CPU = re.compile(r"_linux_(\w+)\.om$")
PYTHON_TROUBLE = frozenset({"EC0010", "E40001", "E40002", "E40020"})
# These arise before atc looks at a shape, so another way of giving shapes would fare no better.
_BEFORE_SHAPES = {"E10041", "E10501", "E16002", "E16005", "E19010"}
_CANNOT_RUN = (126, 127)
_DID_NOT_RUN = "did not run"
_LEAST_SHM = 1 << 20


class AtcError(ServingError):
    """A run of `atc` failed."""

    def __init__(
        self, cause: Cause, message: str, code: str = "", names: Collection[str] = ()
    ) -> None:
        super().__init__(cause, message)
        self.names = names
        """What `atc` put in brackets, among which are the nodes that it refused."""
        self.is_host_fault = code in (*PYTHON_TROUBLE, _DID_NOT_RUN)
        """Whether it would fail with any model."""
        self.is_final = self.is_host_fault or code in _BEFORE_SHAPES


@contextmanager
def scratch_folder(preferred: Path) -> Iterator[Path]:
    """A folder whose path `atc` can take. It garbles one with `.om` or an odd character in it."""
    place = preferred.resolve()
    if not is_plain(place):
        if is_private(place):
            raise bad_setup(f"atc cannot take the path {place}; give --private_dir a plainer one")
        place = Path(tempfile.gettempdir()).resolve()
    parent = place if is_plain(place) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="atc-", dir=parent) as folder:
        yield Path(folder)


def is_plain(path: Path) -> bool:
    return bool(_PLAIN_PATH.fullmatch(str(path))) and ".om" not in str(path)


def host_cpu_of(made: Path) -> str | None:
    """Where host code is packed in, `atc` ends the name in a suffix such as `_linux_aarch64`."""
    return found[1] if (found := _HOST_CPU.search(made.name)) else None


def run_atc(toolkit: Toolkit, model: Path, chip: str, flags: Sequence[str], log: Path) -> Path:
    """Compile `model`, in its own scratch folder. On failure, the output is added to `log`."""
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=model.parent))
    command = [
        str(toolkit.atc),
        f"--model={model}",
        f"--framework={_ONNX}",
        f"--output={folder / _STEM}",
        f"--soc_version={chip}",
        *flags,
    ]
    finished = run_child(command, env=toolkit.compiler_environment(), cwd=folder)
    made = sorted(folder.glob(f"{_STEM}*.om"))
    if finished.status == 0 and made:
        return made[0]
    shortage = _shared_memory_shortage()
    # With no room there, atc says the same as for a full disk.
    check_room(folder, "" if shortage else finished.stdout + finished.stderr)
    raise _failure(finished, [shortage, _write_log(log, command, finished)])


def _shared_memory_shortage() -> str:
    with suppress(OSError):
        if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free >= _LEAST_SHM:
            return ""
    return "/dev/shm is full or read-only, and atc needs it (in a container, give --shm-size 1g)"


def _write_log(log: Path, command: Sequence[str], finished: Finished) -> str:
    """Says where the log is, if there is anywhere to put it."""
    text = f"$ {shlex.join(command)}\n{finished.stdout}{finished.stderr}atc {finished.ending}\n\n"
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8") as file:
            file.write(text)
        return f"the log is {log}"
    if is_private(log):
        return ""
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("wb", prefix="atc-", suffix=".log", delete=False) as spare:
            spare.write(text.encode(errors="replace"))
        return f"the log is {spare.name}"
    return ""


def _failure(finished: Finished, remarks: Sequence[str]) -> AtcError:
    output = f"{finished.stdout}\n{finished.stderr}"
    # A code that ends in 9999 says only "inner error"; a more specific one may follow it.
    errors = sorted(_ERROR.findall(output), key=lambda error: error[0].endswith("9999"))
    if errors:
        code, text = errors[0]
        operators = ", ".join(dict.fromkeys(_OPERATOR.findall(output)))
        at = f" at operator {one_line(operators, 100)}" if operators else ""
        reason = f"atc gave {code}{at}: {one_line(text, 200).rstrip('.')}"
    else:
        code, last = "", (output.strip().splitlines() or ["no output"])[-1]
        ending = finished.ending if finished.status else "wrote no .om"
        reason = f"atc {ending}: {one_line(last, 200)}"
    if code in PYTHON_TROUBLE:
        reason += "; npu-serving doctor checks the python3 that atc needs"
    return AtcError(
        Cause.UNSUPPORTED,
        "; ".join(filter(None, [reason, *remarks])),
        _DID_NOT_RUN if finished.status in _CANNOT_RUN else code,
        _NAMED.findall(output),
    )


class AtcCompiler:
    """Runs `atc` for the cache entry that is being made in `folder`."""

    def __init__(
        self, toolkit: Toolkit, card: Device, cache_dir: Path, folder: Path, scratch: Path
    ) -> None:
        self._toolkit, self._card, self._scratch = toolkit, card, scratch
        self._log = cache_dir.absolute() / "logs" / f"atc-{folder.name[:16]}.log"
        with suppress(OSError):
            self._log.unlink()
        # Kernels take most of a compile, and other gears, models and tries need the same ones.
        self._shared_kernels = cache_dir.resolve() / "operators" / toolkit.version

    def compile(self, graph: Path, flags: Flags, what: str) -> Path:
        """`what` is for the progress line, which also counts the kernels that have been built."""
        with closing(Holds()) as holds, holds.collecting():
            kernels = self._kernel_folder()
            own: Flags = {"op_compiler_cache_mode": "enable", "op_compiler_cache_dir": str(kernels)}
            if self._card.is_virtual:
                own["virtual_type"] = "1"
            words = atc_options.flag_words(own | atc_options.staged(flags, self._scratch))
            before = _count_kernels(kernels)

            def progress() -> str:
                return f"{max(_count_kernels(kernels) - before, 0)} new kernels"

            with working(f"compiling {what} for {self._card.chip}", progress):
                return run_atc(self._toolkit, graph, self._card.chip, words, self._log)

    def _kernel_folder(self) -> Path:
        with suppress(OSError):
            hold_folder(self._shared_kernels)
        is_usable = is_plain(self._shared_kernels) and os.access(self._shared_kernels, os.W_OK)
        return self._shared_kernels if is_usable else self._scratch / "operators"


def _count_kernels(folder: Path) -> int:
    return sum(name.endswith(".o") for *_, names in os.walk(folder) for name in names)
