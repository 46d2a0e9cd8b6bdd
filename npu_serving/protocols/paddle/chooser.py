"""Paddle Serving's service over many models. Its requests name none, so their tensors choose."""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from urllib.parse import unquote

from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.models.registry import ModelRegistry
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.paddle.envelope import Envelope
from npu_serving.protocols.paddle.forms import form_of
from npu_serving.protocols.paddle.messages import SERVICE
from npu_serving.protocols.paddle.service import (
    ChosenModel,
    GeneralModelService,
    add_methods,
)
from npu_serving.scheduling.admission import Admission
from npu_serving.transport.routes import Methods, Routes

_NAMED = re.compile(rf"/v2/models/([^/]+)(?:/versions/([^/]+))?/{SERVICE}/inference")
_MOST_REMEMBERED_LETTERS = 4096

_Names = tuple[tuple[str, str], ...]
"""Each sent tensor's name and alias."""


class Chooser(GeneralModelService):
    def __init__(
        self,
        registry: ModelRegistry,
        admission: Admission,
        usual: str | None,
        named: tuple[str, str] | None = None,
    ) -> None:
        super().__init__(admission)
        self._registry = registry
        self._usual = usual
        self._named = named
        self._fitting = lru_cache(maxsize=256)(self._work_out_fitting)

    def add_to(self, routes: Routes) -> None:
        add_methods(routes, self.serve)
        routes.finders.append(self._methods_at)

    def find(self, envelope: Envelope) -> ChosenModel:
        return ChosenModel(self._registry.find(*self._name_and_version(envelope)))

    def _open(
        self,
        envelope: Envelope,
        use: Callable[[ChosenModel], None],
        fail: Callable[[ServingError], None],
    ) -> None:
        name, version = self._name_and_version(envelope)
        self._registry.open(name, version, lambda served: use(ChosenModel(served)), fail)

    def _name_and_version(self, envelope: Envelope) -> tuple[str, str]:
        return self._named or (self._choose(envelope), "")

    def _methods_at(self, path: bytes) -> Methods | None:
        if not (match := _NAMED.fullmatch(path.decode(errors="replace"))):
            return None
        one = Chooser(self._registry, self._admission, None, (unquote(match[1]), match[2] or ""))
        return {b"POST": lambda call: one.serve(call, form_of(call))}

    def _choose(self, envelope: Envelope) -> str:
        names = tuple([(tensor.name, tensor.alias) for tensor in envelope.tensors])
        is_short = (
            sum(map(len, chain(envelope.fetch, *names))) + len(names) < _MOST_REMEMBERED_LETTERS
        )
        find_fitting = self._fitting if is_short else self._work_out_fitting
        fitting = find_fitting(names, envelope.fetch, self._registry.changes)
        if self._usual and (self._usual in fitting or not fitting):
            return self._usual
        if len(fitting) == 1:
            return fitting[0]
        known = {row.name for row in self._registry.index()}
        if len(known) == 1:  # Its own checks will say what is wrong.
            return known.pop()
        sent = quoted([tensor.alias or tensor.name for tensor in envelope.tensors])
        advice = f"name one with --default_model, or post to /v2/models/NAME/{SERVICE}/inference"
        if fitting:
            raise invalid(f"the models {fitting} all take {sent}; {advice}")
        message = f"no loaded model takes {sent} and gives {quoted(list(envelope.fetch))}; {advice}"
        raise ServingError(
            Cause.INVALID_INPUT if self._registry.served() else Cause.UNAVAILABLE, message
        )

    def _work_out_fitting(self, names: _Names, fetch: tuple[str, ...], as_of: int) -> list[str]:
        latest = {each.name: each for each in self._registry.served()}
        return [name for name, each in latest.items() if _takes(each, names, fetch)]


def _takes(served: ServedModel, names: _Names, fetch: tuple[str, ...]) -> bool:
    inputs, outputs = served.signature.inputs, served.signature.outputs
    takes, gives = (
        {n for spec in specs for n in (spec.name, spec.public_name)} for specs in (inputs, outputs)
    )
    needed = sum(not spec.optional for spec in inputs)
    return (
        needed <= len(names) <= len(inputs)
        and gives.issuperset(fetch)
        and all(takes.intersection(pair) or not any(pair) for pair in names)
    )
