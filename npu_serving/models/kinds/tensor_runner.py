"""One instance's turn at a tensor backend: join the batch, run it, and share the outputs out."""

import time
from functools import partial

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Attempt, Callers, Outcome, Request, wanted_by
from npu_serving.deployment.model import DeployedModel
from npu_serving.models.kinds.joining import Joining
from npu_serving.models.kinds.tensor_mapping import TensorMapping
from npu_serving.runtime.runner import NotStarted, RunDone, as_serving_error
from npu_serving.scheduling.stats import ModelStats


class TensorRunner:
    def __init__(
        self,
        model: DeployedModel,
        joining: Joining,
        mapping: TensorMapping,
        statistics: ModelStats,
        may_run_apart: bool,
    ) -> None:
        """Requests `may_run_apart` unless their places in a batch matter, as in a sequence."""
        self.model = model
        self._may_run_apart = may_run_apart
        self.label = model.name
        self.is_up = True
        self.busy = 0
        self._joining = joining
        self._mapping = mapping
        self._statistics = statistics

    @property
    def free(self) -> int:
        return self.is_up and not self.busy

    def run(self, batch: list[Request], done: RunDone) -> None:
        main = self.model.main
        if len(batch) > 1 and self._may_run_apart and main and main.mixes_rows:
            done(NotStarted())  # So that no request affects another.
            return
        started = time.monotonic()
        try:
            inputs = self._mapping.to_graph(self._joining.join(batch))
        except Exception as error:
            done(as_serving_error(error, Cause.ENGINE))
            return
        finish = partial(self._ran, batch, done, started, time.monotonic())
        callers = Callers([each.caller for each in batch])
        whole = Request(inputs, callers, finish, max([each.deadline for each in batch]))
        whole.count = sum([each.count for each in batch])
        # Only the scheduler that formed a batch can take it apart.
        whole.attempt = batch[0].attempt if whole.count == 1 else Attempt.ONLY
        if self._joining.may_leave_out_outputs:
            whole.wanted = self._mapping.graphs_outputs(wanted_by(batch))
        self.busy = 1
        self.model.submit(whole)

    def _ran(
        self, batch: list[Request], done: RunDone, started: float, joined: float, outcome: Outcome
    ) -> None:
        self.busy = 0
        if isinstance(outcome, ServingError):
            done(outcome)
            return
        ran = time.monotonic()
        try:
            shares = self._joining.split(batch, self._mapping.from_graph(outcome))
        except Exception as error:
            done(as_serving_error(error, Cause.ENGINE))
            return
        self._statistics.record_batch(
            batch, started, ran - joined, "", joined - started, time.monotonic() - ran
        )
        done(shares)
