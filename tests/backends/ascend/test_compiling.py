import os
import shutil
import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npu_serving.core.errors import Cause, ServingError
from tests.backends.ascend import graphs, remote
from tests.backends.ascend.graphs import saved
from tests.backends.ascend.host import Host

pytestmark = pytest.mark.slow

X = np.arange(8, dtype=np.float32).reshape(2, 4)
AIPP = """aipp_op {
    aipp_mode: static
    input_format: RGB888_U8
    src_image_size_w: 16
    src_image_size_h: 16
    mean_chn_0: 100
    var_reci_chn_1: 0.5
}"""


@pytest.fixture
def triple(tmp_path):
    return saved(tmp_path / "model", graphs.TRIPLE)


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    """The cache of a 910 host that has compiled TRIPLE."""
    folder = tmp_path_factory.mktemp("first")
    host = Host(folder, folder / "cache")
    host.build(saved(folder, graphs.TRIPLE))
    host.end()
    return host.cache_dir


@pytest.fixture
def cache(filled_cache, tmp_path):
    return shutil.copytree(filled_cache, tmp_path / "cache")


def the_om(cache):
    (path,) = cache.glob("om/*/*.om")
    return path


def answers(model):
    return np.array_equal(model.run(x=X)["y"], 3 * X)


@pytest.mark.parametrize("has_atc", [True, False])
def test_a_cached_model_needs_no_atc_and_no_onnx(new_host, cache, triple, has_atc):
    shutil.rmtree(cache / "onnx")
    host = new_host(cache_dir=cache, atc=has_atc)

    assert answers(host.load(triple))
    assert host.emulator.compiles() == 0
    assert not (cache / "onnx").exists()


def test_two_servers_that_start_at_once_compile_once(new_host, triple, tmp_path):
    host = new_host(cache_dir=tmp_path / "cache")
    host.emulator.atc(delay=0.5)
    servers = [host.server, host.new_process()]
    for server in servers:
        server.send(remote.build, host.spec(triple), host.device)

    builds = [server.receive() for server in servers]

    assert servers[1].end() == 0
    assert all(answers(host.open(build)) for build in builds)
    assert host.emulator.compiles() == 1
    assert "compiling model 'm' with 6 gears for Ascend910A" in host.log


def test_a_compile_that_is_cut_off_leaves_nothing(new_host, cache, triple):
    shutil.rmtree(cache / "om")
    host = new_host(cache_dir=cache)
    host.emulator.atc(delay=600)
    doomed = host.new_process()
    doomed.send(remote.build, host.spec(triple), host.device)
    while not host.emulator.compiles():
        time.sleep(0.02)
    os.kill(host.emulator.command_pid(doomed.popen), signal.SIGKILL)
    doomed.end()
    host.emulator.clear()

    assert answers(host.load(triple))
    assert list((cache / "om").iterdir()) == [the_om(cache).parent]
    assert {path.name for path in the_om(cache).parent.iterdir()} == {
        "0.om",
        "om.json",
        "manifest.json",
    }


def test_a_damaged_file_is_never_run_and_is_rebuilt_where_there_is_atc(new_host, cache, triple):
    the_om(cache).write_bytes(the_om(cache).read_bytes()[:-1] + b"?")

    with pytest.raises(ServingError, match=r"has no atc, and its cached \.om is damaged"):
        new_host(cache_dir=cache, atc=False).build(triple)
    assert answers(new_host(cache_dir=cache).load(triple))


@pytest.mark.parametrize("other", [{"chip": "310P"}, {"cann": "8.3.RC1"}])
def test_another_chip_or_toolkit_compiles_its_own(new_host, cache, triple, other):
    host = new_host(cache_dir=cache, **other)

    assert answers(host.load(triple))
    assert host.emulator.compiles() == 1


def test_a_host_with_no_atc_tries_the_file_that_it_has(new_host, cache, triple):
    host = new_host(cache_dir=cache, atc=False, cann="8.3.RC1")

    assert answers(host.load(triple, max_batch_size=4))
    assert "this host has no atc" in host.log
    assert "with other gears" in host.log


def test_a_host_with_no_atc_keeps_a_file_that_its_card_refuses(new_host, cache, triple):
    host = new_host("310P", cache_dir=cache, atc=False)
    build = host.build(triple)

    with pytest.raises(ServingError) as refusal:
        host.open(build)
    with pytest.raises(ServingError, match=r"needs compiling for Ascend310P3.*has no atc"):
        host.rebuild(build)

    assert refusal.value.cause is Cause.UNSUPPORTED
    assert the_om(cache).exists()


def test_a_cached_file_that_the_card_refuses_is_compiled_again(new_host, cache, triple):
    host = new_host(cache_dir=cache)

    assert answers(host.open(host.rebuild(host.build(triple))))
    assert host.emulator.compiles() == 1


def test_an_operator_that_atc_lacks_is_named_with_the_log(new_host, cache, triple):
    host = new_host("310P", cache_dir=cache)
    host.emulator.atc(reject="Mul")

    with pytest.raises(ServingError, match=r"atc gave E\w+ at operator Mul") as refusal:
        host.build(triple, max_batch_size=2)

    (log,) = cache.glob("logs/*")
    assert refusal.value.cause is Cause.UNSUPPORTED
    assert str(refusal.value).endswith(f"the log is {log}")
    assert len(list((cache / "om").iterdir())) == 1


def test_an_explicit_precision_wins_and_further_options_reach_atc(host, triple):
    x = np.full((1, 4), 1 + 2**-13, np.float32)

    default = host.load(triple).run(x=x)["y"]
    exact = host.load(triple, precision="fp32", atc_options=("--log", "error")).run(x=x)["y"]

    assert_array_equal(default, np.full((1, 4), 3))
    assert_array_equal(exact, 3 * x)
    assert "--log=error" in host.emulator.atc_calls()[-1]


def test_with_aipp_the_model_takes_bytes_and_the_card_normalises_them(host, tmp_path):
    (tmp_path / "aipp.cfg").write_text(AIPP)
    model = host.load(saved(tmp_path, graphs.COLOURS), aipp_config=tmp_path / "aipp.cfg")

    outputs = model.run(x=np.full((3, 16, 16, 3), (110, 40, 7), np.uint8))

    (feed,) = model.signature.inputs
    assert (feed.dtype, feed.shape) == (np.uint8, (-1, 16, 16, 3))
    assert_allclose(outputs["y"].reshape(3, 3), [[10, 20, 7]] * 3)
