import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

from tests.fast_path.bursts import burst, first_outputs, kserve
from tests.support.language import tiny
from tests.support.server import serving, wait_until
from tests.support.triton import (
    GATED,
    TRANSPORTS,
    Client,
    Gate,
    Repository,
    refused,
    row,
    streaming,
    x_to_y,
)
from tests.support.wire import TRANSPORTS as PADDLES_TRANSPORTS
from tests.support.wire import connected, encoded, first_floats, floats

RUNNING_SUM = """
    sums = {}

    def execute(self, requests):
        for request in requests:
            key = request.correlation_id()
            self.sums[key] = self.sums.get(key, 0) + get(request)
        return [reply(y=self.sums[request.correlation_id()]) for request in requests]
"""
ONE_MAY_WAIT = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"


def fronts(server):
    def is_front(process):
        try:
            return "npu_serving.server.fronts.front_main" in process.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_front, server.descendants))


def clients_of(process):
    return [each for each in process.net_connections("tcp") if each.raddr]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("workers"))
    repository.scale("double", 2, x_to_y() + "dynamic_batching {}")
    repository.scale("spare", 3, width=100_000)
    repository.python("gated", GATED, x_to_y(rows=1) + ONE_MAY_WAIT)
    repository.python("sum", RUNNING_SUM, x_to_y() + "sequence_batching {}")
    flags = ["--model-control-mode=explicit", "--load-model=*", "--default_model=double"]
    with repository.serving("--workers", 2, *flags) as server:
        yield server
    assert "Traceback" not in server.log


def test_connections_are_dealt_out_evenly_and_the_main_process_keeps_none(server):
    wait_until(lambda: not any(map(clients_of, fronts(server))))
    with ExitStack() as opened:
        for _ in range(6):
            opened.enter_context(connected(server))

        wait_until(lambda: [len(clients_of(each)) for each in fronts(server)] == [3, 3])
        wait_until(lambda: not clients_of(psutil.Process(server.process.pid)))


@pytest.mark.parametrize("send", PADDLES_TRANSPORTS.values(), ids=PADDLES_TRANSPORTS)
def test_every_transport_is_served(server, send):
    assert first_floats(send(server, encoded(floats(1, 2, 3, 4)))) == [2, 4, 6, 8]


def test_answers_stay_apart_and_statistics_count_every_front_end(server):
    def ask(start):
        values = range(start, start + 30)
        replies = burst(server, "/v2/models/double/infer", [kserve(*[v] * 4) for v in values])
        assert first_outputs(replies) == [[2 * value] * 4 for value in values]

    before = Client(server, "http").count("double", "success")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(0, 800, 100)))

    assert Client(server, "grpc").count("double", "success") == before + 240


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_model_control_and_large_tensors_reach_through_any_front_end(server, transport):
    client, x = Client(server, transport), np.arange(800_000, dtype="float32").reshape(8, -1)

    client.unload_model("spare")
    for _ in range(2):
        with refused(404):
            client.run("spare", {"x": x[:1]})
    client.load_model("spare")

    for _ in range(2):
        assert np.array_equal(client.run("spare", {"x": x[:4]})["y"], 3 * x[:4])


def test_a_web_page_still_cannot_change_the_server(server):
    origin = {"Origin": "http://example.test"}

    assert server.request("POST", "/v2/repository/models/spare/unload", b"", origin)[0] == 403


