"""Discovery and selection on an emulated host, through AscendCL, DCMI and npu-smi."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.emulator import Emulator

PRELUDE = """
import json, os, sys
from npu_serving.core.errors import ServingError
from npu_serving.devices import discovery, placement, sources
"""
CHOOSE = f"""{PRELUDE}
try:
    chosen = placement.choose_cards(*json.loads(sys.argv[1]))
    print(json.dumps([[d.id, d.runtime_id, d.chip] for d in chosen]), flush=True)
except ServingError as error:
    print(json.dumps([error.cause.name, error.message]), flush=True)
sys.stdin.read()
"""
LIST = f"""{PRELUDE}
sources.MONITOR_SECONDS = float(sys.argv[1])
found = discovery.survey()
print(json.dumps([[card.as_json() for card in found.cards], found.problem]))
"""


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda cards, **parts: Emulator(tmp_path / "host", cards, **parts)


def ask(emulator, script, argument, **variables):
    assignments = (f"{name}={value}" for name, value in variables.items())
    done = emulator.run("env", *assignments, sys.executable, "-c", script, argument, input="")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def choose(emulator, *arguments, **variables):
    return ask(emulator, CHOOSE, json.dumps(arguments), **variables)


@pytest.mark.parametrize("parts", [{}, {"dcmi": False}, {"npu_smi": False}], ids=str)
def test_either_monitor_is_enough_for_every_reading(host, parts):
    emulator = host("910B3:4,5", **parts)
    emulator.set_health(5, "Warning")
    emulator.take_memory(5, 1000)

    (four, five), problem = ask(emulator, LIST, 10)

    assert [(c["id"], c["name"], c["health"]) for c in (four, five)] == [
        (4, "910B3", "OK"),
        (5, "910B3", "Warning"),
    ]
    assert five["memory_used_mb"] - four["memory_used_mb"] == 1000
    assert problem is None


@pytest.mark.parametrize("parts", [{"dcmi": False}, {"npu_smi": False}], ids=str)
@pytest.mark.parametrize(("cards", "address"), [("310P:9", "0000:8a:00.0"), ("310B:0", None)])
def test_either_monitor_gives_a_chosen_card_its_pci_address(host, parts, cards, address):
    script = f"{PRELUDE}print(json.dumps(placement.choose_cards(None)[0].pci_address))"

    assert ask(host(cards, **parts), script, "") == address


def test_cards_stay_usable_while_both_monitors_hang(host):
    emulator = host("910:4,5")
    emulator.hang_monitors()

    cards, problem = ask(emulator, LIST, 0.5)

    assert [(card["name"], card["health"]) for card in cards] == [("910A", None)] * 2
    assert problem is None


def test_chips_that_share_a_board_are_cards_of_their_own(host):
    cards, _ = ask(host("310:0,1,2,3"), LIST, 10)

    assert [(card["id"], card["chip"]) for card in cards] == [(0, 0), (1, 1), (2, 2), (3, 3)]
    assert len({card["card"] for card in cards}) == 1


def test_card_4_of_cards_0_1_3_and_4_is_davinci4(host):
    emulator = host("910:0,1,3,4")
    open_it = f"""{PRELUDE}
from npu_serving.cann.acl import Acl
(device,) = placement.choose_cards("4")
acl = Acl()
acl.init()
acl.aclrtSetDevice(device.runtime_id)
print(os.getpid(), flush=True)
sys.stdin.read()
acl.aclrtResetDevice(device.runtime_id)
acl.aclFinalize()
"""
    with start(emulator, open_it) as process:
        pid = int(process.stdout.readline())
        assert {card: emulator.pids(card) for card in (0, 1, 3, 4)} == {
            0: [],
            1: [],
            3: [],
            4: [pid],
        }


def test_a_physical_number_in_the_runtimes_variable_is_explained(host):
    cause, message = choose(host("910:4,5"), None, ASCEND_RT_VISIBLE_DEVICES=4)

    assert cause == "UNAVAILABLE"
    assert "takes logical numbers" in message
    assert "0 (/dev/davinci4), 1 (/dev/davinci5)" in message


@pytest.mark.parametrize("parts", [{}, {"dcmi": False, "npu_smi": False}], ids=["-8020", "507008"])
def test_a_held_card_is_not_reported_as_no_card(host, parts):
    emulator = host("910:4", **parts)
    emulator.occupy()

    cause, message = choose(emulator, "4")

    assert cause == "UNAVAILABLE"
    assert "another container probably holds this card" in message
    assert "no card" not in message


def test_a_missing_card_is_a_mistake_that_lists_those_that_exist(host):
    cause, message = choose(host("910:4,5,6,7"), "2")

    assert cause == "BAD_SETUP"
    assert message.endswith("the cards that exist are 4, 5, 6, 7")


def test_both_variables_narrow_the_choice_in_their_own_numbers(host):
    emulator = host("310P:4,5,6,7")

    by_runtime = choose(emulator, "all", ASCEND_RT_VISIBLE_DEVICES="1,3")
    by_mount = choose(emulator, "all", ASCEND_VISIBLE_DEVICES="6-7")

    assert by_runtime == [[5, 0, "Ascend310P3"], [7, 1, "Ascend310P3"]]
    assert by_mount == [[6, 2, "Ascend310P3"], [7, 3, "Ascend310P3"]]


def test_auto_passes_over_the_full_card_and_the_unwell_one(host):
    emulator = host("910:4,5,6")
    emulator.take_memory(4, 20000)
    emulator.set_health(5, "Alarm")
    emulator.take_memory(6, 100)

    assert choose(emulator, None) == [[6, 2, "Ascend910A"]]


def test_processes_that_start_together_take_different_cards(host):
    emulator = host("910:4,5,6")
    with ExitStack() as running:
        processes = [running.enter_context(start(emulator, CHOOSE, "[null]")) for _ in range(3)]
        chosen = [json.loads(process.stdout.readline())[0][0] for process in processes]

    assert sorted(chosen) == [4, 5, 6]


def test_a_card_that_is_claimed_on_one_emulated_host_is_free_on_another(tmp_path):
    first, second = (Emulator(tmp_path / name, "910:4,5") for name in ("first", "second"))

    with start(first, CHOOSE, "[null]") as holder:
        held = json.loads(holder.stdout.readline())

        assert choose(second, None) == held != choose(first, None)


def start(emulator, script, *arguments):
    command = [*emulator.prefix, sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
