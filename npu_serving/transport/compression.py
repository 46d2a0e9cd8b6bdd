"""Compresses bodies, and decompresses them up to a size limit."""

import re
import zlib
from collections.abc import Iterator
from functools import lru_cache

from npu_serving.core.errors import Cause, ServingError, invalid, quoted
from npu_serving.core.pieces import LONG_BYTES, LONG_RAW_BYTES, Bytes, joined, pieces_of

_ZLIB_OR_GZIP_HEADER = 32 + zlib.MAX_WBITS
_GZIP_HEADER = 16 + zlib.MAX_WBITS
_USUAL_GROWTH, _SHORT_BYTES = 16, 1024
_OFFER = re.compile(rb"(gzip|deflate|identity)(?:;q=(\d(?:\.\d*)?))?")


def decompress(data: Bytes, encoding: str, limit: int) -> Bytes:
    if encoding in ("gzip", "x-gzip", "deflate"):
        return joined(_inflated(data, encoding, limit))
    if encoding == "snappy":
        return _unsnap(data, limit)
    if encoding == "identity":
        return data
    raise invalid(f"the body's encoding is {quoted(encoding)}; expected gzip, deflate or none")


def decompress_if_quick(data: Bytes, encoding: str, limit: int) -> Bytes | None:
    """None for a body that is long, or that grows so much that one read could bring many."""
    if len(data) > LONG_BYTES and encoding != "identity":
        return None
    most = _USUAL_GROWTH * len(data) + _SHORT_BYTES
    try:
        return decompress(data, encoding, min(most, limit))
    except ServingError as error:
        if error.cause is Cause.TOO_LARGE and most < limit:
            return None
        raise


def gzip(data: bytes) -> bytes:
    return joined(_deflated(data, _GZIP_HEADER))


def deflate(data: bytes) -> bytes:
    return joined(_deflated(data, zlib.MAX_WBITS))


def _deflated(data: bytes, header: int) -> Iterator[bytes]:
    packer = zlib.compressobj(1, wbits=header)
    yield from map(packer.compress, pieces_of(memoryview(data), LONG_BYTES))
    yield packer.flush()


@lru_cache(maxsize=64)
def preferred_encoding(accepted: bytes) -> bytes | None:
    """Of gzip and deflate, the one that an Accept-Encoding header rates highest."""
    rated = [
        (float(match[2] or 1), match[1])
        for offer in accepted.lower().replace(b" ", b"").split(b",")
        if (match := _OFFER.fullmatch(offer))
    ]
    weight, name = max(rated, key=lambda offer: offer[0], default=(0, None))
    return name if weight and name != b"identity" else None


def _inflated(data: Bytes, encoding: str, limit: int) -> Iterator[bytes]:
    inflater, room = zlib.decompressobj(_ZLIB_OR_GZIP_HEADER), limit
    for piece in pieces_of(memoryview(data), LONG_BYTES):
        try:
            while plain := inflater.decompress(piece, min(room + 1, LONG_RAW_BYTES)):
                if (room := room - len(plain)) < 0:
                    raise _too_large(limit)
                yield plain
                piece = memoryview(inflater.unconsumed_tail)
        except zlib.error as error:
            raise invalid(f"the body is marked {encoding}, but does not inflate: {error}") from None
        if inflater.eof:
            return
    raise invalid(f"the {encoding} body is cut off")


def _unsnap(data: Bytes, limit: int) -> Bytes:
    import cramjam

    try:
        if cramjam.snappy.decompress_raw_len(data) > limit:
            raise _too_large(limit)
        plain = memoryview(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise invalid(f"the body is marked snappy, but does not inflate: {error}") from None
    return plain if len(plain) > LONG_BYTES else bytes(plain)


def _too_large(limit: int) -> ServingError:
    message = f"the body inflates past the limit of {limit} bytes (--max_inflated_size)"
    return ServingError(Cause.TOO_LARGE, message)