def test_a_sequence_goes_on_whichever_front_end_takes_each_step(server):
    def step(at):
        flags = {"sequence_id": 7, "sequence_start": at == 1, "sequence_end": at == 4}
        return Client(server, TRANSPORTS[at // 3]).run("sum", {"x": row(at)}, **flags)["y"][0, 0]

    assert list(map(step, range(1, 5))) == [1, 3, 6, 10]


def test_a_stream_is_answered_in_order(server):
    with streaming(server) as (send, receive):
        for value in range(20):
            send("double", {"x": row(value)})

        assert [receive()[0].as_numpy("y")[0, 0] for _ in range(20)] == list(range(0, 40, 2))


def test_one_queue_bounds_all_and_forgets_a_caller_that_left(server, tmp_path):
    client, gate = Client(server, "http"), Gate(tmp_path)
    held = gate.hold(client, "gated")
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as leaving:
        leaving.request("POST", "/v2/models/gated/infer", json.dumps(kserve(1, 2, 3, 4)))
        client.wait_for_queue("gated", 1)
        for _ in range(2):
            with refused(503, "maximum queue size"):
                client.run("gated", {"x": row(1)})

    client.wait_for_queue("gated", 0)
    gate.open()
    assert held.result()["y"].tolist() == [[1] * 4]


def test_a_probe_that_stops_writing_is_still_answered(server):
    with connected(server) as connection, connection.makefile("rb") as stream:
        connection.sendall(b"GET /v2/health/ready HTTP/1.1\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)

        assert stream.read().startswith(b"HTTP/1.1 200")


def test_front_ends_take_no_more_than_the_main_process_does(server):
    size = 1 << 20
    request = b"POST /none HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (size, bytes(size))
    with connected(server) as connection, ExitStack() as paused:
        connection.sendall(request)
        assert connection.recv(100).startswith(b"HTTP/1.1 404")
        server.process.send_signal(signal.SIGSTOP)
        paused.callback(server.process.send_signal, signal.SIGCONT)
        connection.settimeout(1)

        with pytest.raises(TimeoutError):
            for _ in range(100):
                connection.sendall(request)


def test_killed_front_ends_are_replaced_and_the_server_answers_meanwhile(server):
    killed = fronts(server)
    for each in killed:
        each.kill()
    server.wait_for(lambda: server.log.count("a front end was killed by SIGKILL") == 2)

    assert server.is_ready()
    wait_until(lambda: len(set(fronts(server)) - set(killed)) == 2)
    assert Client(server, "grpc").run("double", {"x": row(1)})["y"].tolist() == [[2] * 4]


def test_sigterm_answers_what_a_front_end_had_accepted_and_leaves_none(tmp_path):
    repository, gate = Repository(tmp_path), Gate(tmp_path)
    repository.python("gated", GATED, x_to_y())
    with repository.serving("--workers", 2) as server:
        held, started = gate.hold(Client(server, "grpc"), "gated"), fronts(server)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.is_ready())
        gate.open()

        assert held.result()["y"].tolist() == [[1] * 4]
        assert server.process.wait(60) == 0
    assert len(started) == 2
    assert not any(each.is_running() for each in started)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_a_reply_larger_than_the_http2_window_arrive_whole(tmp_path, workers):
    repository, gate = Repository(tmp_path), Gate(tmp_path)
    wide = GATED.replace("y=get(request)", "y=np.ones((1, 10_000_000), 'float32')")
    repository.python("gated", wide, x_to_y(dims=[-1]))
    with repository.serving("--workers", workers) as server:
        held = gate.hold(Client(server, "grpc"), "gated")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not server.is_ready())
        gate.open()

        assert held.result()["y"].shape == (1, 10_000_000)
        assert server.process.wait(60) == 0


def test_streamed_text_is_the_same_as_whole_text():
    ask = {"model": "llama", "prompt": "Hello", "max_tokens": 12, "temperature": 0}
    with serving("--model", tiny(), "--workers", 2, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        whole = server.post_json(ask, "/v1/completions")[1]["choices"][0]["text"]
        _, events = server.request("POST", "/v1/completions", json.dumps(ask | {"stream": True}))

    *chunks, end = [line.removeprefix(b"data: ") for line in events.split(b"\n\n") if line]
    assert end == b"[DONE]"
    assert whole == "".join(json.loads(each)["choices"][0]["text"] for each in chunks) != ""
