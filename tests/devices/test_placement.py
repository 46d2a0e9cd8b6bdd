import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from npu_serving.core.device import Device
from npu_serving.core.errors import Cause, ServingError
from npu_serving.devices import claims
from npu_serving.devices.card import Card
from npu_serving.devices.discovery import Survey
from npu_serving.devices.placement import choose_from, parse_npu_ids


@pytest.fixture(autouse=True)
def private_claims(monkeypatch):
    """Servers that run beside the tests must not take their slots."""
    monkeypatch.setattr(claims, "_PREFIX", f"\0{uuid.uuid4()}/")


def host(*free_and_health, problem=None):
    """Cards from davinci4 up."""
    cards = [
        Card(4 + n, n, 0, "910A", health, 32000 - free, 32000, 0, n, n, "Ascend910A")
        for n, (free, health) in enumerate(free_and_health)
    ]
    return Survey(cards, {}, problem)


ALIKE = host(*[(30000, "OK")] * 4)


def ids(devices):
    return [device.id for device in devices]


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("4,6", (4, 6)),
        ("4-7", (4, 5, 6, 7)),
        (" 7, 0-1 ,7", (7, 0, 1)),
        ("0", (0,)),
        ("ALL", "all"),
        ("auto", "auto"),
    ],
)
def test_cards_are_named_by_list_range_or_word(text, parsed):
    assert parse_npu_ids(text) == parsed


@pytest.mark.parametrize("text", ["", "4,", "-1", "7-4", "4 5", "all,4", "0-999999999", "²"])
def test_anything_else_is_a_mistake_that_shows_the_forms(text):
    with pytest.raises(ServingError, match="4,6 or 4-7") as raised:
        parse_npu_ids(text)
    assert raised.value.cause is Cause.BAD_SETUP


def test_npu_ids_are_physical_and_gpu_ids_are_the_runtimes():
    assert choose_from(ALIKE, (5,)) == [Device("npu", 5, 1, "Ascend910A")]
    assert ids(choose_from(ALIKE, None, [3, 0])) == [7, 4]
    assert ids(choose_from(ALIKE, (5,), [3])) == [5]


def test_a_missing_card_is_a_mistake_even_while_the_others_cannot_be_used():
    held = host((1, "OK"), (1, "OK"), problem="held")

    with pytest.raises(ServingError, match=r"davinci2 does not exist.* 4, 5$") as missing:
        choose_from(held, (2,))
    with pytest.raises(ServingError, match="held") as present:
        choose_from(held, (4,))

    assert (missing.value.cause, present.value.cause) == (Cause.BAD_SETUP, Cause.UNAVAILABLE)


def test_a_missing_card_is_a_mistake_even_while_the_others_are_hidden():
    hidden = Survey([], dict.fromkeys(ALIKE.cards, "filtered"), "every card is hidden")

    with pytest.raises(ServingError, match=r"davinci2 does not exist.* 4, 5, 6, 7$") as missing:
        choose_from(hidden, (2,))
    with pytest.raises(ServingError, match="every card is hidden") as present:
        choose_from(hidden, (4,))

    assert (missing.value.cause, present.value.cause) == (Cause.BAD_SETUP, Cause.UNAVAILABLE)


def test_a_physical_number_given_to_gpu_ids_shows_both_numberings():
    with pytest.raises(ServingError, match=r"1 \(/dev/davinci5\).*--npu_ids") as raised:
        choose_from(ALIKE, None, [5])
    assert raised.value.cause is Cause.BAD_SETUP


def test_auto_is_the_healthy_card_with_the_most_free_memory():
    cards = host((100, "OK"), (31000, "Warning"), (9000, "OK"), (32000, "Critical"))

    assert ids(choose_from(cards, "auto")) == [6]


def test_a_lone_card_in_alarm_is_used_with_a_warning(caplog):
    assert ids(choose_from(host((9000, "Alarm")), None)) == [4]
    assert "npu:4 is Alarm" in caplog.text


def test_a_critical_card_is_used_only_when_named():
    cards = host((1, "OK"), (1, "Critical"), (1, "Alarm"))

    assert ids(choose_from(cards, "all")) == [4, 6]
    assert ids(choose_from(cards, (5,))) == [5]
    with pytest.raises(ServingError, match="Critical") as raised:
        choose_from(host((1, "Critical")), "auto")
    assert raised.value.cause is Cause.UNAVAILABLE


def test_models_that_start_together_spread_evenly():
    with ThreadPoolExecutor(8) as pool:
        chosen = list(pool.map(lambda _: choose_from(ALIKE, "auto")[0], range(8)))

    assert sorted(ids(chosen)) == [4, 4, 5, 5, 6, 6, 7, 7]


def test_auto_avoids_a_named_card_but_shares_it_before_taking_a_full_one():
    named = choose_from(ALIKE, (4,))

    assert ids(choose_from(ALIKE, "auto")) == [5]
    assert choose_from(host((30000, "OK"), (500, "OK")), "auto") == named


def test_reloads_leave_no_claim_behind():
    open_files = len(os.listdir("/proc/self/fd"))  # noqa: PTH208

    assert {choose_from(ALIKE, "auto")[0].id for _ in range(30)} == {4}
    assert len(os.listdir("/proc/self/fd")) <= open_files  # noqa: PTH208


def test_a_claim_holds_across_processes_and_dies_with_its_own():
    script = (
        f"from npu_serving.devices import claims; claims._PREFIX = {claims._PREFIX!r}\n"
        "held = claims.try_claim('davinci4/1'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as other:
        other.stdout.readline()
        assert ids(choose_from(ALIKE, "auto")) == [5]
        other.kill()

    assert ids(choose_from(ALIKE, "auto")) == [4]
