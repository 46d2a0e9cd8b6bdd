import gzip
import struct

import cramjam
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_serving.transport.brpc_frames import FrameReader
from npu_serving.transport.limits import TransportLimits
from tests.support.server import RefusedError
from tests.support.wire import (
    brpc_frame,
    brpc_replies,
    connected,
    encoded,
    first_floats,
    floats,
    over_brpc,
)

BODY = encoded(floats(1, 2, 3, 4))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(max_size=40), max_size=4), st.integers(1, 120))
def test_frames_are_read_whole_however_the_stream_is_cut(messages, size):
    stream, reader = b"".join(map(brpc_frame, messages)), FrameReader(TransportLimits())

    cuts = [stream[start : start + size] for start in range(0, len(stream), size)]

    assert [message for cut in cuts for _, message in reader.feed(cut)] == messages


@pytest.mark.parametrize(("kind", "pack"), [(1, cramjam.snappy.compress_raw), (2, gzip.compress)])
def test_a_compressed_message_is_served(affine_server, kind, pack):
    reply = over_brpc(affine_server, bytes(pack(BODY)), compress_type=kind)

    assert first_floats(reply) == [2, 4, 6, 8]


def test_an_attachment_is_passed_over(affine_server):
    assert first_floats(over_brpc(affine_server, BODY + b"\xff" * 3, attachment_size=3))[0] == 2


def test_an_unknown_method_is_refused_with_those_that_exist(affine_server):
    with pytest.raises(RefusedError, match=r"1002: no method .*GeneralModelService/inference"):
        over_brpc(affine_server, BODY, method="guess")


def test_a_frame_past_the_limit_is_refused_before_it_is_sent(affine_server):
    start = bytearray(brpc_frame(b"", correlation_id=9))
    struct.pack_into("!I", start, 4, 1 << 30)

    with connected(affine_server) as connection:
        connection.sendall(start)
        [(meta, _)] = brpc_replies(connection, 1)

    assert meta.correlation_id == 9
    assert "--max_body_size" in meta.response.error_text
