import subprocess
import sys

import numpy as np
import pytest

from tests.support.emulator import Emulator
from tests.support.paddle_models import linear_answer, linear_model
from tests.support.pipelines import OUR_ENV, RUN, failed_script, running_script, write_script
from tests.support.real_models import ocr_model
from tests.support.server import SERVE
from tests.support.stock import StockClient


def run(*words, cwd, command=RUN):
    words = [*command, *map(str, words)]
    return subprocess.run(words, cwd=cwd, env=OUR_ENV, capture_output=True, text=True, timeout=200)


def printed(folder, text, *arguments):
    (folder / "script.py").write_text(text)
    done = run("script.py", *arguments, cwd=folder)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return done.stdout.strip()


def test_a_script_gets_its_own_arguments_name_and_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text("WORD = 'hello'")
    text = "import sys, neighbour; print(__name__, neighbour.WORD, sys.argv[1:])"

    assert printed(tmp_path, text, "--dry-run", "--a-b", "-h") == (
        "__main__ hello ['--dry-run', '--a-b', '-h']"
    )


def test_it_gets_numpy_1(tmp_path):
    text = (
        "import numpy as np\n"
        "print([np.float32(0.9)], np.fromstring(b'ab', np.uint8), np.fromstring('1 2', sep=' '),"
        " np.zeros(1, np.int).tostring().hex(), np.float(2), np.math.factorial(3),"
        " np.issubclass_(np.sctypes['int'][0], np.integer))"
    )

    assert printed(tmp_path, text) == f"[0.9] [97 98] [1. 2.] {'00' * 8} 2.0 6 True"


def test_the_stock_names_exist_in_no_other_process(tmp_path):
    text = (
        "import subprocess, sys, paddle_serving_app\n"
        "print(subprocess.call([sys.executable, '-c', 'import paddle_serving_app'], stderr=-3))"
    )

    assert printed(tmp_path, text) == "1"


def test_the_gpu_packages_older_name_works_too(tmp_path):
    text = "from paddle_serving_server_gpu.web_service import Op; print(Op.__module__)"

    assert printed(tmp_path, text) == "npu_serving.pipeline.op"


def test_a_stock_client_gives_none_when_a_call_fails(tmp_path):
    text = (
        "from paddle_serving_client import Client\n"
        "print(Client().predict(feed={'x': [1.0]}, fetch=['y']))"
    )

    assert printed(tmp_path, text) == "None"


def test_a_local_predictor_works_with_no_server(tmp_path):
    text = f"""
import numpy as np
from paddle_serving_app.local_predict import LocalPredictor
predictor = LocalPredictor()
predictor.load_model_config({str(linear_model())!r})
one = predictor.predict(feed={{"x": np.eye(13)[9]}}, fetch=["price"])
stale = predictor.predict(feed={{"x": np.eye(13)[[4, 9]]}}, fetch=["old_name"], batch=True)
print(predictor.feed_names_, one["price"].tolist(), stale["old_name"].tolist())
"""

    assert printed(tmp_path, text) == "['x'] [[1.5]] [[1.0], [1.5]]"


@pytest.mark.slow
def test_it_takes_an_image_size_that_only_paddle_overlooks(tmp_path):
    text = f"""
import numpy as np
from paddle_serving_app.local_predict import LocalPredictor
predictor = LocalPredictor()
predictor.load_model_config({str(ocr_model("rec"))!r})
for shape in [(3, 48, 160), (3, 32, 160), (4, 48, 160)]:
    try:
        print(*[each.shape for each in predictor.predict({{"x": np.zeros(shape)}}).values()])
    except Exception as error:
        print(error)
"""

    assert printed(tmp_path, text).splitlines() == [
        *["(1, 20, 6625)"] * 2,
        "input 'x': expected shape [-1, 3, 48, -1], but got [1, 4, 48, 160]",
    ]


def test_one_that_the_script_has_used_already_moves_to_the_server(tmp_path):
    script = write_script(
        tmp_path,
        f"""
        from paddle_serving_app.local_predict import LocalPredictor
        predictor = LocalPredictor()
        predictor.load_model_config({str(linear_model())!r})
        price = lambda: str(predictor.predict({{"x": np.eye(13)[9]}}, "price")["price"].item())
        early = price()

        class Own(Op):
            def preprocess(self, inputs, data_id, log_id):
                return {{"early": early, "late": price()}}, False, None, ""

        serve(Own("own", [read]))
        """,
    )

    with running_script(script) as server:
        assert server.post_json({}, "/test/prediction")[1]["value"] == ["1.5", "1.5"]
        assert server.status()["models"][0]["requests"] == 1
        assert "threads of its own" not in server.log


