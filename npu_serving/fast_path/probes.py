"""Made-up values, to prove that a short cut gives what the long way gives."""

import hashlib

import numpy as np
import orjson

from npu_serving.core.tensors import Array, Tensors


def probes_like(tensors: Tensors) -> dict[str, Array]:
    """Finite, over each type's whole range, and with no byte as it was."""
    return {name: _probe(name, values) for name, values in tensors.items()}


def with_top_bits_flipped(tensors: Tensors) -> dict[str, Array]:
    """Of every byte. Varints can pass for raw bytes one way, but not both."""
    return {
        name: (each.view(np.uint8) ^ np.uint8(0x80)).view(each.dtype)
        for name, each in tensors.items()
    }


def as_text(values: Array) -> bytes:
    """A JSON list."""
    return orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)


def are_plain_numbers(tensors: Tensors) -> bool:
    return all(each.dtype.kind in "iuf" and each.size and each.ndim for each in tensors.values())


def _probe(name: str, values: Array) -> Array:
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(values.nbytes), np.uint8)
    if values.dtype.kind == "f":
        noise = noise & np.uint8(0xBF)  # An exponent of all ones is NaN or infinite.
    else:
        noise = np.append(noise[:-1], noise[-1] | np.uint8(0x80))  # No varint ends like this.
    is_same = noise == np.frombuffer(values.tobytes(), np.uint8)
    return np.frombuffer((noise ^ is_same).tobytes(), values.dtype).reshape(values.shape)
