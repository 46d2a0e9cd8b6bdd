"""Requests that come while a language model's worker restarts."""

import asyncio
import math
import time
from types import SimpleNamespace

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import EngineOptions
from npu_serving.generation.model import LanguageModel
from npu_serving.generation.options import LanguagePlan
from tests.support.language import tiny
from tests.support.paths import CACHE


def test_those_that_expire_or_are_given_up_end_before_the_worker_is_back():
    model = LanguageModel(LanguagePlan("m", tiny(), options=EngineOptions(CACHE / "served", 1)))

    async def ask(prepared, seconds, is_given_up=False):
        heard, caller = asyncio.Queue(), SimpleNamespace(gone=False)
        model.start(prepared, caller, time.monotonic() + seconds, heard.put_nowait)
        caller.gone = is_given_up
        return await heard.get(), model.keeper.is_up

    async def scenario():
        await model.load()
        try:
            prepared = await model.prepare("a", {"max_new_tokens": 1}, None)
            model.keeper.process.kill(ServingError(Cause.CRASH, "it was killed"))
            while model.keeper.is_up:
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
