"""Reads Paddle Serving's prototxt configs, and lays one over the signature of a graph.

Field names and numbers are those of Paddle Serving's `general_model_config.proto` (Apache-2.0).
"""

import logging
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from npu_serving.core.errors import ServingError, bad_setup, one_line
from npu_serving.core.paddle_types import DTYPE_OF_NUMBER
from npu_serving.core.protobuf import message_classes
from npu_serving.core.spec import Format, Signature, TensorSpec
from npu_serving.core.text import read_text, retype_hint_at

log = logging.getLogger(__name__)

SERVER_CONFIG = "serving_server_conf.prototxt"
CLIENT_CONFIG = "serving_client_conf.prototxt"


@cache
def config_messages() -> dict[str, Any]:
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
    return message_classes("configure", schema, "proto2")


def read_config(path: Path) -> Signature:
    """What the file declares. Each `shape` is None, since the file leaves out open axes."""
    text = read_text(path)
    try:
        config = text_format.Merge(text, config_messages()["GeneralModelConfig"]())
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
    return bad_setup(f"{path} needs correcting: {why}")


def _tensor(path: Path, var: Any, type_number: int) -> TensorSpec:
    if not (name := var.name or var.alias_name):
        raise bad_config(path, "a feed_var or fetch_var has no name")
    if type_number not in DTYPE_OF_NUMBER:
        known = ", ".join(map(str, DTYPE_OF_NUMBER))
        raise bad_config(path, f"{name!r} has type {type_number}, but the types are {known}")
    dtype = DTYPE_OF_NUMBER[type_number]
    return TensorSpec(name, dtype, None, var.is_lod_tensor, var.alias_name, dtype, tuple(var.shape))


def overlay(graph: Signature, config: Signature, path: Path, form: Format) -> Signature:
    """Inputs come in the config's order, and outputs in the graph's."""
    inputs = _inputs(graph, config, path, may_have_lod=form is not Format.ONNX)
    lod_comes_in = any(spec.has_lod for spec in inputs)
    outputs = tuple(
        _declare(spec, fetch, _gives_lod(spec, fetch, lod_comes_in)) if fetch else spec
        for spec, fetch in zip(graph.outputs, _fetches(graph, config, path), strict=True)
    )
    signature = Signature(inputs, outputs)
    check_names_differ(path, signature)
    return signature


def _gives_lod(output: TensorSpec, fetch: TensorSpec, lod_comes_in: bool) -> bool:
    """No one sign is enough: some stock releases mark every fetch, and some graphs mark none."""
    return output.has_lod + fetch.has_lod + lod_comes_in >= 2


def _inputs(
    graph: Signature, config: Signature, path: Path, may_have_lod: bool
) -> tuple[TensorSpec, ...]:
    unlisted = {spec.name: spec for spec in graph.inputs}
    matched = {feed.name: unlisted.pop(feed.name, None) for feed in config.inputs}
    stale = [name for name, spec in matched.items() if spec is None]
    listed = []
    for feed in config.inputs:
        spec = matched[feed.name]
        if spec is None:
            # Tools reorder inputs, so position says nothing: only a lone pair is beyond doubt.
            if not len(stale) == len(unlisted) == 1:
                names = ", ".join(repr(spec.name) for spec in graph.inputs)
                raise bad_config(
                    path, f"it feeds {feed.name!r}, but the model's inputs are {names}"
                )
            _, spec = unlisted.popitem()
            log.warning("%s feeds %r; taking that to mean the input %r", path, feed.name, spec.name)
        listed.append(_declare(spec, feed, feed.has_lod and may_have_lod))
    return (*listed, *unlisted.values())


def _fetches(graph: Signature, config: Signature, path: Path) -> list[TensorSpec | None]:
    """The fetch_var of each output: by name, else by position, as saving renames outputs."""
    names = [spec.name for spec in graph.outputs]
    if len(config.outputs) > len(names):
        raise bad_config(
            path, f"it has {len(config.outputs)} fetch_var, but the model's outputs are {names}"
        )
    matched: list[TensorSpec | None] = [None] * len(names)
    stale = []
    for position, fetch in enumerate(config.outputs):
        if fetch.name in names and not matched[names.index(fetch.name)]:
            matched[names.index(fetch.name)] = fetch
        else:
            stale.append((position, fetch))
    for position, fetch in stale:
        matched[matched.index(None) if matched[position] else position] = fetch
    return matched


def _declare(spec: TensorSpec, declared: TensorSpec, has_lod: bool) -> TensorSpec:
    return replace(
        spec,
        has_lod=has_lod,
        alias=declared.public_name,
        declared_dtype=declared.dtype,
        declared_shape=declared.declared_shape,
    )
