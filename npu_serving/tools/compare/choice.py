"""One side of a comparison as the user names it: words, a file, or a server's address."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from npu_serving.cann.toolkit import find_toolkit
from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.spec import EngineOptions, Format
from npu_serving.deployment.plan import Placement
from npu_serving.devices.cuda import has_driver

_PRECISIONS = ("fp32", "fp16", "bf16", "int8")
_ON_THE_CPU = Placement(fallback=False)
_DEVICE = re.compile(r"cpu|(npu|gpu|trt)(?::(\d+))?")


@dataclass(frozen=True)
class SideChoice:
    placement: Placement = _ON_THE_CPU
    precision: str | None = None
    use_trt: bool = False
    path: Path | None = None
    """Another model than the one that the command names, or saved answers."""
    url: str | None = None

    @property
    def is_saved(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".npz"

    @property
    def is_on_cpu(self) -> bool:
        return not (self.url or self.is_saved or self.placement.use_npu or self.placement.use_gpu)

    @property
    def is_simulated(self) -> bool:
        return self.is_on_cpu and self.precision == "fp16" and self.path is None

    def options(self, base: EngineOptions) -> EngineOptions:
        """A model file's own types are its precision, so a word beside one only sets tolerances."""
        precision = None if self.path and self.is_on_cpu else self.precision
        return replace(base, precision=precision, use_trt=self.use_trt)


def read_choice(text: str) -> SideChoice:
    if "://" in text:
        return SideChoice(url=text)
    choice = SideChoice()
    for word in [text] if Path(text).exists() else text.split(","):
        plain, placement = word.strip().lower(), choice.placement
        if plain in _PRECISIONS:
            choice = replace(choice, precision=plain)
        elif plain in ("paddle", "onnxruntime"):
            choice = replace(choice, placement=replace(placement, backend=plain))
        elif device := _DEVICE.fullmatch(plain):
            choice = replace(
                choice, placement=_on(placement, *device.groups()), use_trt=device[1] == "trt"
            )
        elif Path(word).exists():
            choice = replace(choice, path=Path(word))
        else:
            raise bad_setup(
                f"{quoted(word)} is no file, address, device (cpu, npu, gpu, trt), engine (paddle, "
                f"onnxruntime) or precision ({', '.join(_PRECISIONS)})"
            )
    return choice


def _on(placement: Placement, kind: str | None, number: str | None) -> Placement:
    if kind == "npu":
        return replace(placement, use_npu=True, npu_ids=number)
    return replace(placement, use_gpu=True, runtime_ids=(int(number or 0),)) if kind else placement


def own_engine(form: Format) -> SideChoice:
    is_paddle = form in (Format.PADDLE, Format.PIR)
    return SideChoice(Placement(backend="paddle" if is_paddle else None, fallback=False))


def what_would_serve(asked: Placement, options: EngineOptions) -> SideChoice:
    """By the server's flags, or with none, the best device that this host seems to have."""
    placement = replace(asked, fallback=False)
    if not (asked.use_npu or asked.use_gpu):
        placement = replace(asked, use_npu=find_toolkit() is not None, use_gpu=has_driver())
    return SideChoice(placement, options.precision, options.use_trt)
