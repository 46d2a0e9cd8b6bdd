"""A client is told what was wrong with its body. The log is told only if `--log_bodies` asks."""

import numpy as np
import pytest

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.log_failures import log_failed_run
from npu_serving.core.logs import plain_line
from npu_serving.core.redaction import log_loop_error
from npu_serving.transport.connection import for_caller
from tests.support.pipelines import ask, running_script, write_script
from tests.support.server import INFERENCE, RefusedError
from tests.support.triton import Client, Repository, refused, x_to_y
from tests.support.wire import TRANSPORTS, encoded, floats

PRIVATE = "blood-type"
MODEL = """
    def execute(self, requests):
        try:
            float(get(requests[0]).item())
        except ValueError as error:
            raise KeyError(str(error)) from error
"""
OP = """
    class Parse(Op):
        def preprocess(self, inputs, data_id, log_id):
            [request] = inputs.values()
            return float(request["x"]) if "x" in request else request

    serve(Parse("parse", [read]))
"""
EITHER_WAY = pytest.mark.parametrize("flags", [[], ["--log_bodies"]], ids=["default", "asked"])


@EITHER_WAY
def test_refusals_and_a_models_errors_on_every_protocol(tmp_path, flags):
    repository = Repository(tmp_path)
    repository.python("m", MODEL, x_to_y("STRING", [1], rows=0))
    with repository.serving("--workers=2", "--log_verbose=1", *flags) as server:
        for path in (INFERENCE, "/v2/models/m/infer", "/v1/completions"):
            assert PRIVATE in str(server.post_json([PRIVATE], path))
        for send in TRANSPORTS.values():
            with pytest.raises(RefusedError, match=PRIVATE):
                send(server, encoded(floats(1, name=PRIVATE)))
        with refused(500, PRIVATE):
            Client(server, "grpc").run("m", {"x": np.array([PRIVATE], object)})

    failures = [line for line in server.log.splitlines() if "a request failed" in line]
    assert [PRIVATE in line for line in failures] == [bool(flags)] * 7
    assert (PRIVATE in server.log) == bool(flags)
    assert "ERROR KeyError" in server.log and "float(get(requests[0]).item())" in server.log


@EITHER_WAY
def test_an_ops_errors(tmp_path, flags):
    with running_script(write_script(tmp_path, OP), *flags) as server:
        for key in "xy":
            assert PRIVATE in ask(server, {key: PRIVATE})["err_msg"]

    logs = server.log + "".join(file.read_text() for file in tmp_path.glob("*Logs/*"))
    failures = [line for line in server.log.splitlines() if "failed in preprocess" in line]
    assert [PRIVATE in line for line in failures] == [bool(flags)] * 2
    assert (PRIVATE in logs) == bool(flags)
    assert 'float(request["x"])' in logs


def test_a_bug_and_an_engines_refusal(monkeypatch):
    records = []
    monkeypatch.setattr("logging.Logger.handle", lambda _, record: records.append(record))

    for_caller(KeyError(PRIVATE))
    log_loop_error(None, {"message": f"in callback f({PRIVATE})", "exception": OSError(PRIVATE)})
    log_failed_run("m", "gpu:0", {}, [], ServingError(Cause.ENGINE, PRIVATE))

    text = "".join(plain_line(record, "") for record in records)
    assert all(each in text for each in ("KeyError", "OSError", "a run failed: engine"))
    assert PRIVATE not in text
