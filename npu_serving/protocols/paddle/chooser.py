"""Chooses a model for a Paddle Serving request. It names none, so its tensors decide."""

import re
from functools import lru_cache
from itertools import chain
from urllib.parse import unquote

from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.models.registry import ModelRegistry
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.paddle.envelope import Envelope
from npu_serving.protocols.paddle.forms import form_of
from npu_serving.protocols.paddle.messages import SERVICE
from npu_serving.protocols.paddle.service import GeneralModelService, add_methods
from npu_serving.scheduling.admission import Admission
from npu_serving.transport.routes import Methods, Routes

_NAMED = re.compile(rf"/v2/models/([^/]+)(?:/versions/([^/]+))?/{SERVICE}/inference")
_MOST_REMEMBERED_LETTERS = 4096

_Names = tuple[tuple[str, str], ...]
"""Each sent tensor's name and alias."""


def add_paddle_service(
    routes: Routes, registry: ModelRegistry, admission: Admission, default: str | None = None
) -> None:
    """Adds Paddle Serving's routes, and for each model a route that names it."""

    def methods_at(path: bytes) -> Methods | None:
        if not (match := _NAMED.fullmatch(path.decode(errors="replace"))):
            return None
        named = (unquote(match[1]), match[2] or "")
        service = GeneralModelService(registry, admission, lambda envelope: named)
        return {b"POST": lambda call: service.serve(call, form_of(call))}

    choose = _Chooser(registry, default).choose
    service = GeneralModelService(registry, admission, lambda envelope: (choose(envelope), ""))
    add_methods(routes, service.serve)
    routes.finders.append(methods_at)


class _Chooser:
    def __init__(self, registry: ModelRegistry, default: str | None) -> None:
        self._registry = registry
        self._default = default
        self._fitting = lru_cache(maxsize=256)(self._compute_fitting)

    def choose(self, envelope: Envelope) -> str:
        names = tuple([(tensor.name, tensor.alias) for tensor in envelope.tensors])
        is_short = (
            sum(map(len, chain(envelope.fetch, *names))) + len(names) < _MOST_REMEMBERED_LETTERS
        )
        find_fitting = self._fitting if is_short else self._compute_fitting
        fitting = find_fitting(names, envelope.fetch, self._registry.changes)
        if self._default and (self._default in fitting or not fitting):
            return self._default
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

    def _compute_fitting(self, names: _Names, fetch: tuple[str, ...], as_of: int) -> list[str]:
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
