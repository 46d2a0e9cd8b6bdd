"""Each script runs under the stock server and under ours, and both get the same calls."""

import base64
import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.namespace import Namespace
from tests.support.paddle_models import linear_model
from tests.support.pipelines import OUR_ENV, RUN, write_script
from tests.support.real_models import lac_model
from tests.support.server import SERVE, wait_until
from tests.support.stock import stock_server_environment
from tests.support.stock_env import exchange
from tests.support.stock_env.environment import HERE

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("scripts")
URL = "http://127.0.0.1:18080"
OUR_CODES = range(3000, 10001, 1000)
# With one input set, a sum has one term, and every engine gives the same bits.
ROWS = np.eye(13, dtype="float32")
TENSORS, NPY = {"pack_tensor_format": True}, {"pack_tensor_format": True, "use_tensor_bytes": True}


def text(rows):
    return ";".join(",".join(map(str, row)) for row in rows)


CALLS = {
    "text_rows": [
        ({"x": text(ROWS[:1])}, {}),
        ({"x": text(ROWS[2:7])}, {"log_id": 2**40, "asyn": True}),
        ({"raw": base64.b64encode(ROWS[3:5].astype("uint8").tobytes()).decode()}, {}),
        ({"x": text(ROWS[:1])}, TENSORS),
        ({"x": "1,2,3"}, {}),
        ({"y": "好"}, {}),
    ],
    "bare_op": [
        ({"x": ROWS[:3]}, TENSORS),
        ({"x": ROWS}, NPY),
        *(({"x": ROWS[:1].astype(kind)}, TENSORS) for kind in ("f8", "f2", "i8", "i1", "u1", "?")),
        ({"y": ROWS}, TENSORS),
        ({"x": ROWS[:, :12].copy()}, TENSORS),
    ],
    "diamond": [
        ({"at": "3", "do": do}, {})
        for do in (
            *("usual", "skip", "arrays", "nothing", "refuse", "zero", "late"),
            *("raise", "short", "misname", "text", "mixed", "list"),
        )
    ],
    "own_ends": [
        ({"words": "one three two"}, {"log_id": 7}),
        ({"words": "four"}, {}),
        ({}, {}),
    ],
    "own_process": [
        ({"at": "1 5 9"}, {}),
        ({"known": "yes"}, {}),
        ({"at": "2", "code": "9000"}, {}),
        ({"at": "2", "naps": "1.5"}, {}),
        ({"at": "2", "naps": "1.5 1.5"}, {}),
    ],
    "remote": [({"at": "0"}, {}), ({"at": "4 8 12"}, {})],
}


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(linear_model("separate"), tmp_path / "linear_model")
    (tmp_path / "lac_model").symlink_to(lac_model())
    (tmp_path / "currency.txt").write_text("EUR\n")
    return tmp_path


def start(namespace, server, script, folder, ports=(18080, 18081)):
    stock = stock_server_environment()
    command, env = ([stock.python], stock.env) if server == "stock" else (RUN, OUR_ENV)
    namespace.start([*command, script], ports, cwd=folder, env=env)


def through_client(namespace, client, calls, folder):
    stock = stock_server_environment()
    command, env = ([stock.python], stock.env) if client == "stock" else (RUN, OUR_ENV)
    driver = [*command, HERE / "pipeline_driver.py", "127.0.0.1:18081"]
    return exchange.loads(namespace.run(*driver, input=exchange.dumps(calls), cwd=folder, env=env))


def through_curl(namespace, feed, options):
    document = {"key": list(feed), "value": list(feed.values()), "logid": options.get("log_id", 0)}
    if options.get("pack_tensor_format"):
        document = {"tensors": [json_tensor(name, value) for name, value in feed.items()]}
    status, body = namespace.curl(f"{URL}/test/prediction", "-d", json.dumps(document))
    return {"status": status, **json.loads(body)}


def json_tensor(name, value):
    if isinstance(value, str):
        return {"name": name, "elem_type": 12, "str_data": [value]}
    values = value.astype(float).ravel().tolist()
    return {"name": name, "elem_type": 1, "shape": value.shape, "float_data": values}


def comparable(reply):
    """The framework's own messages are ours to word. A product's must come through."""
    return {**reply, "err_msg": bool(reply["err_msg"])} if reply["err_no"] in OUR_CODES else reply


