"""Defines a decoded request and its reply, whether they travel as protobuf or as JSON."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npu_serving.core.pieces import Bytes
from npu_serving.core.spec import TensorSpec
from npu_serving.core.tensors import Array, Shape


@dataclass(slots=True)
class SentTensor:
    name: str
    alias: str
    type_number: int
    shape: Shape
    lod: list[int]
    values: Array | Bytes | None
    """Flat. Bytes are raw content, whose type only `type_number` tells."""


@dataclass(slots=True)
class Envelope:
    """Holds a request as the caller wrote it, before it is matched to a model."""

    tensors: list[SentTensor]
    fetch: tuple[str, ...]
    profile: bool
    log_id: int


class Fetch(NamedTuple):
    """An output, and how it goes on the wire."""

    spec: TensorSpec
    dtype: np.dtype[Any]
    field: str
    type_number: int
    lod_key: str


class PaddleReply(NamedTuple):
    outputs: list[tuple[Fetch, Array, Array | None]]
    """Each with its values, in the declared type, and its outermost lod offsets."""
    engine_name: str
    profile_time: list[int]
    log_id: int
