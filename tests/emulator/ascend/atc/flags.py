"""atc's command line."""

import re

from ..chips import SOC_VERSIONS
from .errors import AtcError, bad_value

GEAR_FLAGS = {"dynamic_batch_size": "batch", "dynamic_dims": "dims", "dynamic_image_size": "image"}

# Each mode by its other names (ge, atc_tools/CLI_options/--precision_mode_v2.md).
_SAME_MODES = {
    "cube_fp16in_fp32out": "force_fp32",
    "fp16": "force_fp16",
    "mixed_float16": "allow_mix_precision",
    "origin": "must_keep_origin_dtype",
}
_CHOICES = {
    "mode": ("0",),
    "framework": ("5",),
    "soc_version": SOC_VERSIONS,
    "input_format": ("NCHW", "NCDHW", "ND"),
    "precision_mode": ("allow_fp32_to_fp16", "cube_fp16in_fp32out", *_SAME_MODES.values()),
    "precision_mode_v2": tuple(_SAME_MODES),
    "external_weight": ("0", "1", "2"),
    "host_env_cpu": ("aarch64", "x86_64"),
    "host_env_os": ("linux",),
    "op_compiler_cache_mode": ("disable", "enable", "force"),
    "virtual_type": ("0", "1"),
    "output_type": ("FP32", "FP16", "UINT8", "INT8"),
    "log": ("null", "error", "warning", "info", "debug"),
}
_WITHOUT_EFFECT = """
    buffer_optimize check_report compress_weight_conf compression_optimize_conf core_type
    customize_dtypes debug_dir deterministic disable_reuse_memory display_model_info
    enable_compress_weight enable_scope_fusion_passes enable_single_stream enable_small_channel
    fusion_switch_file mdl_bank_path modify_mixlist op_bank_path op_debug_config
    op_debug_level op_select_implmode optypelist_for_implmode aicore_num sparsity
"""
FLAGS = {
    *("model", "output", "input_shape", "input_shape_range", "insert_op_conf", "input_fp16_nodes"),
    *("keep_dtype", "op_compiler_cache_dir", "op_precision_mode"),
    *_CHOICES,
    *GEAR_FLAGS,
    *_WITHOUT_EFFECT.split(),
}
_EXCLUSIVE = (
    ("precision_mode", "precision_mode_v2"),
    ("insert_op_conf", "dynamic_dims"),
    ("input_shape", "input_shape_range"),
)


def parse_flags(words):
    flags = _by_name(words)
    for name in ("model", "framework", "output", "soc_version"):
        if not flags.get(name):
            raise AtcError("E10004", f"Value for [--{name}] is empty.")
    for name, choices in _CHOICES.items():
        if flags.get(name, choices[0]) not in choices:
            raise bad_value(name, flags[name], f"it must be one of {', '.join(choices)}.")
    for name in flags.keys() & {"output", "op_compiler_cache_dir", "op_precision_mode"}:
        if not re.fullmatch(r"[A-Za-z0-9_./-]*[A-Za-z0-9_.-]", flags[name]):
            raise bad_value(name, flags[name], "only letters, digits and _-. may name a file.")
    if len(GEAR_FLAGS.keys() & flags.keys()) > 1:
        raise AtcError("E10009", f"--{', --'.join(GEAR_FLAGS)} are mutually exclusive.")
    for first, second in _EXCLUSIVE:
        if first in flags and second in flags:
            raise bad_value(first, flags[first], f"it cannot be used with --{second}.")
    if "dynamic_dims" in flags and flags.get("input_format") != "ND":
        given = flags.get("input_format", "NCHW")
        raise bad_value("input_format", given, "it must be ND with --dynamic_dims.")
    return flags


def precision_mode(flags):
    mode = flags.get("precision_mode", flags.get("precision_mode_v2", "fp16"))
    return _SAME_MODES.get(mode, mode)


def _by_name(words):
    flags, words = {}, iter(words)
    for word in words:
        name, has_value, value = word[2:].partition("=")
        if not word.startswith("--") or name not in FLAGS:
            raise AtcError("E10056", f"Parameter [{word.partition('=')[0]}] is not supported.")
        flags[name] = value if has_value else next(words, None)
        if flags[name] is None:
            raise AtcError("E10004", f"Value for [--{name}] is empty.")
    return flags
