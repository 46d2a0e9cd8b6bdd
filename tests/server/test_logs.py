"""Where a real server's records go, and in what form."""

import json

from tests.fast_path.bursts import kserve
from tests.support import onnx_models
from tests.support.pipelines import ask, ask_at_once, running_script, write_script
from tests.support.server import serving
from tests.support.triton import Repository, x_to_y

TALKATIVE = """
    def execute(self, requests):
        pb.Logger.log_info(requests[0].request_id())
        raise KeyError("lost")
"""
LOGGING_OP = """
    import logging

    class Talk(Op):
        def postprocess(self, inputs, fed, data_id, log_id):
            logging.info("saw %s\\nforged", log_id)
            return fed, None, ""

    dag = {"is_thread_op": False, "use_profile": True}
    serve(Talk("talk", [read]), worker_num=4, dag=dag, op={"talk": {"concurrency": 2}})
"""


def test_a_python_models_text_is_one_line_and_its_traceback_several(tmp_path):
    repository = Repository(tmp_path)
    repository.python("m", TALKATIVE, x_to_y())
    with repository.serving("--log_bodies", env={"SERVING_LOG_PATH": str(tmp_path)}) as server:
        server.post_json(kserve(1, 2, 3, 4) | {"id": "a\nb\x1b[2J"}, "/v2/models/m/infer")

    assert " INFO a\\nb\\x1b[2J\n" in server.log
    assert " ERROR KeyError: 'lost'\n  | Traceback (most recent call last):\n" in server.log
    assert (tmp_path / "log" / "serving.log").read_text() == server.log


def test_ops_in_several_processes_share_json_files_that_rotate(tmp_path):
    flags = ["--log_format", "json", "--log_max_size", 2048, "--log_backups", 50]
    with running_script(write_script(tmp_path, LOGGING_OP), *flags) as server:
        ask_at_once(server, [{"x": 1}] * 60)

    files = list((tmp_path / "PipelineServingLogs").glob("pipeline.log*"))
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len(files) > 2
    assert sorted(each["data_id"] for each in records) == list(range(60))
    assert len({each["request_id"] for each in records}) == 60
    assert {each["message"] for each in records} == {"saw 0\nforged"}
    assert "ready" in [json.loads(line)["message"] for line in server.log.splitlines()]


def test_a_pipeline_serves_on_when_its_log_folder_cannot_be_made(tmp_path):
    (tmp_path / "PipelineServingLogs").touch()
    with running_script(write_script(tmp_path, LOGGING_OP)) as server:
        assert ask(server, {"x": 1}, logid=7) == {"x": "1"}

    assert server.log.count("cannot write the log") == 1
    assert server.log.count("cannot write the trace") == 1
    assert "(log_id=7 data_id=0) saw 7\\nforged" in server.log
    assert "Traceback" not in server.log


def test_a_server_whose_log_is_on_a_full_disk_says_so_once_and_serves(affine_model):
    with serving("--model", affine_model, "--log_file", "/dev/full") as server:
        assert server.predict({"x": onnx_models.rows(1)})

    assert server.log.count("cannot write the log /dev/full: No space left on device") == 1
    assert "Traceback" not in server.log
