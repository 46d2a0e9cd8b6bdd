"""API keys and the admin token, through the real clients of each protocol."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import grpc
import numpy as np
import openai
import pytest
from tritonclient.utils import InferenceServerException

from npu_serving.client import Client as PaddleClient
from npu_serving.client import HttpClient
from npu_serving.core.errors import ServingError
from npu_serving.transport.access import Access, AccessRules, Secrets
from npu_serving.transport.brpc_frames import RpcMeta, frame
from tests.support.language import tiny
from tests.support.server import INFERENCE, RefusedError, failed_start, serving
from tests.support.triton import TRANSPORTS, Client, Repository, refused, row, streaming, x_to_y
from tests.support.wire import (
    brpc_frame,
    brpc_replies,
    connected,
    encoded,
    floats,
    grpc_channel,
    over_brpc,
    read_to_end,
)

KEY, OTHER_KEY, ENV_KEY, TOKEN = (f"{word}-{'s3cr3t' * 3}" for word in ("a", "b", "env", "admin"))
FEED = {"x": row(1)}
SPY = """
    def execute(self, requests):
        raise ValueError(f"variables: {[n for n in os.environ if 'KEYS' in n or 'TOKEN' in n]}")
"""
COUNTER = """
    runs = 0

    def execute(self, requests):
        self.runs += 1
        return [reply(y=np.full((1, 4), self.runs, "float32"))]
"""
RELAY = """
    def execute(self, requests):
        inputs = requests[0].inputs()
        return [pb.InferenceRequest(model_name="counter", inputs=inputs).exec()]
"""
SUM = """
    def execute(self, requests):
        self.total = get(requests[0]) + (0 if requests[0].flags() & 1 else self.total)
        return [reply(y=self.total)]
