"""A model's own generation settings, which stand for what a request leaves out."""

from pathlib import Path
from typing import Any

from npu_serving.core.errors import bad_setup, quoted
from npu_serving.generation.checkpoint.files import check_keys, read_object
from npu_serving.generation.parameters import FROM_THE_MODEL, BadParameter, checked, read_stops

_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], (1,)),
    "encoder_repetition_penalty": (1,),
    **dict.fromkeys(["min_new_tokens", "penalty_alpha", "epsilon_cutoff", "eta_cutoff"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["bad_words_ids", "begin_suppress_tokens", "sequence_bias"], ([],)),
    **dict.fromkeys(["force_words_ids", "constraints"], ([],)),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "max_time", "top_h"], ()),
    **dict.fromkeys(["exponential_decay_length_penalty", "dola_layers", "watermarking_config"], ()),
    "min_length": (0, 1),
    "token_healing": (False,),
}
"""The keys that change which tokens come, each with the values that ask for nothing."""
_UNSET_LENGTH = 20
"""Older releases of transformers wrote this `max_length` into configs that set none."""


def read_defaults(folder: Path) -> dict[str, Any]:
    """Returns the settings that are not null. Older models keep them in `config.json`."""
    name = "generation_config.json" if read_object(folder, "generation_config.json") else None
    file = folder / (name or "config.json")
    settings = read_object(folder, file.name)
    defaults = {key: value for key, value in settings.items() if value is not None}
    check_keys(file, defaults, _ONLY_VALUES)
    if defaults.get("max_length") == _UNSET_LENGTH:
        del defaults["max_length"]
    try:
        for key in defaults.keys() & {*FROM_THE_MODEL, "max_new_tokens", "max_length"}:
            checked(key, defaults[key])
        read_stops(defaults.get("stop_strings", []))
    except BadParameter as error:
        raise bad_setup(f"{file} needs correcting: {error}") from None
    tokens = defaults.get("suppress_tokens", [])
    if type(tokens) is not list or not all(type(each) is int and each >= 0 for each in tokens):
        raise bad_setup(f"{file} needs correcting: suppress_tokens is {quoted(tokens)}")
    return defaults
