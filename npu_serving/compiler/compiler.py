"""`atc` set up for one model and one chip: its flags, its operator cache, its log and progress."""

import os
from contextlib import closing, suppress
from pathlib import Path

from npu_serving.cann.toolkit import Toolkit
from npu_serving.compiler import atc_options
from npu_serving.compiler.atc import is_plain, run_atc
from npu_serving.compiler.atc_options import Flags
from npu_serving.core.cache_holds import Holds, hold_folder
from npu_serving.core.device import Device
from npu_serving.core.progress import working


class Compiler:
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
            self._kernels = self._shared_kernels
            with suppress(OSError):
                hold_folder(self._kernels)
            if not (is_plain(self._kernels) and os.access(self._kernels, os.W_OK)):
                self._kernels = self._scratch / "operators"
            return self._compile(graph, flags, what)

    def _compile(self, graph: Path, flags: Flags, what: str) -> Path:
        own: Flags = {
            "op_compiler_cache_mode": "enable",
            "op_compiler_cache_dir": str(self._kernels),
        }
        if self._card.is_virtual:
            own["virtual_type"] = "1"
        words = atc_options.flag_words(own | atc_options.staged(flags, self._scratch))
        before = self._count_kernels()

        def progress() -> str:
            return f"{max(self._count_kernels() - before, 0)} new kernels"

        with working(f"compiling {what} for {self._card.chip}", progress):
            return run_atc(self._toolkit, graph, self._card.chip, words, self._log)

    def _count_kernels(self) -> int:
        return sum(name.endswith(".o") for *_, names in os.walk(self._kernels) for name in names)
