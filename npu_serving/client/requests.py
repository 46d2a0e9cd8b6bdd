"""Checks the `feed` and `fetch` that a script passes, and encodes them as protobuf or JSON."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import orjson

from npu_serving.core.errors import invalid, one_line, quoted
from npu_serving.core.paddle_types import NUMBER_OF_DTYPE
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import STRING, Array, lod_key, type_name
from npu_serving.protocols.paddle.json_codec import json_values
from npu_serving.protocols.paddle.messages import FIELD_OF_DTYPE, PACKED, RAW_FIELD
from npu_serving.protocols.paddle.proto_codec import write_values

Feed: TypeAlias = Mapping[str, Any] | Sequence[Any] | Array
FetchNames: TypeAlias = str | Iterable[str] | None


class FeedTensor(NamedTuple):
    """Holds one input, with its names, in the type and shape that will be sent."""

    name: str
    alias: str
    values: Array
    lod: list[int]


def feed_tensors(config: Signature | None, feed: Feed | None, batch: bool) -> list[FeedTensor]:
    """In the config's order, which the stock server needs for a chain."""
    specs = {spec.public_name: spec for spec in config.inputs} if config else {}
    given = _by_name(feed, list(specs))
    names = [name for name in given if name in specs or not name.endswith(".lod")]
    if specs and (unknown := [name for name in names if name not in specs]):
        raise invalid(f"unknown input {quoted(unknown[0])}: the client config has {list(specs)}")
    if missing := [name for name in specs if name not in given]:
        raise invalid(f"missing input {missing}: the client config has {list(specs)}")
    if stray := set(given) - {*names, *map(lod_key, names)}:
        raise invalid(f"{quoted(min(stray))} is the lod of no input; the inputs are {names}")
    return [_feed_tensor(alias, specs.get(alias), given, batch) for alias in specs or names]


def fetch_names(config: Signature | None, fetch: FetchNames) -> list[str]:
    """Empty means every output."""
    if fetch is None:
        return []
    names = list(fetch) if isinstance(fetch, Iterable) and not isinstance(fetch, str) else [fetch]
    known = [spec.public_name for spec in config.outputs] if config else None
    for name in names:
        if not isinstance(name, str):
            raise invalid(
                f"expected fetch to be a name or a list of names, but got {quoted(fetch)}"
            )
        # The stock server would answer an unknown name with its first output.
        if known and name not in known:
            raise invalid(f"unknown fetch name {quoted(name)}: the client config has {known}")
    return names


def _by_name(feed: Any, names: list[str]) -> Mapping[str, Any]:
    is_list = isinstance(feed, list | tuple)
    if is_list and len(feed) == 1 and isinstance(feed[0], Mapping):
        feed = feed[0]
    if isinstance(feed, Mapping):
        if feed and all(isinstance(name, str) for name in feed):
            return feed
    elif feed is not None and len(names) == 1:
        return {names[0]: feed}
    elif is_list and names and len(names) == len(feed):
        return dict(zip(names, feed, strict=True))
    raise invalid(f"expected feed to be a dict of inputs by name, but got {quoted(feed)}")


def _feed_tensor(
    alias: str, spec: TensorSpec | None, given: Mapping[str, Any], batch: bool
) -> FeedTensor:
    value = given[alias]
    values = _typed(f"input {alias!r}", value, spec.dtype if spec else None)
    if spec and not spec.has_lod and isinstance(value, list | tuple | bytes):
        values = _in_declared_shape(values, spec, batch)
    lod = _typed(repr(lod_key(alias)), given.get(lod_key(alias), []), np.dtype(np.int32))
    values = np.atleast_1d(values) if batch else values[np.newaxis]
    return FeedTensor(spec.name if spec else alias, alias, values, lod.ravel().tolist())


def _in_declared_shape(values: Array, spec: TensorSpec, batch: bool) -> Array:
    """Scripts pass a whole image as one flat list, and count on the config for its shape."""
    shape, rows = spec.declared_shape, values.shape[:1] if batch else ()
    is_flat = values.ndim == len(rows) + 1
    if is_flat and shape and min(shape) > 0 and values.shape[-1] == math.prod(shape):
        return values.reshape(*rows, *shape)
    return values


