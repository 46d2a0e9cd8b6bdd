"""Writes Paddle Serving's `serving_server_conf.prototxt`, and the client's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from npu_serving.core.errors import bad_setup
from npu_serving.core.paddle_types import NUMBER_OF_DTYPE
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import OPEN
from npu_serving.formats.prototxt import config_messages


def as_stock_declares(graph: Signature, feeds: str | None, fetches: str | None) -> Signature:
    """The outputs sorted by name, and the aliases, two comma lists, given out in that order."""
    outputs = tuple(sorted(graph.outputs, key=lambda each: each.name))
    return Signature(_declared(graph.inputs, feeds, "feed"), _declared(outputs, fetches, "fetch"))


def as_text(signature: Signature) -> str:
    return str(text_format.MessageToString(_message(signature)))


def write_confs(signature: Signature, folder: Path, side: str) -> None:
    (folder / f"serving_{side}_conf.prototxt").write_text(as_text(signature), encoding="utf-8")
    binary = _message(signature).SerializeToString()
    (folder / f"serving_{side}_conf.stream.prototxt").write_bytes(binary)


def _declared(
    tensors: tuple[TensorSpec, ...], listed: str | None, role: str
) -> tuple[TensorSpec, ...]:
    names = [each.name for each in tensors]
    aliases = names if listed is None else [alias.strip() for alias in listed.split(",")]
    if not len(aliases) == len(set(aliases) - {""}) == len(names):
        raise bad_setup(f"--{role}_alias_names needs a different name for each of {names}")
    return tuple(
        replace(each, alias=alias, declared_shape=_without_open_axes(each))
        for each, alias in zip(tensors, aliases, strict=True)
    )


def _without_open_axes(tensor: TensorSpec) -> tuple[int, ...]:
    return (OPEN,) if tensor.has_lod else tuple(n for n in tensor.shape or () if n != OPEN)


def _message(signature: Signature) -> Any:
    config = config_messages()["GeneralModelConfig"]()
    for role, tensors in (("feed", signature.inputs), ("fetch", signature.outputs)):
        for each in tensors:
            if each.public_dtype not in NUMBER_OF_DTYPE:
                raise bad_setup(f"{each.name!r} is {each.dtype}, a type that Paddle Serving lacks")
            getattr(config, f"{role}_var").add(
                name=each.name,
                alias_name=each.public_name,
                is_lod_tensor=each.has_lod,
                shape=each.declared_shape,
                **{f"{role}_type": NUMBER_OF_DTYPE[each.public_dtype]},
            )
    return config
