"""Learning a route's stencils, and gathering the calls of one turn of the loop that fit each."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from npu_serving.core.errors import ServingError
from npu_serving.core.pieces import LONG_BYTES
from npu_serving.core.tensors import Tensors
from npu_serving.fast_path.codec import Codec, FastCall
from npu_serving.fast_path.group_run import GroupRun
from npu_serving.fast_path.request_template import RequestTemplate, cut_stencil
from npu_serving.fast_path.response_template import ResponseTemplateCache
from npu_serving.models.served_model import ServedModel
from npu_serving.scheduling.admission import Admission
from npu_serving.transport.connection import for_caller

_LARGEST_BODY = 64 << 10
_MOST_LANES = 8
_MISSES_BETWEEN_LESSONS = 1024


class FastPath:
    """The lanes of one route, for calls whose meaning lies wholly in their bodies."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._lanes: list[_TemplateGroup] = []
        self._misses = 0
        self._is_departure_due = False

    def take(self, call: FastCall) -> bool:
        # Even for a miss: the lanes must leave before its batch does, to be able to join it.
        if self._lanes and not self._is_departure_due:
            self._is_departure_due = True
            asyncio.get_running_loop().call_soon(self._depart_all)
        for lane in self._lanes if len(call.body) <= LONG_BYTES else ():
            if match := lane.stencil.match(call.body):
                lane.calls.append(call)
                lane.fillings.append(match.groups())
                return True
        return False

    def is_due_a_lesson(self, body: bytes | memoryview) -> bool:
        """Ever more seldom: where requests never repeat, a stencil is wasted work."""
        if len(body) > _LARGEST_BODY:
            return False
        self._misses = misses = self._misses + 1
        return misses > 1 and not (misses & (misses - 1) and misses % _MISSES_BETWEEN_LESSONS)

    def learn(self, body: bytes, inputs: Tensors, guide: Codec) -> None:
        """From a request that passed the protocol's checks.

        It counts from the next turn, so that the requests read with this one stay in its batch.
        """
        asyncio.get_running_loop().call_soon(self._open_lane, body, inputs, guide)

    def _open_lane(self, body: bytes, inputs: Tensors, guide: Codec) -> None:
        model = _model_of(guide)
        if not model or not model.batching_queue(inputs, guide.options):
            return
        is_new = not any(lane.stencil.match(body) for lane in self._lanes)
        if is_new and (stencil := cut_stencil(body, inputs, guide.decode)):
            self._depart_all()  # The oldest lane may be about to go.
            self._lanes = [
                _TemplateGroup(stencil, guide, ResponseTemplateCache(), [], []),
                *self._lanes,
            ][:_MOST_LANES]

    def _depart_all(self) -> None:
        self._is_departure_due = False
        for lane in [each for each in self._lanes if each.calls]:
            self._depart(lane)

    def _depart(self, lane: "_TemplateGroup") -> None:
        calls, fillings, lane.calls, lane.fillings = lane.calls, lane.fillings, [], []
        model, stacked = _model_of(lane.guide), lane.stencil.read(fillings)
        if model and stacked and self._admission.is_open:
            if GroupRun(lane.guide, lane.foundry, model, self._admission, calls, stacked).start():
                return
            model = None
        if not model:
            self._lanes, self._misses = [each for each in self._lanes if each is not lane], 0
        for call in calls:
            try:
                lane.guide.take_the_long_way(call)
            except Exception as error:
                lane.guide.fail(call, for_caller(error))


@dataclass(slots=True)
class _TemplateGroup:
    stencil: RequestTemplate
    guide: Codec
    foundry: ResponseTemplateCache
    calls: list[FastCall]
    fillings: list[Sequence[bytes]]


def _model_of(guide: Codec) -> ServedModel | None:
    try:
        return guide.find_model()
    except ServingError:
        return None
