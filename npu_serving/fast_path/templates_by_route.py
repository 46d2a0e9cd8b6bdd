"""Learns a route's request templates, and gathers the calls that fit each in one loop turn."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from npu_serving.core.errors import ServingError
from npu_serving.core.pieces import LONG_BYTES
from npu_serving.core.tensors import Tensors
from npu_serving.fast_path.codec import Codec, FastCall
from npu_serving.fast_path.group_run import GroupRun
from npu_serving.fast_path.request_template import RequestTemplate, make_template
from npu_serving.fast_path.response_template import ResponseTemplateCache
from npu_serving.models.served_model import ServedModel
from npu_serving.scheduling.admission import Admission
from npu_serving.tracing.tracer import TRACING, Tracer
from npu_serving.transport.connection import for_caller

_LARGEST_BODY = 64 << 10
_MOST_TEMPLATES = 8
_MISSES_BETWEEN_TRIES = 1024


class FastPath:
    """Holds the templates of one route, for calls whose meaning lies wholly in their bodies."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._groups: list[_TemplateGroup] = []
        self._misses = 0
        self._is_submit_due = False

    def take(self, call: FastCall) -> bool:
        # Even for a miss: the groups must be submitted before its batch starts, to join it.
        if self._groups and not self._is_submit_due:
            self._is_submit_due = True
            asyncio.get_running_loop().call_soon(self._submit_all)
        for group in self._groups if len(call.body) <= LONG_BYTES else ():
            if match := group.template.match(call.body):
                group.calls.append(call)
                group.hole_values.append(match.groups())
                return True
        return False

    def should_learn(self, body: bytes | memoryview) -> bool:
        """Says yes less and less often: where requests never repeat, a template is wasted work."""
        if len(body) > _LARGEST_BODY:
            return False
        self._misses = misses = self._misses + 1
        return misses > 1 and not (misses & (misses - 1) and misses % _MISSES_BETWEEN_TRIES)

    def learn(self, body: bytes, inputs: Tensors, codec: Codec) -> None:
        """Makes a template from a request that passed the protocol's checks.

        It counts from the next turn, so that the requests read with this one stay in its batch.
        """
        asyncio.get_running_loop().call_soon(self._add_template, body, inputs, codec)

    def _add_template(self, body: bytes, inputs: Tensors, codec: Codec) -> None:
        model = _model_of(codec)
        if not model or not model.batching_queue(inputs, codec.options):
            return
        is_new = not any(group.template.match(body) for group in self._groups)
        if is_new and (template := make_template(body, inputs, codec.decode)):
            self._submit_all()  # The oldest template may be about to go.
            self._groups = [_TemplateGroup(template, codec), *self._groups][:_MOST_TEMPLATES]

    def _submit_all(self) -> None:
        self._is_submit_due = False
        for group in [each for each in self._groups if each.calls]:
            self._submit(group)

    def _submit(self, group: "_TemplateGroup") -> None:
        if TRACING.tracer:
            _set_traced_apart(group, TRACING.tracer)
            if not group.calls:
                return
        calls, hole_values, group.calls, group.hole_values = group.calls, group.hole_values, [], []
        model, stacked = _model_of(group.codec), group.template.read(hole_values)
        if model and stacked and self._admission.is_open:
            run = GroupRun(group.codec, group.responses, model, self._admission, calls, stacked)
            if run.start():
                return
            model = None
        if not model:
            self._groups, self._misses = [each for each in self._groups if each is not group], 0
        for call in calls:
            _take_usual_path(group.codec, call)


@dataclass(slots=True)
class _TemplateGroup:
    template: RequestTemplate
    codec: Codec
    responses: ResponseTemplateCache = field(default_factory=ResponseTemplateCache)
    calls: list[FastCall] = field(default_factory=list)
    hole_values: list[Sequence[bytes]] = field(default_factory=list)


def _take_usual_path(codec: Codec, call: FastCall) -> None:
    try:
        codec.take_usual_path(call)
    except Exception as error:
        codec.fail(call, for_caller(error))


def _set_traced_apart(group: _TemplateGroup, tracer: Tracer) -> None:
    """A group is one request, which could have only one trace. The other calls stay in it."""
    if not (model := _model_of(group.codec)):
        return
    calls, hole_values, group.calls, group.hole_values = group.calls, group.hole_values, [], []
    for call, values in zip(calls, hole_values, strict=True):
        if tracer.span_of(call, model.name):
            _take_usual_path(group.codec, call)
        else:
            group.calls.append(call)
            group.hole_values.append(values)


def _model_of(codec: Codec) -> ServedModel | None:
    try:
        return codec.find_model()
    except ServingError:
        return None
