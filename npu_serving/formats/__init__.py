"""Reads a model's files and signature, with no engine imported and no weights held."""

from npu_serving.formats.model import read_model

__all__ = ["read_model"]
