"""Compiles the built-in models for each chip, and runs them on each card in a child."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from npu_serving.backends import ascend, onnxruntime
from npu_serving.cann.toolkit import Toolkit
from npu_serving.compiler.atc import scratch_folder
from npu_serving.core.children import interrupt_children
from npu_serving.core.device import CPU, Device
from npu_serving.core.errors import ServingError
from npu_serving.core.spec import ModelSpec, Signature
from npu_serving.core.tensors import Shapes, Tensors
from npu_serving.devices.card import Card
from npu_serving.tools.selftest.checks import CompiledTestModel, identify, refuse
from npu_serving.tools.selftest.decoder import DECODERS, prepare_decoder
from npu_serving.tools.selftest.experiments import EXPERIMENTS, TIMED_COMPILES
from npu_serving.tools.selftest.models import BUILT_IN, BuiltInModel
from npu_serving.tools.selftest.on_card import KEPT_OUTPUT, ChildResult, SelftestStep, run_on_card
from npu_serving.tools.selftest.report import CardResult, CheckResult, SelftestFindings
from npu_serving.tools.selftest.two_cards import try_hccl

_Result = TypeVar("_Result")
_IDS = 64
_CARDS_AT_ONCE = 16
_COMPILES_AT_ONCE = 5
"""Each `atc` starts several processes of its own."""
_BELOW_FP16 = 2.0**-30
_FIRST_STEPS = (SelftestStep("open the card", identify), SelftestStep("refuse a bad file", refuse))


Work = Mapping[str, Callable[[], SelftestStep | CheckResult]]
"""By name, what compiles each step. It gives a `CheckResult` if there is nothing to run."""


def try_cards(
    devices: Sequence[Device],
    cards: Sequence[Card],
    toolkit: Toolkit,
    cache_dir: Path | None,
    timeout: float,
) -> SelftestFindings:
    """With no `cache_dir`, everything is compiled afresh, so that `atc` is tested too."""
    with scratch_folder(Path(tempfile.gettempdir())) as folder:
        test = _SelfTest(toolkit, folder, (cache_dir or folder / "cache").absolute(), timeout)
        old_logs = test.atc_logs()
        chips = {_kind(device): device for device in devices}
        prepared = {chip: test.prepare_checks(device) for chip, device in chips.items()}
        checking = [partial(test.check, device, *prepared[_kind(device)]) for device in devices]
        results = dict(zip(devices, _in_threads(checking, _CARDS_AT_ONCE), strict=True))
        hccl = try_hccl([each for each in devices if results[each].passed], cards, toolkit, timeout)
        # One card of each chip is enough for the experiments, if it has run any model well.
        working = [each for each in devices if _has_run_a_model(results[each])]
        for device in {_kind(each): each for each in reversed(working)}.values():
            results[device] = test.observe(device, results[device])
        new_logs = sorted(test.atc_logs() - old_logs)
        return SelftestFindings(list(results.values()), None, new_logs, hccl)


@dataclass(frozen=True)
class _SelfTest:
    """Holds what all of one self-test's compiles and runs share."""

    toolkit: Toolkit
    folder: Path
    cache_dir: Path
    timeout: float

    def prepare_checks(self, device: Device) -> tuple[list[SelftestStep], list[CheckResult]]:
        shared = self.cache_dir, self.toolkit, device
        models: Work = {
            each.name: partial(_prepare_model, each, self._new_folder(), self.cache_dir, device)
            for each in BUILT_IN
        }
        decoders = {n: partial(prepare_decoder, n, self._new_folder(), *shared) for n in DECODERS}
        return _prepared({**models, **decoders}, _COMPILES_AT_ONCE)

    def check(
        self, device: Device, steps: list[SelftestStep], not_run: list[CheckResult]
    ) -> CardResult:
        checks, output = self._run(device, [*_FIRST_STEPS, *steps])
        return CardResult(str(device), device.chip, checks + not_run, output)

    def observe(self, device: Device, result: CardResult) -> CardResult:
        shared = self.cache_dir, self.toolkit, device.chip, self._new_folder()
        steps, seen, output = list[SelftestStep](), list[CheckResult](), result.output
        untimed = [each.for_virtual_npus() if device.is_virtual else each for each in EXPERIMENTS]
        for experiments, at_once in [(untimed, _COMPILES_AT_ONCE), (list(TIMED_COMPILES), 1)]:
            work = {each.name: partial(each.prepare, *shared) for each in experiments}
            compiled, not_run = _prepared(work, at_once)
            steps, seen = steps + compiled, seen + not_run
        while steps:  # If one crashes or hangs its process, the later ones get another.
            checks, printed = self._run(device, steps)
            steps, seen, output = steps[len(checks) :], seen + checks, output + printed
        notes = [replace(each, problem=None, detail=each.problem or each.detail) for each in seen]
        notes.sort(key=lambda each: each.name.lower())
        return replace(result, observations=notes, output=output)

    def atc_logs(self) -> set[str]:
        logs = self.cache_dir.glob("logs/atc-*.log")
        return {log.read_text(errors="replace")[-KEPT_OUTPUT:] for log in logs}

    def _run(self, device: Device, steps: Sequence[SelftestStep]) -> ChildResult:
        return run_on_card(device, steps, self.toolkit.environment(), self.timeout)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))