def replies_of(server, name, folder):
    with Namespace() as namespace:
        if name == "remote":
            model = [*SERVE, "--model", "linear_model", "--port", 18090]
            namespace.start(model, [18090], cwd=folder, env=OUR_ENV)
            wait_until(lambda: namespace.curl("127.0.0.1:18090/v2/health/ready")[0] == 200)
        start(namespace, server, SCRIPTS / f"{name}.py", folder)
        return [
            *through_client(namespace, "stock", CALLS[name], folder),
            *through_client(namespace, "ours", CALLS[name], folder),
            *(through_curl(namespace, *call) for call in CALLS[name]),
        ]


def stock_replies(name, folder):
    """The stock server now and then hangs for good on its first request."""
    for _ in range(2):
        with suppress(subprocess.TimeoutExpired):
            return replies_of("stock", name, folder)
    return replies_of("stock", name, folder)


@pytest.mark.parametrize("name", CALLS)
def test_a_script_gives_the_same_replies_under_both_servers(name, folder):
    replies = {"stock": stock_replies(name, folder), "ours": replies_of("ours", name, folder)}

    assert replies["ours"][0]["err_no"] == 0 and replies["ours"][0]["value"]
    for ours, stock in zip(replies["ours"], replies["stock"], strict=True):
        assert comparable(ours) == comparable(stock)
    count = len(CALLS[name])
    by_client = [[each["value"] for each in replies["stock"][at:][:count]] for at in (0, count)]
    assert by_client[0] == by_client[1]


def test_the_http_form_takes_and_refuses_what_the_stock_gateway_does(folder):
    good = json.dumps({"key": ["x"], "value": [text(ROWS[:1])], "logid": "12", "other": 1})
    calls = [
        ("/test/anything", "-d", good),
        ("/test/prediction", "-H", "Content-Type: text/plain", "-d", good),
        ("/another/prediction", "-d", good),
        ("/test/prediction", "-d", '{"key": ["x", "y"], "value": ["1"]}'),
        ("/test/prediction", "-d", '{"key": ["x"], "value": [1]}'),
        ("/test/prediction", "-d", '{"key": ["x"'),
        ("/test/prediction",),
        ("/test", "-d", good),
    ]
    seen = {}
    for server in ("stock", "ours"):
        with Namespace() as namespace:
            start(namespace, server, SCRIPTS / "text_rows.py", folder)
            answers = [namespace.curl(URL + path, *options) for path, *options in calls]
        seen[server] = [(status, essence(status, body)) for status, body in answers]

    assert seen["ours"] == seen["stock"]
    assert [status for status, _ in seen["ours"]] == [200, 200, 200, 200, 400, 400, 405, 404]


def essence(status, body):
    document = json.loads(body) if status in (200, 400) else {}
    worded = ("err_msg", "error", "message")
    return {key: bool(value) if key in worded else value for key, value in document.items()}


def test_the_older_web_service_gives_the_same_replies(folder):
    bodies = [
        {"feed": [{"x": row} for row in ROWS[4:6].tolist()], "fetch": ["price"]},
        {"feed": [], "fetch": ["price"]},
        {"feed": [{"x": [1, 2]}], "fetch": ["price"]},
        {"feed": [{"x": ROWS[0].tolist()}]},
    ]
    seen = {}
    for server in ("stock", "ours"):
        with Namespace() as namespace:
            start(namespace, server, SCRIPTS / "older_service.py", folder, [18080])
            post = [f"{URL}/test/prediction", "-H", "Content-Type: application/json", "-d"]
            answers = [namespace.curl(*post, json.dumps(body)) for body in bodies]
        seen[server] = [json.loads(body) if status == 200 else status for status, body in answers]

    assert seen["ours"] == seen["stock"]
    assert seen["ours"][0]["result"]["rows"] == 2


@pytest.mark.parametrize("downstream", ["stock", "ours"])
def test_a_remote_op_calls_another_pipeline(downstream, folder):
    script = write_script(
        folder,
        """
        remote = {"client_type": "pipeline_grpc", "server_endpoints": ["127.0.0.1:18081"]}
        serve(Op("relay", [read]), http_port=18070, op={"relay": remote})
        """,
    )
    body = json.dumps({"key": ["x"], "value": [text(ROWS[:1])], "logid": 31})
    with Namespace() as namespace:
        start(namespace, downstream, SCRIPTS / "text_rows.py", folder)
        start(namespace, "ours", script, folder, [18070])
        reply = json.loads(namespace.curl("http://127.0.0.1:18070/test/prediction", "-d", body)[1])

    values = dict(zip(reply["key"], reply["value"], strict=True))
    assert values["array"] == "['[[0.6]]']"
    assert "for 31" in values["about"]
