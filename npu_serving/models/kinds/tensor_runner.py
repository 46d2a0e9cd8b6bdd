"""One instance's turn at a tensor backend: join the batch, run it, and share the outputs out."""

import time
from collections.abc import Callable
from functools import partial

from npu_serving.core.errors import Cause, ServingError, casts_suspicion
from npu_serving.core.request import Callers, Outcome, Request, wanted_by
from npu_serving.core.tenants import WITHHELD, is_shared
from npu_serving.deployment.model import DeployedModel
from npu_serving.models.kinds.joining import Joining
from npu_serving.models.kinds.tensor_mapping import TensorMapping
from npu_serving.runtime.runner import as_serving_error
from npu_serving.scheduling.stats import ModelStats

_MAY_BE_ONES_FAULT = (Cause.ENGINE, Cause.INVALID_INPUT, Cause.CRASH)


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
        self.is_up = True
        self._joining = joining
        self._mapping = mapping
        self._statistics = statistics

    def run(self, batch: list[Request], release: Callable[[], None]) -> None:
        if (
            len(batch) > 1
            and self._may_run_apart
            and self.model.main
            and self.model.main.mixes_rows
        ):
            self._run_apart(batch, release)
            return
        started = time.monotonic()
        try:
            inputs = self._mapping.to_graph(self._joining.join(batch))
        except Exception as error:
            self._failed(batch, release, as_serving_error(error, Cause.ENGINE))
            return
        finish = partial(self._ran, batch, release, started, time.monotonic())
        callers = Callers([each.caller for each in batch])
        whole = Request(inputs, callers, finish, max([each.deadline for each in batch]))
        whole.may_retry = len(batch) == 1 and batch[0].may_retry
        whole.suspect, whole.convoy = batch[0].suspect, min(batch[0].convoy, 1)
        whole.is_resent = batch[0].is_resent
        if self._joining.may_leave_out_outputs:
            whole.wanted = self._mapping.graphs_outputs(wanted_by(batch))
        self.model.submit(whole)

    def _ran(
        self,
        batch: list[Request],
        release: Callable[[], None],
        started: float,
        joined: float,
        outcome: Outcome,
    ) -> None:
        if isinstance(outcome, ServingError):
            self._failed(batch, release, outcome)
            return
        ran = time.monotonic()
        try:
            shares = self._joining.split(batch, self._mapping.from_graph(outcome))
        except Exception as error:
            self._failed(batch, release, as_serving_error(error, Cause.ENGINE))
            return
        self._statistics.record_batch(
            batch, started, ran - joined, "", joined - started, time.monotonic() - ran
        )
        try:
            for request, share in zip(batch, shares, strict=True):
                request.finish(share)
        finally:  # A bug in one reply must not cost the model an instance for good.
            release()

    def _failed(
        self, batch: list[Request], release: Callable[[], None], error: ServingError
    ) -> None:
        if len(batch) > 1 and batch[0].may_retry and error.cause in _MAY_BE_ONES_FAULT:
            self.model.stats.retried += len(batch)
            for request in batch:
                request.suspect = casts_suspicion(error)
            self._run_apart(batch, release)
            return
        if error.cause is Cause.ENGINE and is_shared(batch):
            error = ServingError(error.cause, f"the engine refused a batch; {WITHHELD}")
        try:
            for request in batch:
                request.finish(error)
        finally:
            release()

    def _run_apart(self, batch: list[Request], release: Callable[[], None]) -> None:
        """So that a bad request fails alone, or that no request affects another."""
        left = len(batch)

        def one_has_ended() -> None:
            nonlocal left
            left -= 1
            if not left:
                release()

        for request in batch:
            self.run([request], one_has_ended)
