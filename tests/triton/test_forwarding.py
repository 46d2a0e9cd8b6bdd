"""Headers that match a forward pattern become a request's parameters."""

import json
from contextlib import closing

import pytest

from npu_serving.core.errors import ServingError
from npu_serving.settings.flags import Settings
from npu_serving.settings.server_options import _forward_pattern
from npu_serving.transport.access import Access, AccessRules, Secrets
from npu_serving.transport.secrets import digest
from tests.fast_path.bursts import kserve
from tests.support.language import tiny
from tests.support.triton import (
    TRANSPORTS,
    Client,
    Repository,
    ensemble,
    refused,
    row,
    streaming,
    tensor,
)
from tests.support.wire import connected, read_to_end

KEY, OTHER_KEY, TOKEN = (f"{each}-Zq7v0Lx2Tn9Rb4Wc8Hd1" for each in ("k1", "k2", "ad"))
BEARER = {"authorization": f"Bearer {KEY}"}
X = {"x": row(1)}
ECHO = """
    def execute(self, requests):
        return [reply(y=np.array([each.parameters()], object)) for each in requests]
"""


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "with_front_ends"])
def server(request, tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("forwarding"))
    ends = tensor("input", "x", dims=(1, 4)) + tensor("output", "y", "STRING", (1,))
    repository.python("echo", ECHO, ends + "response_cache { enable: true }")
    repository.scale("twice", 2, "max_batch_size: 8 dynamic_batching {}")
    flags = ["--http-header-forward-pattern=shop-|auth|^timeout", "--workers", request.param]
    flags += ["--grpc-header-forward-pattern=.*", "--cache-config=local,size=100000"]
    env = {"NPU_SERVING_API_KEYS": f"{KEY},{OTHER_KEY}", "NPU_SERVING_ADMIN_TOKEN": TOKEN}
    with repository.serving(*flags, "--log_requests=all", env=env) as server:
        yield server
    assert not any(secret in server.log for secret in (KEY, OTHER_KEY, TOKEN))


def parameters(server, transport, headers, **how):
    [text] = Client(server, transport).run("echo", X, headers=BEARER | headers, **how)["y"]
    return {name: value for name, value in json.loads(text).items() if name != "user-agent"}


def test_over_http_any_part_of_a_name_matches_in_any_case_and_keeps_its_spelling(server):
    headers = BEARER | {"X-Shop-Name": "茶".encode(), "X-Other": "1"}
    for path, document, find in [
        ("infer", kserve(1, 2, 3, 4), lambda reply: reply["outputs"][0]["data"][0]),
        ("generate", {"x": [1, 2, 3, 4]}, lambda reply: reply["y"]),
    ]:
        for more in ({}, {"Expect": "100-continue"}, {"Upgrade": "h2c", "Connection": "Upgrade"}):
            body = json.dumps(document)
            _, reply = server.request("POST", f"/v2/models/echo/{path}", body, headers | more)
            assert json.loads(find(json.loads(reply))) == {"X-Shop-Name": "茶"}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_header_wins_over_a_parameter_and_is_part_of_the_caches_key(server, transport):
    for shop in "aba":
        given = parameters(server, transport, {"shop-id": shop}, parameters={"shop-id": 0, "n": 1})
        assert given == {"shop-id": shop, "n": 1}


def test_of_a_repeated_header_only_the_last_is_forwarded_and_a_trailer_never(server):
    body = json.dumps({"x": [1, 2, 3, 4]})
    lines = ["POST /v2/models/echo/generate HTTP/1.1", f"Authorization: Bearer {KEY}"]
    lines += ["SHOP-ID: first", "Shop-Id: last", "Connection: close", "Transfer-Encoding: chunked"]
    lines += ["", f"{len(body):x}", body, "0", "Shop-Id: trailer", "", ""]

    with connected(server) as connection:
        connection.sendall("\r\n".join(lines).encode())
        reply = json.loads(read_to_end(connection).partition(b"\r\n\r\n")[2])

    assert json.loads(reply["y"]) == {"Shop-Id": "last"}


def test_binary_metadata_is_decoded(server):
    given = parameters(server, "grpc", {"shop-bin": b"ab", "key-bin": KEY.encode()})

    assert given == {"shop-bin": "ab"}


def test_a_streams_headers_go_with_each_of_its_messages(server):
    with streaming(server, headers=BEARER | {"shop-id": "a"}) as (send, receive):
        for _ in range(2):
            send("echo", X)
            assert json.loads(receive()[0].as_numpy("y")[0])["shop-id"] == "a"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_servers_keys_and_token_never_reach_a_model(server, transport):
    copies = {"shop-key": KEY, "shop-auth": f"Bearer {TOKEN}", "shop-jar": f"a=b; k={OTHER_KEY}"}

    assert parameters(server, transport, copies | {"shop-id": "a"}) == {"shop-id": "a"}


def test_an_authorization_that_is_not_the_servers_is_no_secret():
    only_token = Access(
        AccessRules(admin_tokens=Secrets(given=frozenset({digest(TOKEN.encode())})))
    )
    for secret, is_secret in [(TOKEN, True), (KEY, False)]:
        value = f"Bearer {secret}".encode()
        assert only_token.is_secret(value, {b"authorization": value}) is is_secret


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_reserved_name_is_refused_even_where_the_fast_path_would_serve(server, transport):
    client = Client(server, transport)
    with closing(client.connect()) as connection:
        for _ in range(4):
            connection.infer("twice", client.inputs(X), headers={**BEARER})
        with refused(400, "'timeout' is reserved"):
            connection.infer("twice", client.inputs(X), headers=BEARER | {"timeout": "1"})


def test_a_language_model_takes_no_header_for_a_sampling_parameter(tmp_path):
    repository = Repository(tmp_path)
    repository.copy("llama", tiny(), 'backend: "llm"')
    ends = tensor("input", "text_input", "STRING", (1,)) + tensor("output", "y", "STRING", (-1,))
    step = "llama", {"text_input": "text_input"}, {"text_output": "y"}
    repository.add("chat", ends + ensemble(step))
    body = json.dumps({"text_input": "Hi", "max_new_tokens": 2})

    with repository.serving("--http-header-forward-pattern=shop-") as server:
        for model in ("llama", "chat"):
            path = f"/v2/models/{model}/generate"
            status, reply = server.request("POST", path, body, {"shop-id": "a"})
            assert status == 200, reply


def test_a_pattern_may_ask_for_exact_case_and_must_be_valid():
    def pattern(text):
        return _forward_pattern(Settings(http_header_forward_pattern=("first", text)), "http")

    assert pattern("(?-i)Shop").search("X-Shop") and not pattern("(?-i)Shop").search("x-shop")
    with pytest.raises(ServingError, match=r"--http-header-forward-pattern '\*' is no regular"):
        pattern("*")
