"""What the log says of a card. The card is emulated."""

import http.client
import json

import pytest

from tests.end_to_end.cards import on_cards
from tests.support.emulator import Emulator
from tests.support.wire import connected

KERNEL_FAILED = 507011


@pytest.fixture(scope="module")
def card(tmp_path_factory, affine_model):
    folder = tmp_path_factory.mktemp("card_logs")
    host = Emulator(folder / "host", "910:14")
    env = {"CUDA_VISIBLE_DEVICES": "", "SERVING_LOG_PATH": str(folder)}
    flags = ["--no_fallback", "--log_format", "json", "--log_verbose", 1]
    with on_cards(host, affine_model, *flags, env=env) as server:
        yield host, server, folder / "log" / "serving.log"


def records_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def send_together(server, ids):
    """Each has two rows. Gives the statuses."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 4], "data": [1] * 8}
    body = json.dumps({"inputs": [tensor]})
    head = f"POST /v2/models/affine/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
    with connected(server) as connection, connection.makefile("rb") as stream:
        connection.sendall("".join(f"{head}X-Request-Id: {i}\r\n\r\n{body}" for i in ids).encode())
        return [status_of_next_reply(stream) for _ in ids]


def status_of_next_reply(stream):
    status = int(stream.readline().split()[1])
    stream.read(int(http.client.parse_headers(stream)["Content-Length"]))
    return status


def test_a_worker_logs_where_and_as_its_server_does(card):
    _, _, file = card

    record = next(each for each in records_in(file) if "on npu:14 takes" in each["message"])

    assert record["level"] == "DEBUG"
    assert (
        record["pid"]
        != next(each for each in records_in(file) if each["message"] == "ready")["pid"]
    )


@pytest.mark.parametrize("way", ["batch", "group"])
def test_a_cards_error_names_ascends_text_the_card_the_shapes_and_the_requests(card, way):
    """The first requests teach the server their form, so those of the second run are a group."""
    host, server, file = card
    ids = [f"{way}-{number}" for number in range(3)]
    server.wait_until_ready()
    host.fail(14, KERNEL_FAILED, times=1)

    assert send_together(server, ids) == [200] * 3

    record = [each for each in records_in(file) if "shapes" in each][-1]
    assert record.items() >= {"level": "ERROR", "model": "affine", "device": "npu:14"}.items()
    assert str(KERNEL_FAILED) in record["message"]
    assert record["ascend_text"].startswith("EZ9999") and "\n" in record["ascend_text"]
    assert record["shapes"] == {"x": [6, 4]}
    assert record["request_ids"] == ids
