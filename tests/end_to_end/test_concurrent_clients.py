"""Models that careless batching would mix up give 16 stock clients what each would get alone."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support import real_models
from tests.support.paddle_models import boxes_answer, boxes_model
from tests.support.real_models import client_folder, paddle_reference
from tests.support.server import serving
from tests.support.stock import StockClient

pytestmark = pytest.mark.slow

CLIENTS = 16
TEXT = "百度是一家高科技公司今天天气很好我们一起去北京的公园散步然后回家吃晚饭"


def alone_and_together(server, config, feeds, fetch, mode="brpc"):
    with StockClient(mode, server.port, config) as client:
        alone = client.predict_concurrently(feeds, fetch, clients=1, batch=True)
        together = client.predict_concurrently(feeds, fetch, clients=CLIENTS, batch=True)
        assert None not in alone + together, client.log
    return alone, together


def assert_same(replies, expected, tolerance=0):
    for reply, wanted in zip(replies, expected, strict=True):
        assert reply.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_allclose(reply[name], wanted[name], 0, tolerance, strict=True)


def phrases(number):
    """One to three, of 2 to 12 characters."""
    starts = range(number % 20, number % 20 + 1 + number % 3)
    return [TEXT[start : start + 2 + number % 11] for start in starts]


def test_the_lac_tagger_gives_each_client_its_own_sequences():
    model = real_models.lac_model()
    feeds = [real_models.lac_words(*phrases(number)) for number in range(4 * CLIENTS)]

    with serving("--model", model) as server:
        assert server.status()["models"][0]["backend"] == "paddle"
        alone, together = alone_and_together(server, client_folder(model), feeds, ["crf_decode"])

    assert_same(alone, paddle_reference(model, feeds))
    assert_same(together, alone)
    assert len({reply["crf_decode"].tobytes() for reply in alone}) > CLIENTS


def page(number):
    """One of three sizes, so that some pages can share a batch and others cannot."""
    image = Image.new("RGB", [(160, 96), (128, 128), (192, 64)][number % 3], "white")
    place, font = (4 + number, 4 + number % 24), ImageFont.load_default(20)
    ImageDraw.Draw(image).text(place, f"Page {number}", "black", font)
    return {"x": (np.asarray(image, np.float32) / 127.5 - 1).transpose(2, 0, 1)[np.newaxis].copy()}


def test_the_ocr_detector_gives_each_client_the_map_of_its_own_page():
    model, fetch = real_models.ocr_model("det"), "sigmoid_0.tmp_0"
    feeds = [page(number) for number in range(3 * CLIENTS)]

    with serving("--model", model) as server:
        assert server.status()["models"][0]["unbatched_because"] is None
        alone, together = alone_and_together(server, client_folder(model), feeds, [fetch])

    # At the edges of letters, Paddle's own plain and oneDNN kernels differ by 1.1e-4.
    assert_same(alone, paddle_reference(model, feeds), 3e-4)
    assert_same(together, alone, 1e-5)
    assert all(0.01 < (reply[fetch] > 0.3).mean() < 0.5 for reply in alone)


def test_a_model_whose_rows_are_boxes_gives_each_client_its_own_boxes():
    # 0, 1 or 2 boxes an image, so that many a batch would have as many boxes as images.
    random = np.random.default_rng(0)
    feeds = []
    for number in range(12 * CLIENTS):
        scores = random.uniform(0, 0.4, (1, 5)).astype(np.float32)
        scores[0, random.permutation(5)[: number % 3]] += 0.55
        feeds.append({"scores": scores})
    config = boxes_model() / "serving_server_conf.prototxt"

    with serving("--model", boxes_model()) as server:
        # The stock brpc client raises on an output with no rows.
        alone, together = alone_and_together(server, config, feeds, ["boxes"], "http_proto")

    assert_same(alone, [{"boxes": boxes_answer(feed["scores"])} for feed in feeds])
    assert_same(together, alone)
