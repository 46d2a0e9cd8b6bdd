import asyncio
from functools import partial

import numpy as np

from npu_serving.backends.interface import Build
from npu_serving.core.device import CPU
from npu_serving.runtime.runner import run_once
from npu_serving.runtime.threads import ThreadRunner
from tests.runtime.engine import Negator


class SlowAtFirst(Negator):
    work = 1_000_000

    def run(self, inputs):
        _, self.work = sum(range(self.work)), 0
        return super().run(inputs)


def test_a_model_whose_first_run_is_slow_is_known_to_be_quick_once_it_serves(tmp_path):
    async def scenario():
        runner = ThreadRunner(Build(partial(SlowAtFirst, tmp_path / "starts"), False), CPU, 1, 60)
        await runner.load()
        await run_once(runner.start, inputs := {"x": np.array([1])})
        at_first = runner.is_quick
        await runner.enter_service(inputs, lambda: None)
        await runner.stop()
        return at_first, runner.is_quick

    assert asyncio.run(scenario()) == (False, True)
