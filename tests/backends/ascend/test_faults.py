import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from npu_serving.core.errors import Cause, ServingError
from tests.backends.ascend import graphs
from tests.backends.ascend.graphs import saved

X = np.arange(8, dtype=np.float32).reshape(2, 4)
WIDE = graphs.TRIPLE.replace("N, 4", "N, 65536")
"""At 32 rows, its input and its output take 8 MB each."""


@pytest.fixture
def triple(tmp_path):
    return saved(tmp_path, graphs.TRIPLE)


def refusal_of(call, *arguments, **options):
    with pytest.raises(ServingError) as refusal:
        call(*arguments, **options)
    return refusal.value


def test_a_failed_run_says_whose_fault_it_is_and_spoils_no_other(host, triple):
    model = host.load(triple)

    for code, at, cause in [
        (145021, "execute", Cause.ENGINE),
        (507053, "execute", Cause.DEVICE),
        (507013, "copy", Cause.DEVICE),
    ]:
        host.emulator.fail(0, code, at=at, times=1)
        error = refusal_of(model.run, x=X + 1)
        assert (error.cause, str(code) in str(error)) == (cause, True)
        assert_array_equal(model.run(x=X)["y"], 3 * X)


def test_a_kernel_fault_may_be_the_inputs_and_a_new_load_runs(host, triple):
    model = host.load(triple)
    host.emulator.poison(666)

    error = refusal_of(model.run, x=X + 666)
    model.close()

    assert error.cause is Cause.CRASH
    assert_array_equal(host.load(triple).run(x=X)["y"], 3 * X)


def test_a_failed_load_leaves_nothing_and_the_next_works(host, triple):
    build = host.build(triple)

    for code, at, cause in [
        (507033, "open", Cause.UNAVAILABLE),
        (507010, "load", Cause.DEVICE),
        (207001, "malloc", Cause.UNAVAILABLE),
    ]:
        host.emulator.fail(0, code, at=at, times=1)
        assert refusal_of(host.open, build).cause is cause
        assert host.emulator.memory_used() == 0

    assert_array_equal(host.open(build).run(x=X)["y"], 3 * X)


@pytest.mark.slow
def test_100_loads_and_unloads_leave_no_device_memory(host, triple):
    build = host.build(triple)
    # Resetting the device would sweep up a leak, so one instance keeps it open.
    host.open(build)
    held = host.emulator.memory_used()

    for _ in range(100):
        model = host.open(build)
        model.run(x=X)
        model.close()

    assert (host.emulator.loads(), host.emulator.memory_used()) == (101, held)


@pytest.mark.slow
def test_a_full_card_says_how_much_was_needed_and_how_much_was_free(new_host, tmp_path):
    host = new_host(memory_mb=64)
    build = host.build(saved(tmp_path, WIDE))
    host.emulator.take_memory(0, 54)

    error = refusal_of(host.open, build)

    needed, free = re.search(r"needs (\d+) MB .* and (\d+) MB of 64 MB were", str(error)).groups()
    assert int(needed) >= 16 and int(free) <= 10
    assert error.cause is Cause.UNAVAILABLE


def test_a_cap_on_memory_binds_all_of_a_models_instances(host, tmp_path):
    path = saved(tmp_path, WIDE)
    uncapped = host.load(path)
    one_instance_mb = host.emulator.memory_used() >> 20
    uncapped.close()
    build = host.build(path, npu_memory_mb=one_instance_mb + 4)
    first = host.open(build)

    error = refusal_of(host.open, build)
    first.close()
    host.open(build)

    assert f"npu_memory_mb allows {one_instance_mb + 4} MB" in str(error)
    assert error.cause is Cause.TOO_LARGE


def test_an_input_over_the_cap_fails_alone(new_host, tmp_path):
    model = new_host("310P").load(saved(tmp_path, graphs.CENTRED), npu_memory_mb=8)

    error = refusal_of(model.run, x=np.ones((1, 1, 2000, 2000), np.float32))

    assert (error.cause, "npu_memory_mb" in str(error)) == (Cause.ENGINE, True)
    assert not model.run(x=np.ones((1, 1, 8, 8), np.float32))["y"].any()
