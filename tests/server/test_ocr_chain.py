import asyncio
import base64
import math

import cv2
import numpy as np
import pytest

from npu_serving.core.errors import Cause
from npu_serving.core.request import InternalCaller, Request
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.server import ocr_chain

PAGE = base64.b64encode(cv2.imencode(".png", np.full((64, 64, 3), 255, np.uint8))[1])


class Model:
    """Answers every batch of images with zeros."""

    def __init__(self, name, shape):
        self.name, self._shape = name, shape
        images = TensorSpec("x", np.dtype("float32"), (OPEN, 3, OPEN, OPEN))
        self.signature = Signature((images,), (TensorSpec("y", images.dtype, shape),))

    def submit(self, request):
        request.finish({"y": np.zeros(self._shape, "float32")})


async def read(chain, pages):
    answers = [asyncio.get_running_loop().create_future() for _ in pages]
    for page, answer in zip(pages, answers, strict=True):
        inputs = {chain.signature.inputs[0].name: np.array([page], object)}
        chain.submit(Request(inputs, InternalCaller(), answer.set_result, math.inf))
    return await asyncio.wait_for(asyncio.gather(*answers), 60)


@pytest.mark.parametrize("decoded_at_once", [1, 256])
def test_max_queue_size_bounds_the_pages_and_each_end_frees_a_place(decoded_at_once, monkeypatch):
    monkeypatch.setattr(ocr_chain, "_MAX_DECODED_PAGES", decoded_at_once)
    models = [Model("detector", (1, 1, 64, 64)), Model("recogniser", (1, 5, 7))]
    chain = ocr_chain.OcrChain(models, max_queue_size=2)

    for _ in range(2):
        bad, good, refused = asyncio.run(read(chain, [b"AAAA", PAGE, PAGE]))

        assert bad.cause is Cause.INVALID_INPUT and good["y"].shape == (1, 5, 7)
        assert refused.cause is Cause.OVERLOADED and "--max_queue_size" in refused.message