@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("from paddle_serving_app import ServingModels", "paddle_serving_app.ServingModels"),
        ("import paddle_serving_server.monitor", "paddle_serving_server.monitor"),
    ],
)
def test_a_part_that_we_lack_is_named(tmp_path, line, part):
    assert f"does not provide {part};" in failed_script(write_script(tmp_path, line))


def test_a_scripts_own_exception_keeps_its_traceback_and_loses_ours(tmp_path):
    done = run(write_script(tmp_path, "1 / 0"), cwd=tmp_path)

    assert done.returncode == 1
    assert "script.py" in done.stderr and "runpy" not in done.stderr


@pytest.mark.slow
def test_a_server_built_from_op_makers_answers_the_stock_client(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import sys
from paddle_serving_server import OpMaker, OpSeqMaker, Server

maker, sequence = OpMaker(), OpSeqMaker()
for kind in ("GeneralReaderOp", "GeneralInferOp", "GeneralResponseOp"):
    sequence.add_op(maker.create(kind))
server = Server()
server.set_op_sequence(sequence.get_op_sequence())
server.set_num_threads(8)
server.set_memory_optimize(True)
server.set_batch_infer_size(4)
server.set_max_concurrency(0)
server.set_reload_interval(5)
server.load_model_config(sys.argv[1])
server.prepare_server(workdir="work_dir1", port=9393, device="cpu")
server.run_server()
"""
    )
    model, x = linear_model(), np.ones((1, 13), "float32")

    with (
        running_script(tmp_path / "script.py", arguments=[model]) as server,
        StockClient("brpc", server.port, model / "serving_server_conf.prototxt") as client,
    ):
        assert client.predict({"x": x}, ["price"])["price"] == pytest.approx(linear_answer(x))
        assert server.status()["models"][0]["max_batch_size"] == 4
        assert "set_reload_interval" in server.log


def test_a_dry_run_lists_every_missing_import_and_runs_nothing(tmp_path):
    (tmp_path / "neighbour.py").write_text("def later():\n    import absent_too\n")
    script = write_script(
        tmp_path,
        """
        open("ran", "w")
        import absent, neighbour
        from paddle_serving_app.reader import Resize, NoReader
        try:
            import optional
        except ImportError:
            pass
        """,
    )

    done = run("--dry-run", script, cwd=tmp_path)

    assert done.returncode == 1 and not (tmp_path / "ran").exists()
    problems = [line.rpartition(": ")[2] for line in done.stdout.splitlines()[1:]]
    assert [problem.partition(";")[0] for problem in problems] == [
        "absent is not installed",
        "npu_serving does not provide paddle_serving_app.reader.NoReader",
        "absent_too is not installed",
    ]


@pytest.mark.slow
def test_a_dry_run_names_the_devices_and_idle_settings_and_opens_no_port(tmp_path):
    host = Emulator(tmp_path / "host", "310P:2,3")
    local = {
        "model_config": str(linear_model()),
        "device_type": 5,
        "devices": "1",
        "use_mkldnn": True,
        "fetch_list": ["prize"],
    }
    # No machine has this address, so opening the port would fail.
    config = {"host": "192.0.2.1", "op": {"a": {"local_service_conf": local}}}
    script = write_script(tmp_path, f"serve(Op('a', [read]), **{config})\nprint('served')")

    done = run("--dry-run", script, cwd=tmp_path, command=[*host.prefix, *RUN])

    assert done.returncode == 0, done.stderr
    assert "would run on npu:3 (ascend, fp16)" in done.stdout and "op 'a' would" in done.stdout
    assert "use_mkldnn" in done.stderr and "served" not in done.stdout
    assert "it fetches ['prize'], but its model gives ['price']" in done.stderr


def test_so_does_a_dry_run_of_serve(tmp_path):
    flags = ["--model", linear_model(), "--host", "192.0.2.1", "--use_ascend_cl", "--use_mkl"]

    done = run(*flags, "--dry-run", cwd=tmp_path, command=SERVE)
    strict = run(*flags, "--dry-run", "--no_fallback", cwd=tmp_path, command=SERVE)

    assert (done.returncode, strict.returncode) == (0, 1)
    assert "would run on cpu (onnxruntime, fp32), as a fallback" in done.stdout
    assert "--use_mkl" in done.stderr


def test_importing_the_pipeline_changes_nothing(tmp_path):
    check = (
        "import logging, os, sys, threading, npu_serving.pipeline\n"
        "heavy = {'cv2', 'onnxruntime', 'paddle'} & set(sys.modules)\n"
        "print(os.listdir(), logging.getLogger().handlers, threading.active_count(), heavy)"
    )

    assert run("-c", check, cwd=tmp_path, command=[sys.executable]).stdout == "[] [] 1 set()\n"
