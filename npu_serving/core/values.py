"""Parses one setting's value from text. Each reader raises ArgumentTypeError."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from npu_serving.core.errors import quoted
from npu_serving.core.tensors import OPEN, Shapes
from npu_serving.core.text import retype_hint

_ONE_SHAPE = re.compile(r"(.+):(-?\d{1,9}(?:,-?\d{1,9})*)")
_TRUTHS = {"true": True, "false": False, "on": True, "off": False, "1": True, "0": False}


def _expected(what: str, text: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"expected {what}, but got {quoted(text)}{retype_hint(text)}")


def whole(lowest: int, highest: int | None = None) -> Callable[[str], int]:
    bounds = f"of {lowest} or more" if highest is None else f"from {lowest} to {highest}"

    def read(text: str) -> int:
        if re.fullmatch(r"\s*-?\d{1,19}\s*", text) and lowest <= int(text) <= (highest or math.inf):
            return int(text)
        raise _expected(f"a whole number {bounds}", text)

    return read


port = whole(0, 65535)


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise _expected("a number of seconds above 0", text)


def pause(text: str) -> float:
    """Seconds, which may be none."""
    return 0.0 if re.fullmatch(r"0+(\.0*)?", text.strip()) else seconds(text)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise _expected(f"one of {', '.join(choices)}", text)
        return text.lower()

    return read


def path(text: str) -> Path:
    if not text or "\0" in text:
        raise _expected("a path", text)
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise _expected("a path whose ~ names a user with a home", text) from None


def device_ids(text: str) -> tuple[int, ...]:
    """Paddle Serving's `0,1`. Nothing, or -1, is no device."""
    if text.strip() in ("", "-1"):
        return ()
    return tuple(dict.fromkeys(map(whole(0), text.strip(" ,").split(","))))


def sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted(set(map(whole(1, 2048), text.split(",")))))


def shapes(text: str) -> Shapes:
    """`ids:-1,64;mask:-1,64`, as atc writes shapes."""
    read = {}
    for part in text.strip(" ;").split(";"):
        match = _ONE_SHAPE.fullmatch(part.replace(" ", ""))
        shape = tuple(map(int, match[2].split(","))) if match else (0,)
        if not match or any(size < 1 and size != OPEN for size in shape):
            raise _expected("shapes such as 'x:-1,3,48,320' or 'ids:-1,64;mask:-1,64'", text)
        read[match[1]] = shape
    return read


def truth(text: str) -> bool:
    return _TRUTHS[one_of(*_TRUTHS)(text)]


def verbosity(text: str) -> int:
    return int(truth(text)) if text.lower() in _TRUTHS else whole(0, 1000)(text)


def device_bytes(text: str) -> tuple[int, int]:
    device, colon, size = text.partition(":")
    if not colon:
        raise _expected("DEVICE:BYTES, such as 0:67108864", text)
    return whole(0, 1023)(device), whole(0, 1 << 47)(size)


def named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise _expected("NAME=FOLDER", text)
    return name, value


def escaped(text: str) -> str:
    r"""A shell makes a line break hard to type, so `\n` stands for one."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), text)


def share(text: str) -> float:
    """`0.05` or `5%`."""
    with suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%")) / (100 if "%" in text else 1)) < math.inf:
            return value
    raise _expected("a share, such as 0.05 or 5%", text)
