import asyncio
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from npu_serving.client import Cause, Client, HttpClient, ServingError
from tests.client.modes import arrays, as_arrays, connected
from tests.support import paddle_models as models
from tests.support.paths import shared
from tests.support.server import serving

ROWS = np.random.default_rng(0).random((200, 13), np.float32)


@pytest.fixture(scope="module")
def many_types():
    with serving("--model", models.many_types_model()) as server:
        yield server


@pytest.fixture(scope="module")
def sequences():
    with serving("--model", models.lod_model(), "--max_body_size", 64 << 20) as server:
        yield server


def assert_prices(reply, rows):
    np.testing.assert_allclose(reply["price"], models.linear_answer(rows), rtol=1e-5, strict=True)


@pytest.mark.slow
def test_the_stock_quick_start_runs_with_only_its_import_changed():
    with serving("--model", shared("models/uci_housing_model")) as server:
        client = Client()
        client.load_client_config(
            f"{shared('models')}/uci_housing_client/serving_client_conf.prototxt"
        )
        client.connect([f"127.0.0.1:{server.port}"])
        fetch_map = client.predict(feed={"x": np.ones((1, 1, 13))}, fetch=["price"], batch=True)

    assert (client.get_feed_names(), client.get_fetch_names()) == (["x"], ["price"])
    assert fetch_map["price"].item() == pytest.approx(9.476165, abs=1e-5)


@pytest.mark.parametrize("has_config", [True, False])
def test_a_batch_gets_a_row_for_each_of_its_rows(linear, mode, has_config):
    client = connected(mode, linear.port, config=has_config and models.linear_model())

    assert_prices(arrays(client, {"x": ROWS}, ["price"], batch=True), ROWS)


def test_one_sample_as_a_list_needs_neither_config_nor_fetch_names(linear, mode):
    assert_prices(arrays(connected(mode, linear.port), {"x": ROWS[0].tolist()}), ROWS[:1])


def test_an_array_that_is_not_contiguous_keeps_its_order(linear, mode):
    rows = np.asfortranarray(ROWS)[::-2]

    assert_prices(arrays(connected(mode, linear.port), {"x": rows}, batch=True), rows)


def test_every_type_makes_the_round_trip(many_types, mode):
    feed = {f"in_{name}": np.array([[1, 0], [0, 100]]).astype(name) for name in models.FEED_TYPES}
    feed["in_int64"][0, 0], feed["in_int8"][0, 0], feed["in_uint8"][0, 0] = 2**62 + 1, -128, 255

    reply = arrays(connected(mode, many_types.port), feed, batch=True)

    for name in models.FEED_TYPES:
        swapped = feed[f"in_{name}"][:, ::-1]
        np.testing.assert_array_equal(reply[f"out_{name}"], swapped, strict=True)
        assert reply[f"out_{name}"].flags.writeable


def test_only_the_outputs_asked_for_come_back(many_types, mode):
    client = connected(mode, many_types.port, config=models.many_types_model())
    feed = {name: [1, 0] for name in client.get_feed_names()}

    assert list(arrays(client, feed, ["out_int8", "out_int64"])) == ["out_int8", "out_int64"]
    assert list(arrays(client, feed, "out_bool")) == ["out_bool"]


@pytest.mark.parametrize("batch", [True, False])
def test_sequence_offsets_go_both_ways(sequences, mode, batch):
    client = connected(mode, sequences.port, config=models.lod_model())
    feed = {"words": np.array([[1], [2], [3]]), "words.lod": [0, 1, 3]}

    reply = arrays(client, feed, batch=batch)

    assert reply["sums"].tolist() == [[1], [5]]
    assert reply["doubled.lod"].tolist() == [0, 1, 3]


def test_nan_and_infinity_arrive_as_they_are(sequences, mode):
    words = np.array([[np.nan], [np.inf], [-np.inf], [1]], np.float32)
    feed = {"words": words, "words.lod": [0, 4]}

    reply = arrays(connected(mode, sequences.port), feed, batch=True)

    np.testing.assert_array_equal(reply["doubled"], words * 2)


@pytest.mark.slow
@pytest.mark.parametrize("compressed", [False, True])
def test_twelve_mebibytes_pass_in_each_direction(sequences, mode, compressed):
    words = (np.arange(3 << 20, dtype=np.float32) % 100).reshape(-1, 1)
    client = connected(mode, sequences.port)
    client.set_request_compress(compressed)
    if mode != "brpc":
        client.set_response_compress(compressed)

    reply = arrays(client, {"words": words, "words.lod": [0, len(words)]}, batch=True)

    assert np.array_equal(reply["doubled"], words * 2)


