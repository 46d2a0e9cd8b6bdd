"""A loaded model's working memory need not hold its inputs and outputs, which have buffers."""

import numpy as np
import pytest

from tests.backends.ascend.graphs import saved
from tests.backends.ascend.host import Host

TRIPLE = """(float[1024, 1024] x) => (float[1024, 1024] y) <float three = {3}>
    { y = Mul(x, three) }"""
TENSOR_BYTES = 2 * 4 << 20


@pytest.fixture
def new_host(tmp_path_factory, tmp_path):
    hosts = []

    def start(cann):
        hosts.append(Host(tmp_path_factory.mktemp("host"), tmp_path / "cache", cann=cann))
        return hosts[-1]

    yield start
    for host in hosts:
        host.end()


@pytest.mark.slow
def test_tensors_are_paid_for_once_and_a_toolkit_without_the_option_still_loads(new_host, tmp_path):
    path, used = saved(tmp_path, TRIPLE), {}
    for cann in ("6.0.1", "8.1.RC1"):
        host = new_host(cann)
        assert (host.load(path).run(x=np.ones((1024, 1024), np.float32))["y"] == 3).all()
        used[cann] = host.emulator.memory_used()

    assert used["6.0.1"] - used["8.1.RC1"] == TENSOR_BYTES


@pytest.mark.parametrize("cann", ["6.0.1", "8.1.RC1"])
def test_a_cap_on_memory_counts_what_the_load_really_took(new_host, tmp_path, cann):
    path, host = saved(tmp_path, TRIPLE), new_host(cann)
    uncapped = host.load(path)
    megabytes = host.emulator.memory_used() >> 20
    uncapped.close()

    host.load(path, npu_memory_mb=megabytes + 1).close()
    with pytest.raises(Exception, match="npu_memory_mb allows"):
        host.load(path, npu_memory_mb=megabytes - 1)
