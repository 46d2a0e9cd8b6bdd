"""Paddle Serving's GeneralDetectionOp: an image in, and a recogniser's output for each line."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from npu_serving import readers
from npu_serving.core.errors import Cause, ServingError, invalid, one_line
from npu_serving.core.request import Outcome, Request, Servable
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN, STRING, Array, Tensors
from npu_serving.scheduling.traffic import traffic_of
from npu_serving.transport.connection import for_caller

_USUAL_LINE_HEIGHT = 32
_MOST_PAGES = 256
_BLANK_LINE = np.full((8, 8, 3), 255, np.uint8)


class OcrChain:
    def __init__(self, detector: Servable, recogniser: Servable) -> None:
        try:
            self._page = readers.load("page")
        except ImportError as error:
            raise ServingError(Cause.BAD_SETUP, f"cannot serve OCR: {error}") from None
        self.name = f"{detector.name}+{recogniser.name}"
        self._traffic = traffic_of(self.name)
        self._detector = detector
        self._recogniser = recogniser
        self._threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "ocr")
        self._reading: set[asyncio.Task[None]] = set()

    @cached_property
    def signature(self) -> Signature:
        for model in (self._detector, self._recogniser):
            if [len(each.shape or ()) for each in model.signature.inputs] != [4]:
                message = f"for OCR, model {model.name!r} must take one batch of images"
                raise ServingError(Cause.BAD_SETUP, message)
        [pixels] = self._detector.signature.inputs
        image = TensorSpec(pixels.name, STRING, (1,), alias=pixels.alias)
        return Signature((image,), self._recogniser.signature.outputs)

    def submit(self, request: Request) -> None:
        self._traffic.follow(request)
        if len(self._reading) >= _MOST_PAGES:
            message = f"{_MOST_PAGES} pages are already being read; try again later"
            request.finish(ServingError(Cause.OVERLOADED, message))
            return
        task = asyncio.create_task(self._answer(request))
        self._reading.add(task)
        task.add_done_callback(self._reading.discard)

    async def _answer(self, request: Request) -> None:
        try:
            outcome: Outcome = await self._read(request)
        except Exception as error:
            outcome = for_caller(error)
        request.finish(outcome)

    async def _read(self, request: Request) -> Tensors:
        [encoded] = request.inputs.values()
        image, pixels = await self._in_thread(self._decode, encoded.item())
        probabilities = next(iter((await _run(self._detector, request, pixels)).values()))
        batches, places = await self._in_thread(self._lines, probabilities, image)
        outputs = [await _run(self._recogniser, request, batch) for batch in batches]
        joined: Tensors = await self._in_thread(_joined, outputs, places)
        return joined

    async def _in_thread(self, work: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def _decode(self, encoded: bytes) -> tuple[Array, Array]:
        try:
            image = readers.Base64ToImage()(encoded)
        except ValueError as error:
            name = self.signature.inputs[0].public_name
            raise invalid(f"input {name!r}: {one_line(error)}") from None
        return image, self._page.detector_input(image)

    def _lines(self, probabilities: Array, image: Array) -> Any:
        # The stock client raises on an output with no rows, so an empty page has one blank line.
        lines = self._page.cut_out(image, self._page.find_boxes(probabilities, image))
        height = (self._recogniser.signature.inputs[0].shape or ())[2]
        return self._page.recogniser_inputs(
            lines or [_BLANK_LINE], _USUAL_LINE_HEIGHT if height == OPEN else height
        )


async def _run(model: Servable, request: Request, pixels: Array) -> Tensors:
    answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    [spec] = model.signature.inputs
    inputs = {spec.name: np.ascontiguousarray(pixels, spec.dtype)}
    model.submit(
        request.derive(inputs, lambda got: None if answer.done() else answer.set_result(got))
    )
    if isinstance(outcome := await answer, ServingError):
        raise outcome
    return outcome


def _joined(batches: list[Tensors], places: list[int]) -> Tensors:
    """Each output as [lines, steps, classes]. A short line ends in blanks, which are class 0."""
    joined = {}
    for name in batches[0]:
        rows = [row for batch in batches for row in batch[name]]
        joined[name] = whole = np.zeros(
            (len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype
        )
        whole[..., 0] = 1
        for line, place in zip(whole, places, strict=True):
            line[: len(rows[place])] = rows[place]
    return joined
