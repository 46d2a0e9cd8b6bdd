"""Serving a language model on emulated cards."""

from tests.support.server import serving

ON_CARDS = ("--use_ascend_cl", "--no_fallback", "--max_context", 300, "--max_streams", 4)
ENDLESS = {"ignore_eos": True}


def cut(tensor, pipeline):
    return ("--tensor-model-parallel-size", tensor, "--pipeline-model-parallel-size", pipeline)


def on(emulator, model, *flags, cache=None):
    cache = ("--cache_dir", cache or emulator.folder.with_name("cache"))
    return serving("--model", model, *ON_CARDS, *cache, *flags, prefix=emulator.prefix)


def complete(client, count, **how):
    return client.completions.create(
        model="llama", prompt="x", max_tokens=count, temperature=0, extra_body=ENDLESS, **how
    )
