"""Paddle Serving's `serving_server_conf.prototxt`, and the client's, which has the same form.

Field names and numbers are those of Paddle Serving's `general_model_config.proto` (Apache-2.0).
"""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from npu_serving.core.errors import Cause, ServingError, one_line
from npu_serving.core.paddle_types import DTYPE_OF_NUMBER
from npu_serving.core.protobuf import message_classes
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.text import read_text, retype_hint_at

SERVER_CONFIG = "serving_server_conf.prototxt"
CLIENT_CONFIG = "serving_client_conf.prototxt"


@cache
def _config_class() -> Any:
    def variable(type_field: str) -> list[tuple[int, str, str]]:
        return [
            (1, "string", "name"),
            (2, "string", "alias_name"),
            (3, "bool", "is_lod_tensor"),
            (4, "int32", type_field),
            (5, "int32[]", "shape"),
        ]

    schema = {
        "FeedVar": variable("feed_type"),
        "FetchVar": variable("fetch_type"),
        "GeneralModelConfig": [(1, "FeedVar[]", "feed_var"), (2, "FetchVar[]", "fetch_var")],
    }
    return message_classes("configure", schema, "proto2")["GeneralModelConfig"]


def read_config(path: Path) -> Signature:
    """What the file declares. Each `shape` is None, since the file leaves out open axes."""
    text = read_text(path)
    try:
        config = text_format.Merge(text, _config_class()())
    except text_format.ParseError as error:
        hint = retype_hint_at(text, error.GetLine() or 0)
        raise bad_config(path, one_line(error, 200).removesuffix(".") + hint) from None
    if not config.feed_var or not config.fetch_var:
        raise bad_config(path, "it needs a feed_var and a fetch_var")
    signature = Signature(
        tuple(_tensor(path, var, var.feed_type) for var in config.feed_var),
        tuple(_tensor(path, var, var.fetch_type) for var in config.fetch_var),
    )
    check_names_differ(path, signature)
    return signature


def check_names_differ(path: Path, signature: Signature) -> None:
    for names in (
        [spec.name for spec in signature.inputs],
        [spec.public_name for spec in signature.inputs],
        [spec.public_name for spec in signature.outputs],
    ):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise bad_config(path, f"two tensors are called {repeated[0]!r}")


def bad_config(path: Path, why: str) -> ServingError:
    return ServingError(Cause.BAD_SETUP, f"{path} needs correcting: {why}")


def _tensor(path: Path, var: Any, type_number: int) -> TensorSpec:
    if not (name := var.name or var.alias_name):
        raise bad_config(path, "a feed_var or fetch_var has no name")
    if type_number not in DTYPE_OF_NUMBER:
        known = ", ".join(map(str, DTYPE_OF_NUMBER))
        raise bad_config(path, f"{name!r} has type {type_number}, but the types are {known}")
    dtype = DTYPE_OF_NUMBER[type_number]
    return TensorSpec(name, dtype, None, var.is_lod_tensor, var.alias_name, dtype, tuple(var.shape))
