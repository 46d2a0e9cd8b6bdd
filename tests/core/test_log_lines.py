import json
import logging
import math
import re

import orjson
from hypothesis import example, given
from hypothesis import strategies as st

from npu_serving.core.logs import json_line, plain_line

FORGERY = "x\n2026-01-01 00:00:00 ERROR forged\r\x1b[2J\x9b\x85\u2028\u202e\udc80"
TEXTS = st.text(st.characters(max_codepoint=0x2100, exclude_categories=()))
STEERING = re.compile("[\r\x1b\x9b\u202e]")


def record(message, error=None, **extra):
    exc_info = error and (type(error), error, error.__traceback__)
    given = {"msg": "%s", "args": (message,), "levelname": "INFO", "exc_info": exc_info}
    return logging.makeLogRecord(given | extra)


def raised(text):
    try:
        raise ValueError(text)
    except ValueError as error:
        return error


@given(TEXTS)
@example(FORGERY)
def test_whatever_its_text_a_record_is_one_line(text):
    hostile = record(text, request_id=text, fields={text: text, "nested": [{text: text}]})

    for line in (plain_line(hostile, "HEAD"), json_line(hostile)):
        assert line.splitlines() == [line]
        assert not STEERING.search(line.encode().decode())


def test_json_gives_the_text_back_even_to_a_strict_parser():
    line = json_line(record(FORGERY + "模型"))

    assert orjson.loads(line)["message"] == FORGERY.replace("\udc80", "\ufffd") + "模型"


def test_a_traceback_keeps_its_lines_behind_a_margin():
    first, *rest = plain_line(record("it failed", raised(FORGERY)), "HEAD").splitlines()

    assert first == "HEAD it failed"
    assert rest[0] == "  | Traceback (most recent call last):"
    assert "  |     raise ValueError(text)" in rest
    assert all(line.startswith("  | ") and not STEERING.search(line) for line in rest)


def test_plain_fields_follow_the_message_and_none_can_pass_for_two():
    fields = {"status": 200, "path": "/a status=500", "ids": ["a", "b"]}

    line = plain_line(record("done", request_id="r-1", fields=fields), "HEAD")

    assert line == 'HEAD done request_id=r-1 status=200 path="/a status=500" ids=["a","b"]'


def test_json_fields_stand_beside_the_records_own_keys_and_never_replace_them():
    fields = {"status": 200, "level": "forged", "ratio": math.nan, "odd": {(1, 2): 3}}

    document = json.loads(json_line(record("done", raised("why"), request_id="r", fields=fields)))

    expected = {"level": "INFO", "request_id": "r", "status": 200, "ratio": "nan"}
    assert document.items() >= {**expected, "odd": "{(1, 2): 3}"}.items()
    assert document["traceback"].endswith("ValueError: why")
