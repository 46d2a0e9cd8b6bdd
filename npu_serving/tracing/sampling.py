"""Chooses the requests to trace, by the server's rule or by a model's own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from npu_serving.tracing.options import SamplingRule

SERVER = ""
"""Stands for the whole server, in place of a model's name."""


class Sampler:
    """Holds the sampling rules, and counts the requests under each."""

    def __init__(self, at_start: SamplingRule) -> None:
        self._at_start = at_start
        self._rules = {SERVER: replace(at_start)}
        self._own_fields: dict[str, set[str]] = {}
        """A model's other fields follow the server's, and the server's follow the flags."""
        self._seen = Counter[str]()

    def rule_of(self, model: str) -> SamplingRule:
        return self._rules.get(model) or self._rules[SERVER]

    def chooses(self, model: str, has_context: bool) -> bool:
        """As in Triton, a request with a trace context is chosen whatever the rate and count."""
        owner = model if model in self._rules else SERVER
        if not (rule := self._rules[owner]).level:
            return False
        self._seen[owner] += 1
        is_due = rule.rate > 0 and rule.count != 0 and self._seen[owner] % rule.rate == 0
        if is_due and rule.count > 0:
            rule.count -= 1
        return is_due or has_context

    def change(self, model: str, changes: Mapping[str, Any]) -> None:
        """`changes` are by the fields of `SamplingRule`. None takes a field's own value away."""
        old = self.rule_of(model)
        kept = {name: getattr(old, name) for name in self._own_fields.get(model, ())}
        own = {name: value for name, value in {**kept, **changes}.items() if value is not None}
        inherited = self._at_start if model == SERVER else self._rules[SERVER]
        self._rules[model], self._own_fields[model] = replace(inherited, **own), set(own)
        del self._seen[model]
        if model == SERVER:
            for other in self._rules.keys() - {SERVER}:
                self.change(other, {})
        elif not own:
            del self._rules[model]
