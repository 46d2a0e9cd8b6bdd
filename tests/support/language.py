"""Language models for tests, with what `transformers` makes of them."""

import hashlib
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_serving.core.errors import ServingError
from npu_serving.generation import from_pretrained
from npu_serving.generation.checkpoint.files import fetch
from tests.support.paths import CACHE, ROOT
from tests.support.slow import require_slow_mark
from tests.support.stock_env.once import built_once

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reference(kind, *arguments, script="references.py"):
    script = ROOT / "tests/generation" / script

    def build(folder):
        command = [sys.executable, script, kind, folder, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    recipe = hashlib.sha256(script.read_bytes()).hexdigest()[:8]
    return built_once(f"language/{kind}-{recipe}", build, is_quick=not arguments)


def tiny(name="llama"):
    """A folder that tests must not change. `references.py` has the names."""
    return reference("tiny") / name


def downloaded(name):
    require_slow_mark(name)
    return _downloaded(name)


@cache
def _downloaded(name):
    try:
        return fetch(name)
    except ServingError as error:
        pytest.skip(str(error))


def edit(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def edit_weights(folder, changes, name="model.safetensors"):
    """`changes` maps a tensor's name to its new values, or to None to remove it."""
    weights = load_file(folder / name) | changes
    kept = {key: np.asarray(each, "f") for key, each in weights.items() if each is not None}
    save_file(kept, folder / name)


def cases_of(folder):
    """Each has a `prompt` and its greedy `answer`, as tokens."""
    return json.loads(Path(folder, "greedy.json").read_text())


def loaded(model, **options):
    return from_pretrained(model, **{"cache_dir": CACHE / "served", "threads": 1, **options})


def tokens_from(model, prompt, count=24, **parameters):
    pieces = model.stream(prompt, max_new_tokens=count, ignore_eos=True, **parameters)
    return [token for piece in pieces for token in piece.tokens]


def client_of(server):
    import openai

    url = f"http://127.0.0.1:{server.port}/v1"
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http)


def served_tokens(client, model, prompt, count=24):
    """Returns tokens as the OpenAI API spells them. A tiny model's are all bytes or controls."""
    reply = client.completions.create(
        model=model,
        prompt=prompt,
        max_tokens=count,
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True},
    )
    return reply.choices[0].logprobs.tokens


def spelt(folder, tokens):
    from npu_serving.generation.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(folder)
    return [tokenizer.bytes_of(each).decode(errors="backslashreplace") for each in tokens]


def user(text):
    return [{"role": "user", "content": text}]
