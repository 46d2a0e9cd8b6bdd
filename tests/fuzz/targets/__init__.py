"""One module a target. None needs atheris.

`FORMS` lists the target's kinds of input, `WORDS` is its dictionary, and `COVERS` names the
product's files that it should reach.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from random import Random
from typing import NamedTuple

from tests.fuzz.mutations import mutate_bytes

NAMES = ("sniffing", "brpc", "tensors", "text_arrays", "configs", "npu_smi")


class Form(NamedTuple):
    check: Callable[[bytes], object]
    """Raises for a finding. It gives something true if the parser accepted the input."""
    seeds: Sequence[bytes]
    """The parser accepts each."""
    reshape: Callable[[bytes, Random], bytes] | None = None
    """A mutation that keeps the syntax. It raises ValueError where that is already broken."""


class Target:
    """An input's first byte chooses its form."""

    def __init__(self, name):
        module = import_module(f"{__name__}.{name}")
        self.forms, self.covers = module.FORMS, module.COVERS
        self.words = [word.encode() if isinstance(word, str) else word for word in module.WORDS]
        self.seeds = [
            bytes([number]) + seed for number, form in enumerate(self.forms) for seed in form.seeds
        ]

    def check(self, data):
        return self._form_of(data).check(data[1:])

    def mutate(self, data, random, blindly=None):
        reshape = self._form_of(data).reshape
        if reshape and random.random() < 0.6:
            with suppress(ValueError):
                return data[:1] + reshape(data[1:], random)
        if blindly and random.random() < 0.7:
            return blindly(data)
        return data[:1] + mutate_bytes(data[1:], random, self.words)

    def _form_of(self, data):
        return self.forms[data[0] % len(self.forms) if data else 0]
