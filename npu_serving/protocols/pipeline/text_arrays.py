"""Converts arrays to and from text, as the stock client and server send them."""

import re
import sys
from itertools import islice

import numpy as np

from npu_serving.core.bounds import (
    BOUNDS,
    OBJECT_WEIGHT,
    check_elements,
    check_listed,
    check_nesting,
)
from npu_serving.core.checks import MAX_RANK
from npu_serving.core.errors import ServingError, quoted
from npu_serving.core.tensors import Array

_DTYPE = re.compile(r"dtype=(bool|u?int(?:8|16|32|64)|float(?:16|32|64))\)\Z")
_TOKEN = re.compile(r"[\[\]]|[^\s,\[\]]+")
_WHOLE_NUMBERS = re.compile(r"[-+\d\s,\[\]]*")
_TRUTH = {"True": 1, "False": 0, "true": 1, "false": 0}


def array_text(value: object) -> str:
    """Unabridged, and the same under NumPy 1 and 2."""
    with np.printoptions(threshold=sys.maxsize, legacy="1.21"):
        return repr(value)


def parse_array(text: str) -> Array:
    """Reads `array([[1., 2.]], dtype=float32)`, `[[1. 2.]]`, `[[1, 2]]` or `1, 2`, with no `eval`.

    Raises ValueError.
    """
    body, dtype = text.strip(), None
    if body.startswith("array(") and body.endswith(")"):
        if declared := _DTYPE.search(body[-20:]):
            dtype = declared[1]
        body = body.removeprefix("array(")[:-1].partition("dtype=")[0].partition("shape=")[0]
    elif not body.startswith("["):
        body = f"[{body}]"
    try:
        shape, items = _read_nesting(_tokens(body))
        check_elements("text", shape)
        if items and all(item in _TRUTH for item in items):
            return np.array([_TRUTH[item] for item in items], dtype or bool).reshape(shape)
        if "int" in (dtype or "") or (items and _WHOLE_NUMBERS.fullmatch(body)):
            return np.array(list(map(int, items)), dtype or np.int64).reshape(shape)
        with np.errstate(over="raise"):
            return np.array(list(map(float, items))).astype(dtype or np.float64).reshape(shape)
    except ServingError as error:
        raise ValueError(error.message) from None
    except (ValueError, ArithmeticError):
        hint = "; it is abridged with '...'" if "..." in text else ""
        raise ValueError(
            f"expected an array of numbers, but got {quoted(text[:200])}{hint}"
        ) from None


def _tokens(body: str) -> list[str]:
    most = BOUNDS.max_listed_values // OBJECT_WEIGHT
    if len(body) > most:
        check_listed(OBJECT_WEIGHT * sum(1 for _ in islice(_TOKEN.finditer(body), most + 1)))
    return _TOKEN.findall(body)


def _read_nesting(tokens: list[str]) -> tuple[list[int], list[str]]:
    rank = next((at for at, token in enumerate(tokens) if token != "["), len(tokens))
    check_nesting(rank, "the array")
    if rank > MAX_RANK:
        raise ValueError
    sizes: dict[int, int] = {}
    counts, items = [0], []
    for token in tokens:
        depth = len(counts) - 1
        if token == "]" and depth:
            count = counts.pop()
            if sizes.setdefault(depth, count) != count:
                raise ValueError
        elif token == "[" and depth < rank:
            counts[-1] += 1
            counts.append(0)
        elif depth == rank:
            counts[-1] += 1
            items.append(token)
        else:
            raise ValueError
    if counts != [1]:
        raise ValueError
    return [sizes[depth] for depth in sorted(sizes)], items
