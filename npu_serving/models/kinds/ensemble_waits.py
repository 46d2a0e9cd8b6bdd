"""Finds the streaming ensembles in which back pressure could deadlock."""

from collections.abc import Callable, Iterable

from npu_serving.models.registry import ModelRegistry
from npu_serving.models.served_model import ServedModel


def may_deadlock(registry: ModelRegistry, fork: str, followers: Iterable[str]) -> bool:
    """Whether the models that follow `fork` may wait, through any others, for its own senders."""

    def copies(name: str) -> list[ServedModel]:
        entry = registry.entries.get(name)
        return [*entry.served.values(), *entry.leaving] if entry else []

    def calls(name: str) -> list[str]:
        return [other for copy in copies(name) for other in copy.kind.calls]

    def senders(name: str) -> set[str]:
        inside = _reached([name], calls)
        return {each for each in inside if any(c.contract.is_decoupled for c in copies(each))}

    kinds = [copy.kind for name in registry.entries for copy in copies(name)]
    streams = [(senders(name), after) for kind in kinds for name, after in kind.followers]

    def awaits(name: str) -> list[str]:
        return calls(name) + [
            each for sending, after in streams if name in sending for each in after
        ]

    return not senders(fork).isdisjoint(_reached(followers, awaits))


def _reached(starts: Iterable[str], next_of: Callable[[str], Iterable[str]]) -> set[str]:
    reached, waiting = set(), list(starts)
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += next_of(name)
    return reached
