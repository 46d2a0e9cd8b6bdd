"""The stock client's `io`, `utils` and `metric`, and the server's `Analyst`."""

import numpy as np
import pytest

from npu_serving.compat.analyst import Analyst
from npu_serving.compat.measuring import acc, auc
from npu_serving.core.errors import ServingError
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model
from npu_serving.tools.convert.as_serving import inference_model_to_serving
from tests.compat.test_run import printed
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.pipelines import running_script, write_script
from tests.support.server import serving
from tests.support.stock import stock_server_environment

SAVE = """
import paddle, paddle_serving_client.io as serving_io
layer = paddle.nn.Linear(3, 2)
layer = paddle.jit.to_static(layer, [paddle.static.InputSpec([None, 3], name="x")], full_graph=True)
serving_io.save_dygraph_model("layer", "layer_client", layer)
paddle.enable_static()
b, a = (paddle.static.data(name, [-1, 2], "float32") for name in "ba")
ones = paddle.nn.initializer.Constant(1)
one = paddle.static.create_parameter([1], "float32", default_initializer=ones)
fetches = {"z_sum": a + b, "difference": a - b * one}
paddle.static.Executor("cpu").run(paddle.static.default_startup_program())
serving_io.save_model("server", "client", {"second": b, "first": a}, fetches)
names = {"model_filename": "__model__", "params_filename": "__params__"}
names |= {"feed_alias_names": "second,first", "fetch_alias_names": "difference,z_sum"}
serving_io.save_model("named", "other", {"y": b, "x": a}, {"s": a + b, "d": a - b * one}, **names)
"""
DECRYPT = """
import sys
from paddle.base.core import CipherFactory, CipherUtils
key = CipherUtils.read_key_from_file("key")
weights = CipherFactory.create_cipher().decrypt_from_file(key, "server/encrypt_params")
sys.exit(weights != open(sys.argv[1], "rb").read())
"""


@pytest.mark.slow
def test_a_saved_program_is_served_under_its_aliases(tmp_path):
    printed(tmp_path, SAVE)
    feed = {"first": np.float32([[5, 7]]), "second": np.float32([[1, 2]])}

    for folder in ("server", "named"):
        with serving("--model", tmp_path / folder, "--backend", "paddle") as server:
            reply = {name: values.tolist() for name, values in server.predict(feed).items()}

        assert reply == {"z_sum": [[6, 9]], "difference": [[4, 5]]}
    assert (tmp_path / "client/serving_client_conf.prototxt").exists()
    layer = read_model(tmp_path / "layer", None, EngineOptions()).signature
    assert [each.shape for each in (*layer.inputs, *layer.outputs)] == [(-1, 3), (-1, 2)]


@pytest.mark.slow
def test_an_encrypted_folder_opens_in_paddle_and_here_and_keeps_its_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, x = linear_model(), np.ones((1, 13), np.float32)

    inference_model_to_serving(str(source), "server", "client", encryption=True)
    key = (tmp_path / "key").read_bytes()
    inference_model_to_serving(str(source), "server", "client", encryption=True)

    assert (tmp_path / "key").read_bytes() == key and not list(tmp_path.glob("server/*.pd*"))
    done = stock_server_environment().run(DECRYPT, source / "model.pdiparams", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    # The key's answer comes once the model has loaded, which takes longer than the op's timeout.
    flags = ["--model", "server", "--use_encryption_model", "--backend", "paddle"]
    with serving(*flags, cwd=tmp_path, wait=False) as server:
        remote = {"server_endpoints": [f"127.0.0.1:{server.port}"], "client_type": "brpc"}
        remote |= {"use_encryption_model": True, "encryption_key": "key", "timeout": 200}
        script = write_script(tmp_path, f"serve(Op('a', [read]), op={{'a': {remote}}})")
        with running_script(script):
            [price] = server.predict({"x": x}).values()
    assert price == pytest.approx(linear_answer(x))


def test_a_benchmark_joins_the_lists_of_its_processes(tmp_path):
    text = """
import os
from paddle_serving_client.utils import MultiThreadRunner, benchmark_args
args = benchmark_args()
def one(number, shared):
    return [[number], [shared["word"]] * number]
print(MultiThreadRunner().run(one, args.thread, {"word": "a"}), args.batch_size)
"""

    assert printed(tmp_path, text, "--thread", "2") == "[[1, 2], ['a', 'a', 'a']] 1"


def test_accuracy_counts_the_probabilities_on_their_labels_side():
    assert acc([0.9, 0.6, 0.2, 0.1], [1, 0, 0, 0], 0.5) == 0.75


@pytest.mark.parametrize("labels", [[1, 1], [1]])
def test_labels_that_give_no_auc_are_refused(labels):
    with pytest.raises(ValueError, match="label"):
        auc(labels, [0.1, 0.2])


def test_a_log_with_no_times_says_how_to_get_them(tmp_path):
    (tmp_path / "log").write_text("started\n")

    with pytest.raises(ServingError, match="use_profile"):
        Analyst(tmp_path / "log").get_trace()
