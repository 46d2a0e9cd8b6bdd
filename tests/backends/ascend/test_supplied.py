"""Files that users compile themselves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npu_serving.core.errors import Cause, ServingError
from tests.backends.ascend import graphs
from tests.backends.ascend.graphs import saved
from tests.support.emulator import Emulator

pytestmark = pytest.mark.slow

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def atc(tmp_path):
    """Compiles into the folder that it returns, on a build host."""
    build_host, folder = Emulator(tmp_path / "build-host"), tmp_path / "model"
    folder.mkdir()

    def run(graph, stem, shape, *flags, chip="Ascend910A"):
        source = saved(tmp_path / "source", graph)
        fixed = ["--framework=5", f"--model={source}", f"--output={folder / stem}"]
        shaped = [f"--soc_version={chip}", f"--input_shape=x:{shape}", *flags]
        done = build_host.run("atc", *fixed, *shaped, cwd=source.parent)
        assert done.returncode == 0, done.stdout + done.stderr
        return folder

    return run


def test_a_bare_om_tells_its_own_signature_and_gears(new_host, atc):
    folder = atc(graphs.TRIPLE, "m", "-1,4", "--dynamic_batch_size=2,8")
    model = new_host(atc=False).load(folder / "m.om")

    tensors = [*model.signature.inputs, *model.signature.outputs]

    assert [(t.name, t.shape) for t in tensors] == [("x", (-1, 4)), ("y", (-1, 4))]
    assert model.coverage.max_rows == 8
    assert_array_equal(model.run(x=X)["y"], 3 * X)


def test_a_bare_om_with_image_size_gears_takes_those_sizes(host, atc):
    model = host.load(atc(graphs.CENTRED, "m", "1,1,-1,-1", "--dynamic_image_size=2,8;4,4"))

    for shape in [(1, 1, 2, 8), (1, 1, 4, 4)]:
        x = np.arange(16, dtype=np.float32).reshape(shape)
        assert_array_equal(model.run(x=x)["y"], x - 7.5)
    assert "x:1,1,2,8 or x:1,1,4,4" in model.coverage.why_not({"x": (1, 1, 8, 2)}, False)


def test_a_folder_with_both_runs_the_files_for_this_chip_and_compiles_nothing(host, atc):
    atc(graphs.TRIPLE, "m_310", "4,4", chip="Ascend310")
    atc(graphs.TRIPLE, "m_bs1", "1,4")
    folder = atc(graphs.TRIPLE, "m_bs8", "8,4")
    saved(folder, graphs.TRIPLE)

    model = host.load(folder)

    assert_array_equal(model.run(x=X)["y"], 3 * X)
    assert (host.emulator.rows(), host.emulator.compiles()) == (8, 0)
    assert "leaving out a file" in host.log


def test_a_supplied_file_that_does_not_suit_gives_way_to_the_source_beside_it(host, atc):
    folder = atc(graphs.COLOURS, "m", "1,3,16,16")
    saved(folder, graphs.TRIPLE)
    build = host.build(folder)

    with pytest.raises(ServingError, match="compile it again from this model") as refusal:
        host.open(build)
    model = host.open(host.rebuild(build))

    assert refusal.value.cause is Cause.UNSUPPORTED
    assert_array_equal(model.run(x=X)["y"], 3 * X)
    assert (folder / "m.om").exists()


def test_a_bare_om_that_is_cut_off_is_refused_by_name(host, atc):
    path = atc(graphs.TRIPLE, "m", "1,4") / "m.om"
    path.write_bytes(path.read_bytes()[:-20])
    build = host.build(path)

    with pytest.raises(ServingError, match=r"cannot load .*m\.om on npu:0"):
        host.open(build)
    assert build.rebuild is None


def test_a_range_takes_what_the_static_file_beside_it_does_not(host, atc):
    atc(graphs.CENTRED, "small", "1,1,4,4")
    model = host.load(atc(graphs.CENTRED, "any", "-1,1,-1,-1"))

    for side in (4, 64, 4):
        x = np.eye(side, dtype=np.float32)[None, None]
        assert_allclose(model.run(x=x)["y"], x - 1 / side, atol=1e-3)


@pytest.mark.parametrize("shapes", [["-1,4"], ["1,4", "8,4"]])
def test_files_whose_output_rows_may_be_boxes_never_join_requests(host, atc, shapes):
    for number, shape in enumerate(shapes):
        folder = atc(graphs.PLACES, f"m{number}", shape)

    model = host.load(folder)

    assert model.coverage.max_rows == 1
    assert_array_equal(model.run(x=X[:1])["places"], np.argwhere(X[:1]))