def _typed(label: str, value: Any, dtype: np.dtype[Any] | None) -> Array:
    try:
        if isinstance(value, bytes) and dtype is not None and dtype != STRING:
            return np.frombuffer(value, dtype)
        if _is_text(value) if dtype is None else dtype == STRING:
            return _as_text(value)
        values = np.asarray(value)
        return _as_numbers(values, _natural_type(value, values) if dtype is None else dtype)
    except (TypeError, ValueError, OverflowError) as error:
        wanted = "an array" if dtype is None else f"{type_name(dtype)} values"
        raise invalid(f"{label}: expected {wanted}, but {one_line(error, 200)}") from None


def _is_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUO"
    return isinstance(value, str | bytes)


def _natural_type(value: Any, values: Array) -> np.dtype[Any]:
    if values.dtype == np.float64 and not isinstance(value, np.ndarray):
        return np.dtype(np.float32)  # Python's floats are doubles; models' seldom are.
    native = values.dtype.newbyteorder("=")
    return native if native in NUMBER_OF_DTYPE else np.dtype(np.int64)


def _as_text(value: Any) -> Array:
    texts = np.array(value, STRING)  # NumPy's own string types drop trailing zero bytes.
    for index, text in np.ndenumerate(texts):
        if not isinstance(text, str | bytes):
            raise TypeError(f"got {quoted(text)}")
        texts[index] = text.encode() if isinstance(text, str) else bytes(text)
    return texts


def _as_numbers(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        raise TypeError(f"got {quoted(values.ravel()[:3].tolist())}")
    with np.errstate(invalid="ignore"):
        converted = values.astype(dtype, copy=False)
    if dtype.kind in "biu" and converted is not values and (lost := converted != values).any():
        raise ValueError(f"got {values[lost].ravel()[0]}")
    return converted


def as_protobuf(tensors: Sequence[FeedTensor], fetch: Sequence[str], log_id: int) -> bytes:
    request = PACKED["Request"](fetch_var_names=fetch, log_id=_checked(log_id))
    for tensor in tensors:
        write_values(request.tensor.add(**_labels(tensor)), _field(tensor), tensor.values)
    return bytes(request.SerializeToString())


def as_json(tensors: Sequence[FeedTensor], fetch: Sequence[str], log_id: int) -> bytes:
    items = [
        {**_labels(tensor), "shape": tensor.values.shape, _field(tensor): _json_values(tensor)}
        for tensor in tensors
    ]
    request = {"tensor": items, "fetch_var_names": fetch, "log_id": _checked(log_id)}
    return orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)


def _labels(tensor: FeedTensor) -> dict[str, Any]:
    number = NUMBER_OF_DTYPE[tensor.values.dtype]
    return {"name": tensor.name, "alias_name": tensor.alias, "elem_type": number, "lod": tensor.lod}


def _field(tensor: FeedTensor) -> str:
    return FIELD_OF_DTYPE.get(tensor.values.dtype, RAW_FIELD)


def _json_values(tensor: FeedTensor) -> Any:
    if _field(tensor) == "data":
        try:
            return [text.decode() for text in tensor.values.flat]
        except UnicodeDecodeError:
            raise invalid(
                f"input {tensor.alias!r}: JSON carries only UTF-8 text; use set_http_proto(True)"
            ) from None
    values = json_values(_field(tensor), tensor.values)
    if isinstance(values, np.ndarray) and not np.isfinite(values).all():
        return _with_named_non_finite(values)
    return values


def _with_named_non_finite(values: Array) -> list[float | str]:
    """orjson would write them as null."""
    names = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    return [names.get(str(value), value) for value in values.tolist()]


def _checked(log_id: int) -> int:
    if not isinstance(log_id, int | np.integer) or not 0 <= log_id < 1 << 64:
        raise invalid(f"log_id: expected a whole number, not negative, but got {quoted(log_id)}")
    return int(log_id)