"""
QUOTER = "def execute(self, requests): raise ValueError(get(requests[0]))"
IN_PAIRS = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"


def bearer(secret, **more):
    return {"authorization": f"Bearer {secret}", **more}


@pytest.fixture(scope="module", params=["1", "2"], ids=["alone", "with front ends"])
def server(request, tmp_path_factory):
    repository = Repository(folder := tmp_path_factory.mktemp("access"))
    repository.scale("double", config=x_to_y())
    repository.python("spy", SPY, x_to_y())
    repository.python("counter", COUNTER, x_to_y() + "response_cache { enable: true }")
    repository.python("relay", RELAY, x_to_y())
    repository.python("sum", SUM, x_to_y(rows=1) + "sequence_batching {}")
    repository.python("quoter", QUOTER, x_to_y(rows=2) + IN_PAIRS)
    keys = folder / "keys"
    keys.write_bytes(f"\ufeff# the shop\r\n{KEY}\r\n\r\n{OTHER_KEY}\r\n".encode())
    flags = ["--api_keys_file", keys, "--model-control-mode=explicit", "--load-model=*"]
    flags += ["--default_model=double", "--allow-client-shm", "--log_requests=all"]
    flags += ["--response-cache-byte-size=100000"]
    env = {"NPU_SERVING_ADMIN_TOKEN": TOKEN, "NPU_SERVING_API_KEYS": ENV_KEY}
    with repository.serving(*flags, "--workers", request.param, env=env) as server:
        server.keys = keys
        yield server
        assert b"s3cr3t" not in server.request("GET", "/status", None, bearer(KEY))[1]
    assert "s3cr3t" not in server.log


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_kserve_takes_any_key_or_the_token_and_nothing_else(server, transport):
    client = Client(server, transport)

    for secret in (KEY, ENV_KEY, TOKEN):
        assert client.run("double", FEED, headers=bearer(secret))["y"].tolist() == [[2] * 4]
    with refused(401, "needs an API key"):
        client.run("double", FEED)
    with refused(401, "not one of this server's"):
        client.run("double", FEED, headers=bearer(KEY + "x"))
    with refused(401):
        client.get_model_metadata("double")


def test_a_stream_needs_a_key(server):
    with streaming(server, headers=bearer(KEY)) as (send, receive):
        send("double", FEED)
        assert receive()[0].as_numpy("y").tolist() == [[2] * 4]
    with streaming(server) as (_, receive):
        assert "needs an API key" in receive()[1].message()


@pytest.mark.parametrize("transport", ["brpc", "http", "grpc"])
def test_our_clients_carry_a_key_on_each_of_paddles_transports(server, transport):
    client = PaddleClient() if transport == "brpc" else HttpClient()
    client.connect(f"127.0.0.1:{server.port}")
    if transport == "grpc":
        client.set_use_grpc_client(True)

    with pytest.raises(ServingError, match="needs an API key"):
        client.predict(FEED, batch=True)
    client.set_api_key(KEY)
    assert client.predict(FEED, batch=True)
    client.set_api_key("wrong")
    with pytest.raises(ServingError, match="not one of this server's"):
        client.predict(FEED, batch=True)


def test_brpc_with_no_key_is_told_what_to_use(server):
    with pytest.raises(RefusedError, match=r"1004: .*brpc client cannot send"):
        over_brpc(server, encoded(floats(1, 2, 3, 4)))


def test_brpcs_first_key_stands_for_its_connection(server):
    body = encoded(floats(1, 2, 3, 4))
    with connected(server) as line:
        line.sendall(brpc_frame(body, authentication_data=KEY.encode()) + brpc_frame(body, 2))

        assert [meta.response.error_code for meta, _ in brpc_replies(line, 2)] == [0, 0]


def test_brpc_never_manages(server):
    meta = {"service_name": "GRPCInferenceService", "method_name": "SystemSharedMemoryUnregister"}
    with connected(server) as line:
        line.sendall(frame(RpcMeta(request=meta, authentication_data=KEY.encode())))

        assert "changes the server" in brpc_replies(line, 1)[0][0].response.error_text


def test_openais_client_sends_its_key_as_it_is(server):
    def models(key):
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key) as client:
            return client.models.list()

    assert models(KEY).object == "list"
    with pytest.raises(openai.AuthenticationError, match="not one of this server's"):
        models("wrong")


def test_probes_metrics_and_the_page_need_no_key_and_the_rest_does(server):
    def status(path, method="GET"):
        return server.request(method, path)[0]

    assert {status(path) for path in ("/", "/metrics", "/v2/health/live", "/openapi.json")} == {200}
    assert {status(path) for path in ("/status", "/v2", "/v1/models", "/nothing")} == {401}
    assert status("/", "POST") == status("/page/prediction", "POST") == 401
    assert status("/page/../status") == 404
    assert Client(server, "grpc").is_server_ready()


def test_a_strangers_body_is_refused_before_it_is_sent(server):
    for size in ("Content-Length: 50000000", "Transfer-Encoding: chunked"):
        with connected(server) as line:
            line.sendall(f"POST {INFERENCE} HTTP/1.1\r\n{size}\r\n\r\n".encode())
            answer = read_to_end(line)
        assert answer.startswith(b"HTTP/1.1 401")
        assert b"WWW-Authenticate: Bearer" in answer
    with connected(server) as line:
        line.sendall(brpc_frame(bytes(1 << 20))[:200])
        assert brpc_replies(line, 1)[0][0].response.error_code == 1004
    with grpc_channel(server) as channel, pytest.raises(grpc.RpcError, match="needs an API key"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(bytes(8 << 20))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_key_manages_nothing_even_over_loopback(server, transport):
    client, change = Client(server, transport), {"log_verbose_level": 0}

    with refused(403, "admin token"):
        client.update_log_settings(change, headers=bearer(KEY))
    client.update_log_settings(change, headers=bearer(TOKEN, forwarded="for=192.0.2.1"))


@pytest.mark.parametrize("secrets", [(True, False), (False, True)], ids=["key", "token"])
def test_either_kind_of_secret_ends_the_rights_of_loopback(secrets):
    rules = AccessRules(*(Secrets(given=frozenset([b"a"] * has)) for has in secrets))

    assert not Access(rules).may_manage({}, is_loopback=True)


def test_with_no_secret_only_a_direct_call_over_loopback_manages():
    may_manage = Access(AccessRules()).may_manage

    assert may_manage({}, True) and not may_manage({}, False)
    for host in (b"localhost:9393", b"127.0.0.1", b"[::1]:80", socket.gethostname().encode()):
        assert may_manage({b"host": host}, True)
    for host in (b"rebound.example:9393", b"localhost.example", b"127.0.0.1.example"):
        assert not may_manage({b"host": host}, True)
    for sign in (b"origin", b"x-forwarded-for", b"forwarded", b"x-real-ip"):
        assert not may_manage({sign: b"elsewhere"}, True)


def test_each_refused_call_is_counted_once(server):
    def counts():
        causes = ("unauthenticated", "forbidden", "not_found", "invalid_input")
        return np.array([server.metric("npu_serving_failures_total", cause=c) for c in causes])

    # Once each front end's next refusal has been counted, so have all its earlier ones.
    for _ in range(2):
        with connected(server) as line:
            line.sendall(b"GET /metrics HTTP/1.1\r\nA: %b\r\n\r\n" % (b"a" * 70_000))
            read_to_end(line)
    server.wait_for(lambda: server.metric("npu_serving_failures_total", cause="too_large") == 2)
    before = counts()
    for transport in TRANSPORTS:
        client = Client(server, transport)
        with refused(401):
            client.run("double", FEED)
        with refused(403):
            client.unload_model("double", headers=bearer(KEY))
        with refused(403, "--allow_origin"):
            client.run("double", FEED, headers=bearer(KEY, origin="http://elsewhere.test"))
        with refused(400):
            client.run("double", {"x": row(1, width=3)}, headers=bearer(KEY))
    with pytest.raises(RefusedError):
        over_brpc(server, b"")
    with streaming(server) as (_, receive):
        receive()
    server.request("GET", "/nothing", None, bearer(KEY))

    server.wait_for(lambda: (counts() - before).tolist() == [4, 4, 1, 2], 10)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_key_has_its_own_cached_replies_even_through_another_model(server, transport):
    client = Client(server, transport)

    for value, model in enumerate(["counter", "relay"], 10 * TRANSPORTS.index(transport)):
        feed = {"x": row(value)}
        runs = [
            client.run(model, feed, headers=bearer(key))["y"][0, 0]
            for key in (KEY, ENV_KEY, KEY, ENV_KEY)
        ]
        assert [each - runs[0] for each in runs] == [0, 1, 0, 1]


def test_the_request_cache_is_apart_by_key_from_brpcs_first_call(affine_model):
    flags = ["--model", affine_model, "--request_cache_size=100000"]
    with serving(*flags, env={"NPU_SERVING_API_KEYS": f"{KEY},{OTHER_KEY}"}) as server:
        for key in (KEY, OTHER_KEY, KEY, OTHER_KEY):
            over_brpc(server, encoded(floats(1, 2, 3, 4)), authentication_data=key.encode())

        assert server.metric("npu_serving_requests_total") == 2


def test_a_prompt_is_cached_for_its_own_key_alone():
    def cached(key):
        with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key) as client:
            reply = client.completions.create(model="m", prompt=list(range(5, 25)), max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    flags = ["--model", tiny(), "--model_name=m", "--thread=1"]
    with serving(*flags, env={"NPU_SERVING_API_KEYS": f"{KEY},{OTHER_KEY}"}) as server:
        assert list(map(cached, [KEY, OTHER_KEY, KEY, OTHER_KEY])) == [0, 0, 19, 19]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_another_key_can_neither_go_on_with_a_sequence_nor_restart_it(server, transport):
    def step(key, **flags):
        client = Client(server, transport)
        return client.run("sum", FEED, headers=bearer(key), sequence_id=5, **flags)["y"][0, 0]

    assert step(KEY, sequence_start=True) == 1
    with refused(400, "must specify the START flag"):
        step(ENV_KEY, sequence_end=True)
    with refused(400, "is in use"):
        step(ENV_KEY, sequence_start=True)
    assert step(KEY, sequence_end=True) == 2
    assert step(ENV_KEY, sequence_start=True, sequence_end=True) == 1


@pytest.mark.parametrize(("other", "is_told"), [(KEY, True), (ENV_KEY, False)])
def test_a_batchs_error_is_told_only_if_one_key_sent_all_of_it(server, other, is_told):
    def error(key):
        with pytest.raises(InferenceServerException) as caught:
            Client(server, "http").run("quoter", {"x": row(8642)}, headers=bearer(key))
        return caught.value.message()

    with ThreadPoolExecutor(2) as pool:
        assert ["8642" in each for each in pool.map(error, [KEY, other])] == [is_told] * 2


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_stranger_cannot_see_or_use_a_registered_region(server, transport):
    client, memory = Client(server, transport), SharedMemory(create=True, size=16)
    local, stranger = bearer(TOKEN), bearer(KEY)
    given = client.library.InferInput("x", [1, 4], "FP32")
    given.set_shared_memory("mine", 16)
    try:
        client.register_system_shared_memory("mine", memory.name, 16, headers=local)

        assert client.infer("double", [given], headers=local).as_numpy("y").shape == (1, 4)
        with refused(404, "Unable to find system shared memory region"):
            client.infer("double", [given], headers=stranger)
        assert not client.document("get_system_shared_memory_status", headers=stranger)
    finally:
        client.unregister_system_shared_memory(headers=local)
        memory.unlink()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_model_inherits_no_secret_and_its_error_has_no_traceback(server, transport):
    inherited = [name for name in os.environ if "KEYS" in name or "TOKEN" in name]
    with pytest.raises(InferenceServerException) as caught:
        Client(server, transport).run("spy", FEED, headers=bearer(KEY))

    assert f"variables: {inherited}" in caught.value.message()
    assert "Traceback" not in caught.value.message()
    assert "model.py" not in caught.value.message()


def test_a_key_is_withdrawn_by_editing_its_file_and_a_broken_file_changes_nothing(server):
    def statuses(key):
        return {server.request("GET", "/v2", None, bearer(key))[0] for _ in range(2)}

    assert statuses(OTHER_KEY) == {200}
    server.keys.write_text(KEY)
    server.wait_for(lambda: statuses(OTHER_KEY) == {401})
    server.keys.write_text("")
    server.wait_for(lambda: statuses(KEY) and "stays in force" in server.log)
    assert (statuses(KEY), statuses(OTHER_KEY)) == ({200}, {401})


def test_a_key_in_a_query_is_neither_taken_nor_repeated(server):
    assert server.request("GET", f"/status?api_key={KEY}")[0] == 401
    status, body = server.request("GET", f"/nothing?api_key={KEY}", None, bearer(KEY))
    assert (status, json.loads(body)) == (404, {"error": "nothing is served at '/nothing'"})


def test_a_weak_or_empty_secret_stops_the_start_and_is_not_shown(affine_model, tmp_path):
    (tmp_path / "token").write_text("hunter2\n")

    line = failed_start("--model", affine_model, "--admin_token_file", tmp_path / "token")
    assert "16 or more ASCII characters" in line
    assert "hunter2" not in line
    line = failed_start("--model", affine_model, env={"NPU_SERVING_API_KEYS": ""})
    assert "$NPU_SERVING_API_KEYS must hold" in line
