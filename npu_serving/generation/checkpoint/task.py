"""The task that a checkpoint was made for, as its config names it."""

import re
from collections.abc import Mapping
from typing import Any

GENERATION = ("CausalLM", "ConditionalGeneration")
EMBEDDING = ("MaskedLM", "PreTraining")
"""These heads only serve to train the encoder, so it is whole without them."""


def other_task(config: Mapping[str, Any], tasks: tuple[str, ...]) -> str | None:
    """Returns the class in `architectures` that was made for none of `tasks`, if there is one."""
    classes = config.get("architectures")
    for name in map(str, classes if isinstance(classes, list) else ()):
        if (match := re.search(r"For([A-Z]\w*)$", name)) and match[1] not in tasks:
            return name
    return None
