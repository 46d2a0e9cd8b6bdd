"""Builds the flags that `atc` gets beside the shapes: precision, AIPP and the user's own."""

import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from npu_serving.compiler.gear_plans import is_quantised
from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.spec import EngineOptions
from npu_serving.core.text import read_text

log = logging.getLogger(__name__)

Flags = dict[str, str | None]
"""By name, without the dashes. None is a flag with no value."""

PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_./-]{0,100}")
"""An input's name that `--input_shape` can hold."""
AIPP_FLAG = "insert_op_conf"
SHAPE_FLAGS = frozenset(
    {"input_shape", "input_shape_range", "dynamic_batch_size", "dynamic_dims", "dynamic_image_size"}
)
_OUR_OWN = frozenset({"model", "framework", "output", "soc_version", "mode"})
_PRECISION_FLAGS = ("precision_mode", "precision_mode_v2")
_EXACT_MODES = ("must_keep_origin_dtype", "origin")
_FP32_MODES = (*_EXACT_MODES, "force_fp32", "cube_fp16in_fp32out")
"""The last two are one mode, which gives matrix operators fp16 inputs on every chip."""
_NO_HF32 = "without-hf32.ini"
"""Stands for the file that `staged` writes, in which each of these operators is forced to fp32."""
_HF32_OPERATORS = """
    BatchMatMul BatchMatMulV2 Conv2D Conv2DBackpropInput Conv2DBackpropInputD Conv2DTranspose
    Conv2DTransposeD Conv3D DepthwiseConv2D FullyConnection GEMM MatMul MatMulV2
"""
_FP32_MATRIX_UNIT = re.compile(r"Ascend(910B\d|910_|950).*")


def parse_flags(words: Iterable[str]) -> Flags:
    """Both `--a=b` and `--a b`, as one word or two."""
    flags: Flags = {}
    name = None
    for word in words:
        if found := re.fullmatch(r"--(\w[\w.-]*)(?:[= ](.*))?", word, re.DOTALL):
            name = found[1]
            flags[name] = found[2]
        elif name and flags[name] is None:
            flags[name] = word
        else:
            raise bad_setup(f"atc_options has {quoted(word)}; write each as --name=value")
    return flags


def flag_words(flags: Flags) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in flags.items()]


def user_flags(options: EngineOptions) -> Flags:
    flags = parse_flags(options.atc_options)
    for name in flags.keys() & _OUR_OWN:
        raise bad_setup(f"atc_options may not have --{name}: the server sets it")
    if flags.get("external_weight", "0") != "0":
        raise bad_setup(
            "atc_options may not have --external_weight: the server keeps only .om files"
        )
    if options.aipp_config:
        flags[AIPP_FLAG] = str(options.aipp_config)
    if aipp := flags.get(AIPP_FLAG):
        read_text(Path(aipp))  # Says what is wrong with the file, before any slow work.
    return flags


def fingerprint(flags: Flags) -> Flags:
    """For a cache key: a file counts by its bytes, not by its place."""
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest() if (path := _file(value)) else value
        for name, value in flags.items()
    }


def staged(flags: Flags, scratch: Path) -> Flags:
    """For an `atc` that runs in `scratch`. Its parsers take only plain UTF-8 and plain paths."""
    result = dict(flags)
    for name, value in flags.items():
        if name == AIPP_FLAG and value:
            (scratch / "aipp.cfg").write_text(read_text(Path(value)), encoding="utf-8")
            result[name] = str(scratch / "aipp.cfg")
        elif value == _NO_HF32:
            lines = (f"{kind}=enable_float_32_execution\n" for kind in _HF32_OPERATORS.split())
            (scratch / _NO_HF32).write_text("".join(["[ByOpType]\n", *lines]))
            result[name] = str(scratch / _NO_HF32)
        elif path := _file(value):
            result[name] = str(path.absolute())
    return result


def precision_flags(asked: str | None, flags: Flags) -> Flags:
    if any(name in flags for name in _PRECISION_FLAGS):
        return {}
    return {"precision_mode": "force_fp32" if asked in ("fp32", "bf16") else "force_fp16"}


def exact_flags(asked: str | None, flags: Flags, chip: str) -> Flags:
    """What makes matrix products true fp32, if that is wanted and the chip can do it.

    `flags` are the user's own. Convolutions would otherwise use HF32, which has 11 bits.
    """
    mode = next((flags[name] for name in _PRECISION_FLAGS if name in flags), None)
    is_wanted = mode in _EXACT_MODES if mode else asked in ("fp32", "bf16")
    # Our file would cancel the user's own choice of each operator's mode.
    has_own_modes = "op_precision_mode" in flags or "op_select_implmode" in flags
    if not is_wanted or has_own_modes or not _FP32_MATRIX_UNIT.fullmatch(chip):
        return {}
    exact: Flags = {} if mode else {"precision_mode": _EXACT_MODES[0]}
    return {**exact, "op_precision_mode": _NO_HF32}


def without_precision(words: Iterable[str]) -> tuple[str, ...]:
    flags = parse_flags(words)
    return tuple(flag_words({name: flags[name] for name in flags if name not in _PRECISION_FLAGS}))


def precision_of(flags: Flags, operators: Collection[str]) -> str:
    """What a model compiled with these flags computes in. A mixed mode counts as fp16."""
    if is_quantised(operators):
        return "int8"
    return "fp32" if any(flags.get(name) in _FP32_MODES for name in _PRECISION_FLAGS) else "fp16"


def log_precision(model: str, asked: str | None, actual: str, judged_as: str, chip: str) -> None:
    if asked not in (None, actual):
        reason = {
            "int8": "atc does not quantise; quantise the model first, with Huawei's AMCT",
            "bf16": "atc has no mode that is bf16 throughout",
        }.get(asked or "", "the model or atc_options decide otherwise")
        log.warning("model %r runs in %s on the card, not %s: %s", model, actual, asked, reason)
    elif judged_as != actual:
        log.warning(
            "model %r runs in fp32, but on this %s it multiplies matrices and convolves in fp16",
            model,
            chip,
        )
    elif asked is None and actual == "fp16":
        log.info("model %r runs in fp16, the default on a card; --precision fp32 changes it", model)
    else:
        log.info("model %r runs in %s on the card", model, actual)


def _file(value: str | None) -> Path | None:
    return Path(value) if value and os.access(value, os.R_OK) and Path(value).is_file() else None
