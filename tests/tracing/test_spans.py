"""The spans of a repository's models, on every protocol, with and without front ends."""

import json
import shutil

import numpy as np
import pytest

from tests.fast_path.bursts import burst, first_outputs, kserve
from tests.support import wire
from tests.support.collector import CALLERS_SPAN, RUNS, new_trace
from tests.support.language import tiny
from tests.support.server import INFERENCE, as_json, wait_until
from tests.support.triton import (
    TRANSPORTS,
    Client,
    Repository,
    ensemble,
    refused,
    row,
    streaming,
    x_to_y,
)

X = {"x": row(1)}
TWICE = f"InferRequest(twice({RUNS}))"
ON_CPU = "instance_group { kind: KIND_CPU count: 1 }\n"
SECRET = "my-password-4711"
CALLS_TWICE = f"""
    def execute(self, requests):
        [request] = requests
        asked = json.loads(request.parameters())
        if asked.get("fails"):
            raise ValueError("{SECRET}")
        how = {{"trace": request.trace()}} if asked.get("passes_trace") else {{}}
        call = pb.InferenceRequest(
            model_name="twice", inputs=request.inputs(), requested_output_names=["y"], **how
        )
        outputs, context = call.exec().output_tensors(), str(request.trace().get_context())
        return [pb.InferenceResponse(outputs, parameters={{"context": context}})]
"""


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "with_front_ends"])
def server(request, tmp_path_factory, collector):
    repository = Repository(tmp_path_factory.mktemp("traced"))
    repository.scale("twice", 2, x_to_y() + ON_CPU + "dynamic_batching {}")
    waits = "dynamic_batching { max_queue_delay_microseconds: 60000000 preferred_batch_size: 2 %s }"
    repository.scale("in_pairs", 3, x_to_y() + ON_CPU + waits % "")
    expires = "default_queue_policy { default_timeout_microseconds: 1000 }"
    repository.scale("expires", 3, x_to_y() + ON_CPU + waits % expires)
    repository.python("caller", CALLS_TWICE, x_to_y() + ON_CPU)
    steps = [("twice", {"x": "x"}, {"y": "mid"}), ("caller", {"x": "mid"}, {"y": "y"})]
    repository.add("both", x_to_y() + ensemble(*steps))
    repository.copy("llama", tiny(), f'backend: "llm" {ON_CPU}')
    takes = "(int64[N, L] input_ids, int64[N, L] attention_mask)"
    gives = "(float[N, L] sentence_embedding) { sentence_embedding = Cast<to = 1>(input_ids) }"
    shutil.copy(tiny() / "tokenizer.json", repository.onnx("encoder", f"{takes} => {gives}").parent)
    flags = collector.flags("opentelemetry,resource=team=vision")
    flags += ["--workers", request.param, "--default_model=twice", "--log_bodies"]
    with repository.serving(*flags) as server:
        yield server


def post(server, path, document, headers):
    return server.request("POST", path, json.dumps(document), headers)[0]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_request_has_tritons_spans_and_attributes_inside_its_callers_trace(
    server, collector, transport
):
    trace, headers = new_trace()
    headers |= {"tracestate": "shop=a1", "x-request-id": "log-7"}
    Client(server, transport).run("twice", X, headers=headers, request_id="mine")

    spans = collector.expect(trace, TWICE)
    root, model = spans["InferRequest"], spans["twice"]
    assert (root.parent, root.message.trace_state) == (CALLERS_SPAN, "shop=a1")
    assert root.attributes["npu_serving.request_id"] == "log-7"
    assert model.attributes.pop("triton.trace_id") > 0
    assert model.attributes == {
        "triton.model_name": "twice",
        "triton.model_version": 1,
        "triton.request_id": "mine",
        "triton.trace_parent_id": 0,
    }
    assert [e.name for e in model.message.events] == ["REQUEST_START", "QUEUE_START", "REQUEST_END"]
    assert [e.name for e in spans["compute"].message.events] == ["COMPUTE_START", "COMPUTE_END"]
    assert spans["run"].attributes == {"npu_serving.device": "cpu"}
    assert {"service.name": "triton-inference-server", "team": "vision"}.items() <= (
        root.resource.items()
    )
    assert not any(each.error for each in spans.values())
    nested = [spans[name].message for name in ("InferRequest", "twice", "compute", "batch", "run")]
    times = [each.start_time_unix_nano for each in nested]
    times += [each.end_time_unix_nano for each in reversed(nested)]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("path", "document"),
    [
        (INFERENCE, as_json(X)),
        ("/v2/models/twice/generate", {"x": [1, 2, 3, 4]}),
        ("/v2/models/twice/generate_stream", {"x": [1, 2, 3, 4]}),
    ],
)
def test_the_other_http_routes_are_traced_alike(server, collector, path, document):
    trace, headers = new_trace()
    assert post(server, path, document, headers) == 200

    root = collector.expect(trace, TWICE)["InferRequest"]
    assert root.attributes["npu_serving.route"] == f"POST {path}"