def _prepared(work: Work, at_once: int) -> tuple[list[SelftestStep], list[CheckResult]]:
    def attempt(name: str) -> SelftestStep | CheckResult:
        try:
            return work[name]()
        except ServingError as error:
            return CheckResult(name, str(error))

    done = _in_threads([partial(attempt, name) for name in work], at_once)
    steps = [each for each in done if isinstance(each, SelftestStep)]
    return steps, [each for each in done if isinstance(each, CheckResult)]


def _in_threads(calls: Sequence[Callable[[], _Result]], at_once: int) -> list[_Result]:
    with ThreadPoolExecutor(at_once) as pool:
        try:
            return list(pool.map(lambda call: call(), calls))
        except KeyboardInterrupt:
            interrupt_children()  # Before the pool waits for them.
            raise


def _kind(device: Device) -> tuple[str, bool]:
    """Returns what two cards must share to run the same compiled files."""
    return device.chip, device.is_virtual


def _has_run_a_model(result: CardResult) -> bool:
    return any(check.error is not None and not check.problem for check in result.checks)


def _prepare_model(
    model: BuiltInModel, folder: Path, cache_dir: Path, device: Device
) -> SelftestStep:
    spec = model.save(folder, cache_dir)
    cases, started = cases_of(model, spec), time.perf_counter()
    build = ascend.build(spec, device)
    seconds = time.perf_counter() - started
    is_held_to_fp32 = (build.judged_as or build.precision) == "fp32"
    trial = CompiledTestModel(build.open, cases, seconds, is_held_to_fp32, bool(build.split))
    is_fp32 = spec.options.precision == "fp32"
    return SelftestStep(model.name, trial.find_arithmetic if is_fp32 else trial.compare)


def cases_of(model: BuiltInModel, spec: ModelSpec) -> list[tuple[Tensors, Tensors]]:
    """Returns the model's sample inputs, each with the CPU's outputs."""
    with closing(onnxruntime.build(spec, CPU).open(CPU)) as cpu:
        samples = [_sample(cpu.signature, s, seed) for seed, s in enumerate(model.samples)]
        if spec.options.precision == "fp32":
            samples.append({name: each * _BELOW_FP16 for name, each in samples[0].items()})
        return [(inputs, cpu.run(inputs)) for inputs in samples]


def _sample(signature: Signature, shapes: Shapes, seed: int) -> Tensors:
    (feed,) = signature.inputs
    highest = 1 if feed.dtype.kind == "f" else _IDS
    values = np.random.default_rng(seed).uniform(0, highest, shapes[feed.name])
    return {feed.name: values.astype(feed.dtype)}
