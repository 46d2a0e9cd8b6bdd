"""A repository's manager, in the test's own process, on a host and with models that misbehave."""

import asyncio
import errno
import math
import os
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from npu_serving.core.errors import Cause, NoRoom
from npu_serving.core.request import Request
from npu_serving.repository import polling
from npu_serving.repository.manager import RepositoryManager
from npu_serving.repository.options import RepositoryOptions
from npu_serving.runtime.threads import ThreadRunner
from tests.support.triton import Repository, row, x_to_y

ON_CPU = "instance_group { kind: KIND_CPU }"


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


@asynccontextmanager
async def polled(repository):
    manager = RepositoryManager(
        RepositoryOptions((repository.root,), model_control_mode="poll", repository_poll_secs=0.02)
    )
    manager.tasks.start(polling.poll(manager))
    try:
        yield manager
    finally:
        await manager.close()


async def until(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up
        await asyncio.sleep(0.005)


def failure_of(manager, name):
    return name in manager.states and manager.states[name].failure


def test_a_load_that_met_a_full_disk_is_tried_again_and_a_broken_one_is_not(
    repository, tmp_path, caplog
):
    (scratch := tmp_path / "scratch").symlink_to("/dev/full")
    writing = f"""
        def initialize(self, arguments):
            with open("{scratch}", "w") as file:
                file.write("ready")

        def execute(self, requests):
            pass
    """
    repository.python("m", writing, x_to_y() + ON_CPU)
    repository.add("broken", "no such field: 1")

    async def scenario():
        async with polled(repository) as manager:
            await until(lambda: failure_of(manager, "m"))
            assert "No space left" in failure_of(manager, "m").message
            scratch.unlink()
            await until(lambda: manager.registry.is_model_ready("m"))

    asyncio.run(scenario())

    assert caplog.text.count("failed to load 'broken'") == 1


def test_a_load_that_found_its_device_full_is_tried_again(repository, monkeypatch):
    async def without_room(runner):
        raise NoRoom(Cause.UNAVAILABLE, "it does not fit")

    async def scenario():
        async with polled(repository) as manager:
            monkeypatch.setattr(ThreadRunner, "load", without_room)
            await until(lambda: failure_of(manager, "m"))
            monkeypatch.undo()
            await until(lambda: manager.registry.is_model_ready("m"))

    repository.scale("m", config=ON_CPU)
    asyncio.run(scenario())


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES], ids=errno.errorcode.get)
def test_a_model_whose_folder_cannot_be_read_serves_on_and_others_are_still_followed(
    repository, monkeypatch, caplog, number
):
    def failing(path, scandir=os.scandir):
        if str(path) == str(repository.root / "m"):
            raise OSError(number, os.strerror(number), str(path))
        return scandir(path)

    async def scenario():
        async with polled(repository) as manager:
            await until(lambda: manager.registry.is_model_ready("m"))
            monkeypatch.setattr(os, "scandir", failing)
            repository.scale("later", config=ON_CPU)
            await until(lambda: manager.registry.is_model_ready("later"))
            assert manager.registry.is_model_ready("m")

    repository.scale("m", config=ON_CPU)
    asyncio.run(scenario())

    assert caplog.text.count(os.strerror(number)) == 1


def test_after_a_crash_a_request_that_nobody_waits_for_is_not_run_again(repository, tmp_path):
    fragile = f"""
        def execute(self, requests):
            with open("{tmp_path / "runs"}", "a") as file:
                print([int(get(each)[0, 0]) for each in requests], file=file)
            if len(requests) > 1:
                os._exit(3)
            return [reply(y=get(each)) for each in requests]
    """
    repository.python("m", fragile, f"{x_to_y()} dynamic_batching {{}} {ON_CPU}")
    outcomes = [], [], []
    left, late, _ = requests = [
        Request({"x": row(value)}, SimpleNamespace(gone=False), each.append, math.inf)
        for value, each in enumerate(outcomes)
    ]

    async def scenario():
        async with polled(repository) as manager:
            await until(lambda: manager.registry.is_model_ready("m"))
            for each in requests:
                manager.registry.submit("m", "", each)
            await until((tmp_path / "runs").exists)
            left.caller.gone, late.deadline = True, time.monotonic()
            await until(lambda: all(outcomes))

    asyncio.run(scenario())

    assert (tmp_path / "runs").read_text().splitlines() == ["[0, 1, 2]", "[2]"]
    assert [each.cause for [each] in outcomes[:2]] == [Cause.CANCELLED, Cause.DEADLINE]
    assert outcomes[2][0]["y"][0, 0] == 2
