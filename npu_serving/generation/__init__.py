"""Runs language models on a card, a GPU or the CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_serving.generation.api import Generator, from_pretrained
    from npu_serving.generation.text.stream import Piece

__all__ = ["Generator", "Piece", "from_pretrained"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("npu_serving.generation.api"), name)
