"""Runs the contenders in turns, so that a slow minute on the machine slows them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from tqdm import tqdm


@dataclass(frozen=True)
class RunLength:
    rounds: int = 5
    seconds: int = 5


@dataclass(frozen=True)
class Turn:
    rate: float
    """Requests a second."""
    p50: float
    p99: float
    answered: int = 0
    cpu: float | None = None
    """Seconds a request, over all the server's processes."""
    main_cpu: float | None = None
    """The same, in its first process alone."""

    @classmethod
    def of(cls, latencies: Sequence[float], seconds: float) -> "Turn":
        p50, p99 = np.percentile(latencies, [50, 99])
        return cls(len(latencies) / seconds, float(p50), float(p99), len(latencies))


Turns = Mapping[str, Sequence[Turn]]


def take_turns(
    title: str, contenders: Mapping[str, Callable[[], Turn]], rounds: int, warm_up: int = 1
) -> Turns:
    """The rounds that warm up come first, and are not counted."""
    turns: dict[str, list[Turn]] = {name: [] for name in contenders}
    for _ in tqdm(range(warm_up + rounds), title, unit="round", leave=False, disable=None):
        for name, contender in contenders.items():
            turns[name].append(contender())
    return {name: each[warm_up:] for name, each in turns.items()}


def report(title: str, turns: Turns, ours: str) -> None:
    """Medians, and our rate as a share of the best other contender's in the same rounds."""
    print(f"\n{title}\n  {'':32}{'requests/s':>12}{'p50 ms':>10}{'p99 ms':>10}")
    for name, each in turns.items():
        p50, p99 = median(t.p50 for t in each) * 1e3, median(t.p99 for t in each) * 1e3
        print(f"  {name:32}{_rate(each):12,.1f}{p50:10.2f}{p99:10.2f}")
    best = max((name for name in turns if name != ours), key=lambda name: _rate(turns[name]))
    ratios = [us.rate / they.rate for us, they in zip(turns[ours], turns[best], strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} rounds"
    print(f"  {ours} / {best} = {median(ratios):.2f} ({spread})", flush=True)


def _rate(turns: Sequence[Turn]) -> float:
    return median(turn.rate for turn in turns)
