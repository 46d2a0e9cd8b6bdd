import asyncio
import os
from functools import partial

import psutil
import pytest

from npu_serving.backends.interface import Build
from npu_serving.core.device import CPU, Device
from npu_serving.devices import numa
from npu_serving.runtime.worker import SupervisedRunner
from tests.runtime import engine

EIGHT = set(range(8))


@pytest.fixture
def card_on(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "SYSFS", tmp_path)
    monkeypatch.delenv(numa.SWITCH, raising=False)

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    def card(node, cores=None):
        address = f"0000:{0xC1 + node:02x}:00.0"
        write(f"bus/pci/devices/{address}/numa_node", node)
        if cores is not None:
            write(f"devices/system/node/node{node}/cpulist", cores)
        return Device("npu", pci_address=address)

    return card


def test_only_the_nodes_cores_within_our_own_mask_are_taken(card_on):
    assert numa.cores_beside([card_on(1, "2-3,5,7-11")], EIGHT) == {2, 3, 5, 7}


@pytest.mark.parametrize(
    ("node", "cores"),
    [(-1, None), (0, "0-7"), (1, "8-15"), (1, ""), (1, "many")],
    ids=["no node", "one node", "outside the mask", "a node without cores", "nonsense"],
)
def test_a_node_that_narrows_nothing_or_leaves_nothing_gives_no_cores(card_on, node, cores):
    assert numa.cores_beside([card_on(node, cores)], EIGHT) == set()


def test_several_cards_get_all_their_nodes_unless_one_is_unknown(card_on):
    cards = [card_on(0, "0-1"), card_on(2, "4-5")]

    assert numa.cores_beside(cards, EIGHT) == {0, 1, 4, 5}
    assert numa.cores_beside([*cards, Device("npu", pci_address="0000:01:00.0")], EIGHT) == set()
    assert numa.cores_beside([*cards, CPU], EIGHT) == set()
    assert numa.cores_beside([], EIGHT) == set()


def masks_of_a_workers_threads(device, starts):
    async def scenario():
        runner = SupervisedRunner(Build(partial(engine.Negator, starts), True), device, 2, 60)
        await runner.load()
        try:
            threads = psutil.Process(int(starts.read_text().split()[0])).threads()
            return {frozenset(os.sched_getaffinity(thread.id)) for thread in threads}
        finally:
            await runner.stop()

    return asyncio.run(scenario())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
@pytest.mark.parametrize("how", ["pinned", "switched off", "refused"])
def test_every_thread_of_a_worker_is_pinned_if_it_may_be(card_on, tmp_path, monkeypatch, how):
    def refuse(pid, cores):
        raise PermissionError(1, "Operation not permitted")

    ours = frozenset(os.sched_getaffinity(0))
    if how == "switched off":
        monkeypatch.setenv(numa.SWITCH, "off")
    elif how == "refused":
        monkeypatch.setattr(os, "sched_setaffinity", refuse)

    masks = masks_of_a_workers_threads(card_on(1, max(ours)), tmp_path / "starts")

    assert masks == {frozenset([max(ours)]) if how == "pinned" else ours}
    assert os.sched_getaffinity(0) == ours
