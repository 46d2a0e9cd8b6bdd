"""The two commands of Paddle Serving's Ascend guide, on real weights, for the stock client."""

import functools
from contextlib import contextmanager

import numpy as np
import pytest

from examples.bert.client import encode
from examples.resnet50.client import preprocess, sample_photograph
from tests.support.audits import assert_audited_with_no_alarm
from tests.support.emulator import Emulator
from tests.support.real_models import bert_model, client_folder, paddle_reference, resnet_model
from tests.support.server import serving
from tests.support.stock import StockClient

pytestmark = pytest.mark.slow

BERT_FLAGS = ("--thread", 6, "--use_ascend_cl")
RESNET_FLAGS = ("--thread", 6, "--use_ascend_cl", "--use_lite")
CARDS = ("910:4", "310:0")
ESPRESSO = 967
SENTENCES = ["A man is playing a guitar.", "Rates rose. " * 60, "Hello"]


@functools.cache
def bert_case():
    feed = encode(SENTENCES, client_folder(bert_model()))
    return feed, paddle_reference(bert_model(), [feed])[0]


@functools.cache
def resnet_case():
    coffee = preprocess(sample_photograph())
    # The cup upside down, and in other colours: scores that are less one-sided than the first's.
    feed = {"image": np.stack([coffee, coffee[:, ::-1], coffee[::-1]])}
    return feed, paddle_reference(resnet_model(), [feed])[0]


def ask(server, model, feed, fetch):
    """The first row as the guide's scripts send it, then all three rows as one batch."""
    with StockClient("brpc", server.port, client_folder(model)) as client:
        first = client.predict({name: rows[0] for name, rows in feed.items()}, fetch)
        batch = client.predict(feed, fetch, batch=True)
        assert first and batch, client.log
    return {name: np.concatenate([first[name], batch[name]]) for name in fetch}


def as_asked(rows):
    return np.concatenate([rows[:1], rows])


def least_cosine(ours, theirs):
    assert ours.shape == theirs.shape
    ours, theirs = ours.astype(float), theirs.astype(float)
    lengths = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    return ((ours * theirs).sum(axis=-1) / lengths).min()


@contextmanager
def on_a_card(cards, folder, model, flags):
    emulator = Emulator(folder, cards)
    with serving("--model", model, *flags, prefix=emulator.prefix) as server:
        (status,) = server.status()["models"]
        assert status["name"] == model.name
        assert (status["backend"], status["fallback"]) == ("ascend", None)
        assert status["devices"] == [f"npu:{emulator.cards[0]}"]
        assert status["unbatched_because"] is None
        rows_at_start = emulator.rows()
        yield server
        assert_audited_with_no_alarm(server)
        assert emulator.rows() - rows_at_start >= 4
    assert emulator.report() == []
    assert emulator.memory_used() == 0


@contextmanager
def with_no_card(model, flags):
    with serving("--model", model, *flags) as server:
        (status,) = server.status()["models"]
        if status["devices"] != ["cpu"]:
            pytest.skip(f"this host has a device of its own: {status['devices']}")
        assert status["backend"] == "onnxruntime"
        assert "Ascend" in status["fallback"]
        warnings = [line for line in server.log.splitlines() if status["fallback"] in line]
        assert len(warnings) == 1
        assert "warning" in warnings[0].lower()
        assert status["unbatched_because"] is None
        yield server
        assert_audited_with_no_alarm(server)


@pytest.mark.parametrize("cards", CARDS)
def test_bert_on_an_emulated_card_agrees_with_paddle_for_every_token(cards, tmp_path):
    feed, expected = bert_case()

    with on_a_card(cards, tmp_path, bert_model(), BERT_FLAGS) as server:
        reply = ask(server, bert_model(), feed, list(expected))

    for name in ("pooled_output", "sequence_output"):
        assert least_cosine(reply[name], as_asked(expected[name])) > 0.999


def test_bert_with_no_card_warns_and_agrees_with_paddle_on_the_cpu():
    feed, expected = bert_case()

    with with_no_card(bert_model(), BERT_FLAGS) as server:
        reply = ask(server, bert_model(), feed, list(expected))

    for name in ("pooled_output", "sequence_output"):
        np.testing.assert_allclose(reply[name], as_asked(expected[name]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("cards", CARDS)
def test_resnet_on_an_emulated_card_agrees_with_paddle_and_sees_espresso(cards, tmp_path):
    feed, expected = resnet_case()

    with on_a_card(cards, tmp_path, resnet_model(), RESNET_FLAGS) as server:
        score = ask(server, resnet_model(), feed, ["score"])["score"]

    assert least_cosine(score, as_asked(expected["score"])) > 0.999
    assert score.argmax(axis=1).tolist() == as_asked(expected["score"]).argmax(axis=1).tolist()
    assert score[0].argmax() == ESPRESSO


def test_resnet_with_no_card_warns_agrees_with_paddle_on_the_cpu_and_sees_espresso():
    feed, expected = resnet_case()

    with with_no_card(resnet_model(), RESNET_FLAGS) as server:
        score = ask(server, resnet_model(), feed, ["score"])["score"]

    np.testing.assert_allclose(score, as_asked(expected["score"]), rtol=0, atol=1e-4)
    assert score[0].argmax() == ESPRESSO