def test_paddles_grpc_calls_are_traced_alike(server, collector):
    trace, headers = new_trace()
    wire.over_grpc(server, wire.encoded(wire.floats(1, 2, 3, 4)), metadata=list(headers.items()))

    collector.expect(trace, TWICE)


def test_each_message_of_a_stream_is_a_request_of_its_own(server, collector):
    trace, headers = new_trace()
    with streaming(server, headers=headers) as (send, receive):
        for _ in range(2):
            send("twice", X)
            assert receive()[1] is None

        collector.expect(trace, f"{TWICE} {TWICE}")


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("/v1/completions", {"model": "llama", "prompt": SECRET, "max_tokens": 2}),
        ("/v1/completions", {"model": "llama", "prompt": SECRET, "max_tokens": 2, "stream": True}),
        ("/v2/models/llama/generate", {"text_input": SECRET, "max_tokens": 2}),
    ],
)
def test_a_generation_is_traced_without_its_prompt(server, collector, path, document):
    trace, headers = new_trace()
    assert post(server, path, document, headers) == 200

    collector.expect(trace, "InferRequest(llama(compute))")
    assert SECRET.encode() not in b"".join(collector.bodies)


def test_a_call_that_makes_several_requests_has_one_trace(server, collector):
    trace, headers = new_trace()
    assert post(server, "/v1/embeddings", {"model": "encoder", "input": ["a", "b"]}, headers) == 200

    [root] = wait_until(lambda: collector.named("InferRequest", trace))
    assert [each.parent for each in collector.named("encoder", trace)] == [root.id] * 2


def test_an_ensembles_steps_and_a_models_own_calls_are_children_of_their_caller(server, collector):
    trace, headers = new_trace()
    Client(server, "grpc").run("both", X, headers=headers, parameters={"passes_trace": True})

    collector.expect(trace, f"InferRequest(both(twice({RUNS}) caller({RUNS} twice({RUNS}))))")
    by_id = {each.id: each for each in collector.spans}
    for step in (*collector.named("twice", trace), *collector.named("caller", trace)):
        parents = by_id[step.parent].attributes["triton.trace_id"]
        assert step.attributes["triton.trace_parent_id"] == parents


def test_a_python_model_gets_its_spans_context_or_none(server, collector):
    client, (trace, headers) = Client(server, "http"), new_trace()

    def context(**how):
        return client.infer("caller", client.inputs(X), **how).get_response()["parameters"][
            "context"
        ]

    given = json.loads(context(headers=headers | {"tracestate": "shop=a1"}))
    span = collector.expect(trace, f"InferRequest(caller({RUNS}))")["caller"]
    assert given == {"traceparent": f"00-{trace}-{span.id}-01", "tracestate": "shop=a1"}
    assert context(parameters={"passes_trace": True}) == "None"


def test_requests_that_run_together_share_one_batch_span(server, collector):
    client, traces = Client(server, "http"), dict(new_trace() for _ in range(2))
    sent = [client.connect() for _ in traces]
    calls = [
        each.async_infer("in_pairs", client.inputs(X), headers=headers)
        for each, headers in zip(sent, traces.values(), strict=True)
    ]
    for call, each in zip(calls, sent, strict=True):
        call.get_result()
        each.close()

    wait_until(lambda: all(collector.named("InferRequest", trace) for trace in traces))
    [batch] = [span for trace in traces for span in collector.named("batch", trace)]
    [other] = collector.named("compute", *traces.keys() - {batch.trace})
    assert batch.attributes == {"npu_serving.batch.requests": 2, "npu_serving.batch.rows": 2}
    assert other.attributes == batch.attributes
    assert [link.span_id.hex() for link in batch.message.links] == [other.id]
    assert [link.span_id.hex() for link in other.message.links] == [batch.id]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_failure_marks_its_spans_with_its_cause_and_never_its_message(
    server, collector, transport
):
    trace, headers = new_trace()
    with refused(500, SECRET):
        Client(server, transport).run("both", X, headers=headers, parameters={"fails": True})

    spans = collector.expect(trace, f"InferRequest(both(twice({RUNS}) caller({RUNS})))")
    errors = {name: spans[name].error for name in ("InferRequest", "both", "twice", "caller")}
    assert errors == dict.fromkeys(errors, "internal") | {"twice": None}
    assert spans["compute"].attributes["error.type"] == "internal"
    assert SECRET.encode() not in b"".join(collector.bodies)


