import asyncio
import socketserver
from collections import Counter

import pytest

from npu_serving.client import Cause, Client, ServingError
from tests.client.modes import MODES, arrays, connected
from tests.client.peers import brpc_peer, held_port, listening, response
from tests.support.paddle_models import linear_model
from tests.support.server import serving

FEED = {"x": [0.0] * 13}


def failure(client):
    with pytest.raises(ServingError) as raised:
        client.predict(FEED)
    return raised.value


def price(client):
    return arrays(client, FEED)["price"].item()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_restarted_server_is_reached_with_no_error_and_no_retry_spent(how):
    with serving("--model", linear_model()) as first:
        clients = [connected(mode, first.port) for mode in MODES]
        assert [price(client) for client in clients] == [0.5] * 4
        getattr(first.process, how)()
        first.process.wait()

    with serving("--model", linear_model(), "--port", first.port):
        for client in clients:
            client.set_max_retries(0)
            assert price(client) == 0.5


def test_an_absent_server_is_named(mode):
    with held_port(listens=False) as held:
        port = held.getsockname()[1]
        error = failure(connected(mode, port))

    assert error.cause is Cause.UNAVAILABLE
    assert f"cannot reach 127.0.0.1:{port} (Connection refused)" in error.message


def test_an_absent_server_among_several_fails_no_call(linear, mode):
    with held_port(listens=False) as held:
        client = connected(mode, held.getsockname()[1], linear.port)
        client.set_max_retries(0)

        assert [price(client) for _ in range(4)] == [0.5] * 4


def test_a_server_that_hangs_up_is_tried_again_as_often_as_asked():
    visits = []

    class HangsUp(socketserver.BaseRequestHandler):
        def handle(self):
            visits.append(self.request.recv(1000))

    with listening(HangsUp) as port:
        client = connected("brpc", port)
        client.set_max_retries(3)

        assert failure(client).cause is Cause.UNAVAILABLE
    assert len(visits) == 4


def test_equal_servers_take_turns():
    with brpc_peer(lambda *_: response(1)) as one, brpc_peer(lambda *_: response(2)) as two:
        client = connected("brpc", one, two)

        assert Counter(price(client) for _ in range(10)) == {1: 5, 2: 5}


@pytest.mark.parametrize("code", [11, 2003, 2004])
def test_a_busy_or_stopping_server_passes_its_call_to_the_next(code):
    with brpc_peer(lambda *_: (code, "not now")) as busy, brpc_peer(lambda *_: response(2)) as free:
        client = connected("brpc", busy, free)

        assert [price(client) for _ in range(4)] == [2] * 4


@pytest.mark.parametrize(("code", "tries"), [(1003, 1), (2001, 1), (11, 2)])
def test_a_refused_call_never_goes_to_the_same_server_again(code, tries):
    calls = []

    def refuse(meta, _):
        calls.append(meta)
        return code, "no"

    with brpc_peer(refuse) as one, brpc_peer(refuse) as two:
        assert failure(connected("brpc", one, two)).message == "no"
    assert len(calls) == tries


def test_variants_share_the_calls_by_weight_and_tag_their_answers():
    with brpc_peer(lambda *_: response(1)) as one, brpc_peer(lambda *_: response(2)) as two:
        client = Client()
        client.add_variant("old", [f"127.0.0.1:{one}"], 90)
        client.add_variant("new", [f"127.0.0.1:{two}"], "10")
        client.add_variant("off", [f"127.0.0.1:{two}"], 0)
        client.connect()
        replies = [client.predict(FEED, need_variant_tag=True) for _ in range(400)]

    counts = Counter((tag, outputs["price"].item()) for outputs, tag in replies)
    assert set(counts) == {("old", 1), ("new", 2)}
    assert counts["old", 1] > 2 * counts["new", 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_silent_server_ends_in_a_timeout(mode, is_async):
    with held_port(listens=True) as held:
        client = connected(mode, held.getsockname()[1], is_async=is_async)
        client.set_timeout_ms(50)
        with pytest.raises(ServingError, match=r"no answer from .* in 50 ms") as raised:
            asyncio.run(client.predict(FEED)) if is_async else client.predict(FEED)

    assert raised.value.cause is Cause.DEADLINE


def test_a_cancelled_call_hangs_up_so_that_the_server_can_drop_its_work(mode):
    async def cancel_once_it_has_arrived(held):
        loop = asyncio.get_running_loop()
        async with connected(mode, held.getsockname()[1], is_async=True) as client:
            call = asyncio.create_task(client.predict(FEED))
            accepted, _ = await loop.sock_accept(held)
            with accepted:
                assert await loop.sock_recv(accepted, 1)
                call.cancel()
                while await loop.sock_recv(accepted, 10_000):
                    pass
        return call

    with held_port(listens=True) as held:
        held.setblocking(False)
        call = asyncio.run(asyncio.wait_for(cancel_once_it_has_arrived(held), 15))

    assert call.cancelled()


def test_a_port_that_speaks_something_else_gives_an_error(mode):
    class Greets(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(10_000)
            self.request.sendall(b"220 this is a mail server\r\n")

    with listening(Greets) as port:
        error = failure(connected(mode, port))

    assert "check" in error.message
    assert error.cause is (Cause.UNAVAILABLE if mode == "grpc" else Cause.INTERNAL)


def test_max_body_size_bounds_requests(linear, mode):
    client = connected(mode, linear.port)
    client.set_max_body_size(20)

    error = failure(client)

    assert error.cause is Cause.TOO_LARGE
    assert "request is past 20 bytes" in error.message
