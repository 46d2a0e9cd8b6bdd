"""What a self-test finds."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CheckResult:
    name: str
    problem: str | None = None
    detail: str = ""
    error: float | None = None
    """The largest difference from the CPU, as a share of the largest value."""
    compile_seconds: float | None = None
    load_seconds: float | None = None
    run_ms: float | None = None
    """The median, copies included."""
    skipped: str | None = None
    """Why the check does not apply to this host."""


@dataclass(frozen=True)
class CardResult:
    device: str
    chip: str
    checks: list[CheckResult]
    output: str = ""
    """The end of what AscendCL and our own code printed."""
    observations: list[CheckResult] = field(default_factory=list)
    """What the experiments showed. None of them has a problem, whatever happened."""

    @property
    def passed(self) -> bool:
        return not any(check.problem for check in self.checks)


@dataclass
class SelftestFindings:
    cards: list[CardResult] = field(default_factory=list)
    problem: str | None = None
    """Why no card could be tested."""
    atc_logs: list[str] = field(default_factory=list)
    hccl: CardResult | None = None
    """The checks that need two cards."""

    @property
    def results(self) -> list[CardResult]:
        return [*self.cards, *filter(None, [self.hccl])]

    @property
    def passed(self) -> bool:
        return bool(self.cards) and all(each.passed for each in self.results)
