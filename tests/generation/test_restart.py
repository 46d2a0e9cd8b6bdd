"""Requests that come while a language model's worker restarts."""

import asyncio
import math
import shutil
import time
from types import SimpleNamespace

import pytest

from npu_serving.core import snapshot
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import EngineOptions
from npu_serving.generation.loader import DecoderLoader
from npu_serving.generation.model import LanguageModel
from npu_serving.generation.options import LanguagePlan
from tests.support.language import cases_of, loaded, tiny, tokens_from, user
from tests.support.paths import CACHE
from tests.support.server import wait_until


def test_those_that_expire_or_are_given_up_end_before_the_worker_is_back():
    model = LanguageModel(LanguagePlan("m", tiny(), options=EngineOptions(CACHE / "served", 1)))

    async def ask(prepared, seconds, is_given_up=False):
        heard, caller = asyncio.Queue(), SimpleNamespace(gone=False)
        model.start(prepared, caller, time.monotonic() + seconds, heard.put_nowait)
        caller.gone = is_given_up
        return await heard.get(), model.is_up

    async def scenario():
        await model.load()
        try:
            prepared = await model.prepare("a", {"max_new_tokens": 1}, None)
            model.process.kill(ServingError(Cause.CRASH, "it was killed"))
            while model.is_up:
                await asyncio.sleep(0)
            return await asyncio.gather(
                ask(prepared, 0.01), ask(prepared, math.inf, True), ask(prepared, math.inf)
            )
        finally:
            await model.unload()

    (late, left, patient), was_up = zip(*asyncio.run(scenario()), strict=True)

    assert was_up == (False, False, True)
    assert (late.cause, left.cause) == (Cause.DEADLINE, Cause.CANCELLED)
    assert patient.finish_reason


@pytest.mark.parametrize("name", ["llama", "export-optimum"])
def test_a_restarted_worker_needs_none_of_the_models_files(tmp_path, name):
    folder, case = shutil.copytree(tiny(name), tmp_path / name), cases_of(tiny(name))[1]

    with loaded(folder, cache_dir=tmp_path / "cache") as model:
        shutil.rmtree(folder)
        language = model._model
        language.process._loop.call_soon_threadsafe(
            language.process.kill, ServingError(Cause.CRASH, "")
        )
        wait_until(lambda: language.supervisor.restarts)

        assert tokens_from(model, case["prompt"]) == case["answer"]
        assert tokens_from(model, user("<|end|>"), count=1)


def test_weights_too_large_to_copy_are_never_built_from_once_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_BYTES", 0)
    folder = shutil.copytree(tiny(), tmp_path / "llama")
    loader = DecoderLoader(
        LanguagePlan("m", folder, options=EngineOptions(tmp_path)), keeps_files=True
    )
    loader.prepare("cpu")
    shutil.copyfile(tiny("mistral") / "model.safetensors", folder / "model.safetensors")

    built = loader.prepare("cpu")
    built.open().close()
    shutil.rmtree(tmp_path / "decoder")

    with pytest.raises(ServingError, match=r"model\.safetensors has changed since it was loaded"):
        loader.prepare("cpu")
