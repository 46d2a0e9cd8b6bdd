"""`convert --to serving`, against the stock tool and the stock client."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from npu_serving.cli.main import main
from npu_serving.core.spec import Format
from npu_serving.formats.paddle_model import read_program
from tests.support import paddle_models
from tests.support.server import serving
from tests.support.stock import StockClient, stock_server_environment

UNCHECKED = ("--accuracy_guard", "off")
# The stock tool needs `paddle.fluid`, which Paddle 2.6 has under other names.
STOCK_TOOL = """
import paddle_serving_client  # After Paddle, its import crashes.
import runpy, sys, paddle
from paddle import base
from paddle.static import io
for name, module in list(sys.modules.items()):
    if name.startswith("paddle.base"):
        sys.modules[name.replace("base", "fluid", 1)] = module
paddle.fluid = base
base.CompiledProgram = paddle.static.CompiledProgram
base.io.prepend_feed_ops, base.io.append_fetch_ops = io.prepend_feed_ops, io.append_fetch_ops
base.io.load_inference_model = lambda dirname, executor, **names: io.load_inference_model(
    dirname, executor, **names)
runpy.run_module("paddle_serving_client.convert", run_name="__main__")
"""


def convert(*words):
    return main(["convert", *map(str, words)])


def files_in(folder):
    return {str(path.relative_to(folder)): path for path in folder.glob("*/*")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "aliases"),
    [
        (paddle_models.linear_model, ["--feed_alias_names", "house", "--fetch_alias_names", "p"]),
        (paddle_models.many_types_model, []),
        (paddle_models.lod_model, []),
    ],
)
def test_it_writes_what_the_stock_tool_writes(tmp_path, model, aliases):
    flags = ["--dirname", model(), *aliases]
    for flag, pattern in (("--model_filename", "*.pdmodel"), ("--params_filename", "*.pdiparams")):
        flags += [word for path in model().glob(pattern) for word in (flag, path.name)]
    (tmp_path / "stock").mkdir()
    done = stock_server_environment().run(STOCK_TOOL, *flags, cwd=tmp_path / "stock")
    assert done.returncode == 0, done.stderr[-2000:]

    assert convert(*flags, *UNCHECKED, "-o", tmp_path / "ours") == 0

    stock, ours = files_in(tmp_path / "stock"), files_in(tmp_path / "ours")
    assert ours.keys() == stock.keys()
    for name in stock:
        if name.endswith(".pdmodel"):
            programs = [read_program(Format.PADDLE, each[name]) for each in (ours, stock)]
            assert programs[0].signature == programs[1].signature
        else:
            assert ours[name].read_bytes() == stock[name].read_bytes(), name


@pytest.mark.slow
def test_separate_parameters_are_joined_and_the_stock_client_is_answered(tmp_path, capsys):
    aliases = ("--feed_alias_names", "house", "--fetch_alias_names", "price")
    source, x = paddle_models.linear_model("separate"), np.ones(13, np.float32)
    assert convert(source, "--to", "serving", *aliases, "-o", tmp_path) == 0
    assert "against its source in Paddle" in capsys.readouterr().out

    with (
        serving("--model", tmp_path / "serving_server") as server,
        StockClient("brpc", server.port, tmp_path / "serving_client") as client,
    ):
        reply = client.predict({"house": x}, ["price"])

    assert reply["price"][0] == pytest.approx(paddle_models.linear_answer(x))


@pytest.mark.slow
def test_outputs_keep_their_values_when_they_are_sorted(tmp_path):
    assert convert(paddle_models.many_types_model(), "--to", "serving", "-o", tmp_path) == 0


def test_files_of_any_name_get_names_that_a_server_finds(tmp_path):
    for pattern, name in (("*.pdmodel", "net.bin"), ("*.pdiparams", "weights.bin")):
        shutil.copy(next(paddle_models.linear_model().glob(pattern)), tmp_path / name)
    flags = ("--model_filename", "net.bin", "--params_filename", "weights.bin", *UNCHECKED)
    places = ("--serving_server", tmp_path / "s", "--serving_client", tmp_path / "c")

    assert convert("--dirname", tmp_path, *flags, *places) == 0

    assert {"s/model.pdmodel", "s/params.pdiparams"} < files_in(tmp_path).keys()


def test_show_proto_and_a_mistake_write_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = ("--dirname", paddle_models.linear_model("pir"))

    assert convert(*source, "--show_proto", "True") == 0
    assert "feed_type: 1\n  shape: 13" in capsys.readouterr().out
    assert convert(*source, "--feed_alias_names", "a,b") == 1
    assert "for each of ['x']" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_stock_script_can_convert(tmp_path):
    (tmp_path / "save.py").write_text(
        "from paddle_serving_client.convert import inference_model_to_serving as convert\n"
        f"print(convert({str(paddle_models.linear_model('pir'))!r})[0])\n"
    )
    command = [sys.executable, "-m", "npu_serving", "run", "save.py"]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout == "['x']\n", done.stderr
    assert "serving_server/model.json" in files_in(tmp_path)
