"""Sends each request for a tensor model to the best device that can take it now."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from npu_serving.core.background import Tasks, in_background
from npu_serving.core.backoff import RESTART_SECONDS
from npu_serving.core.errors import Cause, ServingError, WrongOnCard, invalid
from npu_serving.core.request import BatchLayout, Request
from npu_serving.core.snapshot import Snapshot
from npu_serving.core.spec import Signature
from npu_serving.core.tensors import Tensors
from npu_serving.deployment.audit.auditor import AuditFindings, Auditor
from npu_serving.deployment.audit.blaming import Transform
from npu_serving.deployment.audit.reference import in_fp32_on_cpu, own_framework
from npu_serving.deployment.deployer import Deployer, with_snapshot, without
from npu_serving.deployment.deployment import Deployment
from npu_serving.deployment.fallback import DeviceFallback, Refuse
from npu_serving.deployment.guard import AccuracyCheck, Inaccurate
from npu_serving.deployment.layouts import Misfit, Oversized
from npu_serving.deployment.plan import ModelPlan
from npu_serving.deployment.routes import DeviceRoute, routes_for, wanted_kind
from npu_serving.deployment.standby import Standby
from npu_serving.scheduling.rows import SplitRequest
from npu_serving.scheduling.scheduler import BatchingQueue
from npu_serving.scheduling.stats import ModelStats

log = logging.getLogger(__name__)

_MAX_MISFIT_KINDS = 32
_DRAIN_POLL_SECONDS = 0.01


class DeployedModel:
    """Holds a tensor model's main deployment and its standbys, and routes requests among them."""

    def __init__(self, plan: ModelPlan, stats: ModelStats | None = None) -> None:
        self.name = plan.spec.name
        self.plan = plan
        self.stats = stats or ModelStats()
        self.on_change: Callable[[], None] = lambda: None
        """Called when a device comes or goes."""
        self.misfits: Counter[str] = Counter()
        """Requests that fitted no gear, by the setting that would cover them."""
        self.checks: list[AccuracyCheck] = []
        """Of its accuracy, one for each precision that was tried."""
        self.main: Deployment | None = None
        self.standby = Standby(plan, None, self._reroute)
        self.findings = AuditFindings()
        self._in_fp32 = Standby(plan, None, self._reroute)
        """On the CPU, for the requests that the model's own device would answer wrongly."""
        self._auditor: Auditor | None = None
        self._reloading = Tasks()
        self._snapshot: Snapshot | None = None
        self._gives_wrong_answers = False
        self._rerouted_at = 0.0
        self._routes = routes_for(plan)
        self._device_fallback = self._fallback_over(self._routes)
        self._logged: Deployment | None = None

    @property
    def signature(self) -> Signature:
        if self.main is None:
            raise self._still_loading()
        return self.main.loaded.signature

    @property
    def serving(self) -> Deployment | None:
        """Where ordinary requests go now."""
        if self._gives_wrong_answers and self._in_fp32.deployment:
            return self._in_fp32.deployment
        usual = (self.main, self.standby.deployment)
        return next((each for each in usual if each and each.is_up), None)

    @property
    def is_ready(self) -> bool:
        usable = [self.main, self.standby.deployment]
        if self._gives_wrong_answers:
            if not self._in_fp32.deployment:
                return self._in_fp32.is_possible
            usable = [self._in_fp32.deployment]
        return any(each and (each.is_up or self._is_back_soon(each)) for each in usable)

    @property
    def queued(self) -> int:
        held = self.standby.waiting.queued + self._in_fp32.waiting.queued
        return held + sum(each.scheduler.queued for each in self.deployments)

    @property
    def deployments(self) -> list[Deployment]:
        possible = (self.main, self.standby.deployment, self._in_fp32.deployment)
        return [each for each in possible if each]

    @property
    def fallback(self) -> str | None:
        """Why it is not on the device that was asked for."""
        if self.main and not self.main.is_up and self.standby.is_possible:
            return self.main.faults
        return self._device_fallback.reason

    @property
    def may_move(self) -> bool:
        """It has fallen back, and waits for a card."""
        return self._device_fallback.may_move

    @property
    def may_run_elsewhere(self) -> bool:
        """Whether a pipeline's worker may use its own copy now, which the audit does not see."""
        is_sampled = self._auditor is not None and self._auditor.wants_lone_requests
        return not (is_sampled or self.findings.turned_off)

    async def load(self) -> None:
        self.plan, self._snapshot = await in_background(with_snapshot, self.plan)
        fallback = self._device_fallback
        async with self.plan.readable_files():
            deployment = await fallback.load()
        self._make_main(deployment)
        if not self.plan.spec.options.aipp_config:
            fallback.move_when_possible(self._move_to)
        if not (fallback.reason or all(isinstance(each, Inaccurate) for each in fallback.refusals)):
            log.info("model %r takes its second engine. %s", self.name, fallback.reasons)

    async def unload(self) -> None:
        await self._device_fallback.stop()
        await self._reloading.cancel()
        if self._auditor:
            await self._auditor.stop()
        await self.standby.stop()
        await self._in_fp32.stop()
        if self.main:
            await self.main.stop()
        if self._snapshot:
            await in_background(self._snapshot.close)

    def submit(self, request: Request) -> None:
        main = self.main
        if main is None:
            request.finish(self._still_loading())
        elif self._gives_wrong_answers:
            reason = self._device_fallback.reason
            message = f"model {self.name!r} gives wrong answers here: {reason}"
            self._divert(request, ServingError(Cause.UNAVAILABLE, message), self._in_fp32)
        elif main.is_up or (main.is_restarting and not self.standby.is_possible):
            self._offer(main, request)
        else:
            message = f"model {self.name!r} has no working device: {main.faults}"
            self._divert(request, ServingError(Cause.UNAVAILABLE, message))

    def batching_queue(self, inputs: Tensors) -> BatchingQueue | None:
        main = self.main
        layout = main.layouts.of(inputs) if main else None
        if not (main and isinstance(layout, BatchLayout)) or self._gives_wrong_answers:
            return None
        return (main.scheduler, layout) if _takes_group(main, layout) else None

    def _is_back_soon(self, deployment: Deployment) -> bool:
        """Never for a card: its worker may have ended because the card itself failed."""
        is_recent = time.monotonic() < self._rerouted_at + RESTART_SECONDS
        return is_recent and deployment.is_restarting and deployment.route.kind != "npu"

    def _offer(self, deployment: Deployment, request: Request) -> None:
        fit = deployment.layouts.of(request.inputs)
        is_group = request.count > 1 and self.plan.joins_requests
        if is_group and not _takes_group(deployment, fit):
            request.finish(ServingError(Cause.UNAVAILABLE, "this fallback runs no groups"))
        elif isinstance(fit, BatchLayout):
            request.layout = fit
            deployment.scheduler.submit(request)
        elif isinstance(fit, Oversized):
            SplitRequest(request, fit.max_rows, self.submit).start()
        elif isinstance(fit, Misfit):
            if not request.is_misfit:
                request.is_misfit = True
                self._count_misfit(fit)
            refusal = f"model {self.name!r}: {fit.reason}. To serve it, add {fit.gear}"
            self._divert(request, invalid(refusal))
        else:
            request.finish(fit)

    def _divert(
        self, request: Request, refusal: ServingError, standby: Standby | None = None
    ) -> None:
        standby = standby or self.standby
        if standby.deployment:
            self._offer(standby.deployment, request)
        elif standby.is_possible:
            standby.hold(request)
        else:
            request.finish(refusal)

    def _refused(self, request: Request, error: ServingError) -> None:
        # A group's requests come again one by one, and each that needs fp32 is counted then.
        if request.count > 1 or not isinstance(error, WrongOnCard):
            request.finish(error)
            return
        if not self.stats.answered_in_fp32 and self._in_fp32.is_possible:
            log.warning(
                "model %r answers some requests in fp32 on the CPU, since %s", self.name, error
            )
        self.stats.answered_in_fp32 += 1
        self._answer_in_fp32(request, error.message)

    def _answer_in_fp32(self, request: Request, reason: str = "the card could be wrong") -> None:
        message = (
            f"model {self.name!r} cannot answer this request, since {reason} and it has no form "
            "for the CPU; serve its source, or an fp32 file with --precision fp32"
        )
        self._divert(request, ServingError(Cause.ENGINE, message), self._in_fp32)

    def _count_misfit(self, misfit: Misfit) -> None:
        is_listed = misfit.gear in self.misfits or len(self.misfits) < _MAX_MISFIT_KINDS
        gear = misfit.gear if is_listed else "others"
        if gear not in self.misfits and self.standby.is_possible:
            log.warning(
                "model %r falls back for a request: %s. Add %s", self.name, misfit.reason, gear
            )
        self.misfits[gear] += 1

    def _reroute(self) -> None:
        """A device came or went: move the requests that now wait in the wrong place."""
        self._rerouted_at = time.monotonic()
        stranded = self.standby.waiting.take_all()
        self._log_any_move()
        if self.main and not self.main.is_up:
            stranded += self.main.scheduler.take_all()
            self.standby.start_loading()
        for request in stranded:
            self.submit(request)
        for request in self._in_fp32.waiting.take_all():
            self._answer_in_fp32(request)
        self.on_change()

    def _log_any_move(self) -> None:
        serving, main = self.serving, self.main
        if serving and main and serving is not self._logged:
            self._logged = serving
            if serving is main:
                log.info("model %r runs on %s", self.name, _describe(serving, self.plan))
            else:
                self._device_fallback.warn(serving.route.kind, main.faults)

    def _fallback_over(
        self, routes: list[DeviceRoute], in_fp32: bool = False
    ) -> DeviceFallback[Deployment]:
        deployer = Deployer(routes, self.stats, self._reroute)

        async def deploy(kind: str, refuse: Refuse) -> Deployment:
            plan = in_fp32_on_cpu(self.plan) if in_fp32 else self.plan
            try:
                deployment = await deployer.deploy(plan, kind, refuse)
            finally:
                self.checks = deployer.checks or self.checks
            deployment.scheduler.on_refusal = self._refused
            return deployment

        kinds = [route.kind for route in routes]
        return DeviceFallback(self.name, self.plan.placement, kinds, deploy)

    async def _move_to(self, deployment: Deployment) -> None:
        if self._auditor:
            await self._auditor.stop()
        self._make_main(deployment)

    def _make_main(self, deployment: Deployment) -> None:
        previous, self.main = self.main, deployment
        off_card = [route for route in self._routes if route.kind != "npu"]
        # AIPP changes the inputs, so that only the card could take them.
        takes_same_inputs = deployment.loaded.signature == self.plan.spec.signature
        if deployment.route.kind == "npu" and off_card and takes_same_inputs:
            self.standby = Standby(self.plan, self._fallback_over(off_card), self._reroute)
        self.standby.deployment = previous
        framework = own_framework(self.plan)
        if takes_same_inputs and framework and not self._in_fp32.is_possible:
            # Even under --no_fallback, and in the model's own framework, which the audit trusts.
            fallback = self._fallback_over([DeviceRoute("cpu", framework)], in_fp32=True)
            self._in_fp32 = Standby(self.plan, fallback, self._reroute)
        self._auditor = Auditor(self.plan, deployment, self.findings, self._turn_off)
        self._log_any_move()
        self.on_change()

    def _turn_off(self, step: Transform, reason: str) -> None:
        if self._gives_wrong_answers:
            return
        log.error("the audit turns off %s for model %r: %s", step, self.name, reason)
        self.findings.turned_off[step] = reason
        if step == "batching":
            self.plan = replace(self.plan, why_not_batch=reason)
            for each in self.deployments:
                each.stop_batching(reason)
            return
        self._gives_wrong_answers, self._device_fallback.reason = True, reason
        self._in_fp32.start_loading()
        self._reloading.start(self._load_without(step))

    async def _load_without(self, step: Transform) -> None:
        """Meanwhile, and for good if it fails, the CPU answers in fp32."""
        assert self.main and self._auditor
        await self._auditor.stop()
        self._device_fallback.cancel_move()
        self.plan, self._routes = without(step, self.plan, self._routes)
        old = [self.main, *filter(None, [self.standby.deployment])]
        for each in old:
            for request in each.scheduler.take_all():
                self.submit(request)
        fallback = self._fallback_over(self._routes)
        try:
            deployment, reasons = await fallback.try_load(), fallback.reasons
        except ServingError as error:
            deployment, reasons = None, error.message
        if deployment is None:
            log.warning("model %r stays on the CPU: %s", self.name, reasons or "no device can")
            return
        standby, self.standby = self.standby, Standby(self.plan, None, self._reroute)
        self.main, self._gives_wrong_answers = None, False
        if deployment.route.kind == wanted_kind(self.plan):
            self._device_fallback.reason = None
        self._make_main(deployment)
        try:
            while not all(each.is_idle for each in old):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
        finally:
            await asyncio.gather(old[0].stop(), standby.stop())

    def _still_loading(self) -> ServingError:
        message = f"model {self.name!r} is still loading; wait for /v2/health/ready"
        return ServingError(Cause.UNAVAILABLE, message)


def _takes_group(deployment: Deployment, fit: object) -> bool:
    """A split model takes none, since it must know where each request begins."""
    is_batched = isinstance(fit, BatchLayout) and fit.batch_key is not None
    return is_batched and not deployment.loaded.splits_outputs


def _describe(deployment: Deployment, plan: ModelPlan) -> str:
    devices = ", ".join(runner.label for runner in deployment.runners)
    batching = f"in batches of up to {deployment.layouts.max_rows} rows"
    if deployment.why_not_batch:
        batching = f"unbatched, since {deployment.why_not_batch}"
    if not plan.joins_requests:
        batching = f"version {plan.spec.version}, scheduled as its config says"
    return f"{devices} ({deployment.route.backend}, {deployment.precision}), {batching}"
