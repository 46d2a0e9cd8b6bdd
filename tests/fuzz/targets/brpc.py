"""brpc's frames, metadata and compression, behind the sniffer."""

import struct
import zlib

import cramjam
from google.protobuf.message import DecodeError

from npu_serving.transport.brpc_frames import RpcMeta, frame
from npu_serving.transport.compression import gzip
from tests.fuzz.line import BULK, BULK_SIZE, KEY, conversations
from tests.fuzz.mutations import mutate_bytes, mutate_message
from tests.fuzz.targets import Form

COVERS = ["transport/brpc*.py", "transport/compression.py"]
WORDS = ["PRPC", BULK, "echo", "fail", "a.S", b"\xff\xff\xff\xff", b"\0\0\0\0", b"\x1f\x8b\x08"]
_HEADER = struct.Struct("!4sII")


def _frames(data):
    """Written apart from the product's reader. Raises ValueError unless they are whole."""
    frames = []
    try:
        while data:
            magic, size, meta_size = _HEADER.unpack_from(data)
            body, data = data[_HEADER.size :][:size], data[_HEADER.size + size :]
            if magic != b"PRPC" or not meta_size <= size == len(body):
                raise ValueError
            frames.append((RpcMeta.FromString(body[:meta_size]), body[meta_size:]))
    except (struct.error, DecodeError):
        raise ValueError from None
    return frames


def check(rest):
    """The opening is fixed, so that every input is taken for brpc."""
    whole, cut = conversations(data := b"PRPC" + rest)
    assert (whole.calls, whole.hung_up) == (cut.calls, cut.hung_up)
    replies = _frames(whole.written)
    assert len(replies) == len(_frames(cut.written))
    if not whole.hung_up:
        assert whole.written == cut.written
        try:
            sent = _frames(data.replace(BULK, b"x" * BULK_SIZE, 2))
        except ValueError:
            return whole.calls
        assert [meta.correlation_id for meta, _ in replies] == [m.correlation_id for m, _ in sent]
    return whole.calls


def _reshape(rest, random):
    frames = _frames(b"PRPC" + rest)
    meta, message = frames[at := random.randrange(len(frames))]
    if (roll := random.random()) < 0.6:
        mutate_message(meta, random, ["a.S", "S", "echo", "fail"])
    elif roll < 0.9:
        frames[at] = meta, mutate_bytes(message, random, [b"\xff", b"\0"])
    else:
        frames.append(frames[at])
    return b"".join(frame(*each) for each in frames)[4:]


def _call(message, method="echo", **meta):
    request = {"service_name": "a.S", "method_name": method, "timeout_ms": 5}
    return frame(RpcMeta(request=request, correlation_id=len(message), **meta), message)


_PLAIN = b"abc" * 30
_SEEDS = [
    _call(b"one", authentication_data=KEY)
    + _call(b"", "fail")
    + _call(b"two and its attachment", attachment_size=19),
    _call(bytes(cramjam.snappy.compress_raw(_PLAIN)), compress_type=1),
    _call(gzip(_PLAIN), compress_type=2) + _call(zlib.compress(_PLAIN), compress_type=3),
    _call(b"x" * BULK_SIZE).replace(b"x" * BULK_SIZE, BULK) + _call(b"after"),
]
FORMS = [Form(check, [seed[4:] for seed in _SEEDS], _reshape)]
