"""`npu-serving bench` against real servers. Counts are checked, and never times."""

import json
import socket
from xml.etree import ElementTree

import numpy as np
import pytest

from npu_serving.cli.main import main
from tests.support import language, paddle_models, pipelines
from tests.support.server import as_json, serving
from tests.support.triton import Repository, tensor, x_to_y

BRIEF = ("--duration", "50ms", "--warm_up", "0")
ODD_NAME = "a<b>&c"
BY_VALUE = """
    seen = 0

    def execute(self, requests):
        '''From its second request of a kind on: 7 fails, 8 hangs, and 9 takes a while.'''
        value = get(requests[0]).flat[0]
        is_again, self.seen = value == self.seen, value
        if is_again and value == 7:
            raise ValueError("out of luck")
        if is_again and value in (8, 9):
            time.sleep(1.5 if value == 8 else 0.02)
        return [reply(y=get(request)) for request in requests]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("bench"))
    repository.scale("double")
    repository.scale(ODD_NAME)
    repository.python("moody", BY_VALUE, x_to_y())
    text = tensor("input", "x", "STRING", [-1]) + tensor("output", "y", "STRING", [-1])
    repository.python("text", BY_VALUE, text)
    with repository.serving("--default_model", "double") as server:
        yield server


@pytest.fixture
def bench(capsys):
    """(exit status, JSON or None, standard error)"""

    def run(server, *flags):
        port = getattr(server, "port", server)
        status = main(["bench", f"127.0.0.1:{port}", "--json", *BRIEF, *map(str, flags)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return run


def row_of(value):
    return json.dumps(
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [value] * 4}]}
    )


def only_line(result):
    status, document, err = result
    assert (status, document) == (1, None)
    [line] = err.splitlines()
    return line


def answered(server):
    return server.metric("pd_query_request_success_total")


@pytest.mark.parametrize(
    "protocol",
    [f"kserve-{form}" for form in ("http", "json", "grpc")]
    + [f"paddle-{form}" for form in ("brpc", "http", "json", "grpc")],
)
def test_every_request_that_the_server_answered_is_counted(server, bench, protocol):
    before = answered(server)
    flags = ("--protocol", protocol, "--model", "double", "--concurrency", "1,3")
    status, document, _ = bench(server, *flags)

    assert status == 0
    assert [step["concurrency"] for step in document["steps"]] == [1, 3]
    trial_request = 1
    counted = sum(step["succeeded"] for step in document["steps"])
    assert answered(server) - before == counted + trial_request
    for step in document["steps"]:
        assert 0 < step["latency_ms"]["p50"] <= step["latency_ms"]["p99"]
        assert step["server"]["compute_ms"] > 0
        assert step["server"]["requests_per_batch"] >= 1


@pytest.mark.parametrize("protocol", ["kserve-http", "kserve-json", "kserve-grpc"])
def test_text_inputs_are_made_up_too(server, bench, protocol):
    assert bench(server, "--protocol", protocol, "--model", "text", "--concurrency", 1)[0] == 0


def test_a_rate_sends_all_that_comes_due_and_no_more(server, bench):
    _, document, _ = bench(server, "--model", "double", "--rate", "100,400")

    assert [(s["rate"], s["succeeded"]) for s in document["steps"]] == [(100, 5), (400, 20)]


def test_at_a_rate_the_wait_for_a_slow_server_counts_as_latency(server, bench):
    flags = ("--model", "moody", "--body", row_of(9), "--rate", 200, "--max_connections", 1)
    _, document, err = bench(server, *flags)

    [step] = document["steps"]
    assert step["succeeded"] == 10
    # The last was due within the first 50 ms, and was answered after all the others had run.
    assert step["latency_ms"]["max"] >= 10 * step["server"]["compute_ms"] - 50
    assert "waited for a connection" in err


def test_inputs_come_from_a_file_a_shape_a_client_config_or_a_body(server, bench, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.ones((5, 4)))
    (tmp_path / "body.json").write_text(json.dumps(as_json({"x": np.ones((1, 4), "float32")})))
    (tmp_path / "serving_client_conf.prototxt").write_text(
        'feed_var { name: "x" alias_name: "x" feed_type: 1 shape: 4 }\n'
        'fetch_var { name: "y" alias_name: "y" fetch_type: 1 shape: 4 }'
    )

    for flags in [
        ("--model", "double", "--inputs", tmp_path / "rows.npz"),
        ("--model", "double", "--shape", "x:3,4"),
        ("--protocol", "paddle-brpc", "--shape", "x:-1,4"),
        ("--protocol", "paddle-brpc", "--client_config", tmp_path),
        ("--protocol", "paddle-json", "--body", tmp_path / "body.json"),
    ]:
        status, _, err = bench(server, *flags, "--concurrency", 1)
        assert status == 0, err


@pytest.mark.slow
def test_sequences_are_made_up_with_their_offsets(bench):
    model = paddle_models.lod_model()
    with serving("--model", model) as server:
        paddle = ("--protocol", "paddle-brpc")
        for flags in [(), paddle, (*paddle, "--client_config", model)]:
            status, _, err = bench(server, *flags, "--concurrency", 1)
            assert status == 0, err


def test_failures_are_counted_by_cause_and_end_the_sweep(server, bench):
    status, document, err = bench(server, "--model", "moody", "--body", row_of(7))

    [step] = document["steps"]
    assert (status, step["succeeded"], step["latency_ms"]) == (1, 0, None)
    assert step["errors"][0]["count"] == step["failed"] > 0
    assert "out of luck" in err.splitlines()[-1]


def test_a_limit_that_no_step_meets_fails(server, bench):
    flags = ("--model", "double", "--concurrency", 1, "--p99")

    assert bench(server, *flags, "60s")[1]["best"]["concurrency"] == 1
    status, _, err = bench(server, *flags, "1us")
    assert status == 1
    assert "no step kept p99 within 0.001 ms" in err


def test_the_plot_escapes_names_and_replaces_no_file_unasked(server, bench, tmp_path):
    flags = ("--model", ODD_NAME, "--concurrency", "1,2", "--plot", tmp_path / "plot.svg")

    assert bench(server, *flags)[0] == 0
    picture = ElementTree.parse(tmp_path / "plot.svg")
    assert picture.find("{*}title").text.startswith(ODD_NAME)
    assert len(picture.findall("{*}polyline")) == 4
    assert "--overwrite" in only_line(bench(server, *flags))
    assert bench(server, *flags, "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        ((), "name one with --model"),
        (("--model", "absent"), "absent"),
        (("--model", "double", "--shape", "z:1,4"), "the inputs are ['x']"),
        (("--model", "double", "--shape", "x:1,5"), "try --shape or --inputs"),
        (("--model", "double", "--shape", "x:999999,999999"), "smaller --shape"),
        (("--model", "double", "--inputs", "absent.npz"), "cannot read absent.npz"),
        (("--model", "double", "--body", "{oops"), "is not JSON"),
        (("--protocol", "openai-chat", "--model", "double"), "the first request"),
    ],
)
def test_bad_input_gets_one_line(server, bench, flags, fragment):
    assert fragment in only_line(bench(server, *flags))


@pytest.mark.parametrize("protocol", ["kserve-http", "kserve-grpc", "paddle-brpc", "openai-chat"])
def test_an_absent_or_silent_server_gets_one_line(bench, protocol):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        assert "cannot reach" in only_line(bench(port, "--protocol", protocol))
        silent.listen()
        assert "no answer" in only_line(bench(port, "--protocol", protocol, "--timeout", "50ms"))


def test_a_server_that_stalls_under_load_is_given_up_on(server, bench):
    flags = ("--model", "moody", "--body", row_of(8), "--timeout", "1s")
    status, document, err = bench(server, *flags)

    assert status == 1
    assert [step["errors"][0]["cause"] for step in document["steps"]] == ["deadline"]
    assert err.splitlines()[-1].endswith("1 of 1 requests failed: no answer in 1 s")


def test_a_pipeline_is_loaded_over_http_and_grpc_and_its_err_no_is_a_failure(bench, tmp_path):
    script = """
        class Half(Op):
            def preprocess(self, input_dicts, data_id, log_id):
                [request] = input_dicts.values()
                return {"length": str(len(request["x"]))}, True, None, ""

        serve(Half(name="half", input_ops=[read]))
    """
    with pipelines.running_script(pipelines.write_script(tmp_path, script)) as server:
        for protocol in ("pipeline-http", "pipeline-grpc"):
            flags = ("--protocol", protocol, "--model", "test", "--concurrency", 2)
            status, document, _ = bench(server, *flags, "--body", '{"key":["x"],"value":["4"]}')
            assert status == 0
            assert document["steps"][0]["server"]["compute_ms"] > 0
            assert bench(server, *flags, "--shape", "x:1,4")[0] == 0
            assert "err_no" in only_line(bench(server, *flags, "--shape", "wrong:1,4"))


def test_a_language_model_has_its_tokens_and_first_token_counted(bench):
    with serving("--model", language.tiny(), "--thread", 1) as server:
        for protocol in ("openai-chat", "openai-completions"):
            before = server.metric("npu_serving_generated_tokens_total")
            flags = ("--protocol", protocol, "--max_tokens", 4, "--concurrency", 2)
            status, document, err = bench(server, *flags)

            assert status == 0, err
            [step] = document["steps"]
            made = server.metric("npu_serving_generated_tokens_total") - before
            assert 0 < round(step["tokens_per_second"] * step["seconds"]) <= made
            assert step["first_token_ms"]["p50"] <= step["latency_ms"]["max"]


@pytest.mark.parametrize(
    ("words", "fragment"),
    [
        ("", "give the server's address"),
        ("nowhere", "expected an endpoint"),
        ("--rate 5 --concurrency 2", "not both"),
        ("--concurrency 0", "from 1 to"),
        ("--rate nan", "a rate above 0"),
        ("--p99 20", "with its unit"),
        ("--instances 2", "needs --tune"),
        ("--tune --model m", "--p99"),
        ("--tune --model m --p99 5ms --protocol paddle-brpc --body {}", "does not carry"),
    ],
)
def test_wrong_usage_exits_2(capsys, words, fragment):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *words.split()])
    assert fragment in capsys.readouterr().err