def test_a_request_that_expires_in_its_queue_has_a_failed_queue_span(server, collector):
    trace, headers = new_trace()
    with refused(503):
        Client(server, "http").run("expires", X, headers=headers)

    assert collector.expect(trace, "InferRequest(expires(queue))")["queue"].error


@pytest.mark.parametrize(
    ("path", "document", "error"),
    [
        ("/v2/models/absent/infer", kserve(1), "not_found"),
        ("/v2/models/twice/infer", {"inputs": SECRET}, "invalid_input"),
        ("/v1/chat/completions", {"model": "absent"}, "404"),
    ],
)
def test_a_call_that_reaches_no_model_has_a_failed_span(server, collector, path, document, error):
    trace, headers = new_trace()
    assert post(server, path, document, headers) in (400, 404)

    assert collector.expect(trace, "InferRequest")["InferRequest"].error == error


def test_a_bad_header_is_ignored_and_a_context_that_was_not_sampled_is_traced(server, collector):
    def roots():
        return len(collector.named("InferRequest"))

    before, (trace, headers) = roots(), new_trace(flags="00")
    good = headers["traceparent"]
    for bad in ("", "x", good[:-1], good.replace(trace, "0" * 32), "ff" + good[2:], "é" * 55):
        assert (
            post(server, "/v2/models/twice/infer", kserve(1, 2, 3, 4), {"traceparent": bad}) == 200
        )
    assert server.request("GET", "/v2/models/absent", headers=headers)[0] == 404
    Client(server, "http").run("twice", X, headers=headers | {"tracestate": f"{SECRET} is no pair"})

    assert collector.expect(trace, TWICE)["InferRequest"].message.trace_state == ""
    assert roots() == before + 1
    assert SECRET + " is no pair" not in server.log


def test_the_rate_counts_requests_of_the_fast_path_and_of_brpc(server, collector):
    client, before = Client(server, "http"), len(collector.named("InferRequest"))
    for _ in range(3):  # So that it learns a template.
        burst(server, "/v2/models/twice/infer", [kserve(1, 2, 3, 4)])
    client.update_trace_settings("twice", {"trace_rate": "4"})
    try:
        replies = burst(server, "/v2/models/twice/infer", [kserve(n, 2, 3, 4) for n in range(12)])
        for _ in range(4):
            wire.over_brpc(server, wire.encoded(wire.floats(1, 2, 3, 4)))
    finally:
        client.update_trace_settings("twice", {"trace_rate": None})

    assert np.array(first_outputs(replies))[:, 0].tolist() == list(range(0, 24, 2))
    wait_until(lambda: len(collector.named("InferRequest")) >= before + 4)
    roots = collector.named("InferRequest")[before:]
    routes = [each.attributes["npu_serving.route"].rpartition("/")[2] for each in roots]
    assert routes == ["infer", "infer", "infer", "inference"]
    outlines = {collector.outline(each.trace).replace("(batch(run))", "") for each in roots}
    assert outlines == {"InferRequest(twice(queue compute))"}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_settings_are_read_and_changed_with_tritons_client(server, collector, transport):
    client = Client(server, transport)

    def settings(method, *arguments):
        document = client.document(method, *arguments)
        if transport == "http":
            return document | {"trace_level": document["trace_level"][0]}
        return {name: each["value"][0] for name, each in document["settings"].items()}

    usual = settings("get_trace_settings")
    assert usual == {
        "trace_level": "TIMESTAMPS",
        "trace_rate": "0",
        "trace_count": "-1",
        "trace_mode": "opentelemetry",
        "url": collector.url,
        "resource": "team=vision",
        "bsp_max_queue_size": "2048",
        "bsp_schedule_delay": "10",
        "bsp_max_export_batch_size": "512",
    }
    off = settings("update_trace_settings", "both", {"trace_level": ["OFF"], "trace_count": "3"})
    assert off == usual | {"trace_level": "OFF", "trace_count": "3"}
    for wrong in ({"trace_rate": "x"}, {"trace_count": "-2"}, {"trace_level": ["OFF", "TENSORS"]}):
        with refused(400, *wrong):
            client.update_trace_settings("both", wrong)
    with refused(400, "unknown model"):
        client.get_trace_settings("absent")
    with refused(403):
        client.update_trace_settings("both", {"trace_rate": "1"}, {"x-forwarded-for": "10.0.0.1"})
    assert settings("get_trace_settings", "both") == off
    cleared = dict.fromkeys(["trace_level", "trace_count"])
    assert settings("update_trace_settings", "both", cleared) == usual