def test_the_server_takes_a_call_that_asks_only_for_its_reply_to_be_compressed(linear):
    client = connected("http_proto", linear.port)
    client.set_response_compress(True)

    assert_prices(arrays(client, {"x": ROWS}, batch=True), ROWS)


def test_http_client_returns_the_raw_reply_as_the_stock_class_does(linear):
    client, feed = HttpClient(port=linear.port), {"x": [0.0] * 13}

    for reply in (
        client.http_client_predict(feed, log_id=7),
        client.grpc_client_predict(feed, log_id=7),
    ):
        assert (list(reply.outputs[0].tensor[0].float_data), reply.log_id) == ([0.5], 7)
    client.set_http_proto(False)
    assert client.predict(feed)["outputs"][0]["tensor"][0]["float_data"] == [0.5]


def test_a_refusal_is_raised_in_the_servers_words_and_the_next_call_works(linear, mode):
    client = connected(mode, linear.port)

    with pytest.raises(ServingError) as raised:
        client.predict({"x": [1.0] * 12})

    assert raised.value.cause is Cause.INVALID_INPUT
    assert raised.value.message == "input 'x': expected shape [-1, 13], but got [1, 12]"
    assert_prices(arrays(client, {"x": ROWS[0]}), ROWS[:1])


def test_a_refusal_keeps_its_chinese(linear, mode):
    with pytest.raises(ServingError, match="unknown fetch name '价格 100%'"):
        connected(mode, linear.port).predict({"x": ROWS[0]}, ["价格 100%"])


def test_a_request_that_the_server_refuses_halfway_gets_its_reason(sequences, mode):
    client = connected(mode, sequences.port)

    with pytest.raises(ServingError, match="--max_body_size"):
        client.predict({"words": np.ones((17 << 20, 1), np.float32)}, batch=True)

    assert arrays(client, {"words": [4.0], "words.lod": [0, 1]})["sums"].item() == 4


def test_threads_that_share_a_client_each_get_their_own_answer(linear, mode):
    client = connected(mode, linear.port)

    with ThreadPoolExecutor(16) as threads:
        prices = list(threads.map(lambda row: arrays(client, {"x": row})["price"][0], ROWS))

    assert_prices({"price": np.array(prices)}, ROWS)


def test_tasks_that_share_a_client_each_get_their_own_answer_on_any_loop(linear, mode):
    client = connected(mode, linear.port, is_async=True)

    async def ask_all():
        return await asyncio.gather(*(client.predict({"x": row}) for row in ROWS[:50]))

    for _ in range(2):
        prices = [as_arrays(client, reply)["price"][0] for reply in asyncio.run(ask_all())]
        assert_prices({"price": np.array(prices)}, ROWS[:50])


def test_the_blocking_client_works_inside_an_event_loop_as_in_a_notebook(linear):
    async def cell():
        return connected("brpc", linear.port).predict({"x": ROWS[0]})

    assert_prices(asyncio.run(cell()), ROWS[:1])


def test_forked_children_do_not_talk_over_their_parents_connection(linear):
    client = connected("http_proto", linear.port)
    client.set_timeout_ms(10_000)
    client.predict({"x": ROWS[0]})

    def ask(rows):
        for row in rows:
            assert_prices(arrays(client, {"x": row}), [row])

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=ask, args=(rows,)) for rows in np.split(ROWS, 4)]
    for child in children:
        child.start()
    for child in children:
        child.join()

    assert [child.exitcode for child in children] == [0] * 4


def test_calls_in_turn_share_one_connection_until_release(linear, mode):
    def local_ports():
        found = psutil.Process().net_connections()
        return {each.laddr.port for each in found if each.raddr and each.raddr.port == linear.port}

    before, used = local_ports(), set()
    with connected(mode, linear.port) as client:
        for row in ROWS[:5]:
            client.predict({"x": row})
            used |= local_ports() - before

    assert len(used) == 1
    assert not used & local_ports()


def test_importing_the_client_loads_no_engine_and_no_grpcio():
    script = "import sys, npu_serving.client; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert "npu_serving.client" in loaded
    assert not {"onnx", "onnxruntime", "paddle", "uvloop", "grpc"} & set(loaded)
