"""Serving a language model on emulated cards."""

from tests.support.server import serving

ON_CARDS = ("--use_ascend_cl", "--max_context", 300, "--max_streams", 4)
ENDLESS = {"ignore_eos": True}


def cut(tensor, pipeline):
    return ("--tensor-model-parallel-size", tensor, "--pipeline-model-parallel-size", pipeline)


def on(emulator, model, *flags, cache=None, falls_back=False):
    cache = ("--cache_dir", cache or emulator.folder.with_name("cache"))
    flags = ("--model", model, *ON_CARDS, *cache, *flags)
    if falls_back:
        return serving(*flags, prefix=emulator.prefix, env={"CUDA_VISIBLE_DEVICES": ""})
    return serving(*flags, "--no_fallback", prefix=emulator.prefix)


def complete(client, count, **how):
    return client.completions.create(
        model="llama", prompt="x", max_tokens=count, temperature=0, extra_body=ENDLESS, **how
    )
