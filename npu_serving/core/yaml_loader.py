"""Loads YAML safely, without the rules of YAML 1.1 that silently change a value."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml

from npu_serving.core.errors import quoted

log = logging.getLogger(__name__)

_MOST_VALUES = 100_000
_DEEPEST = 64
_LONGEST_NUMBER = 100
# `010` is not 8, `1:30` is not 90, and the folder `1.10` is not `1.1`.
_KEPT_AS_TEXT = re.compile(r"[-+]?0[\d_]+|.*:.*|\d+\.\d+0")
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


def load(text: str, source: str) -> Any:
    """Raises yaml.YAMLError, or RecursionError."""
    loader = _Loader(text)
    if (root := loader.get_single_node()) is None:
        return None
    seen = set()
    for count, node in enumerate(_expanded(root, 0)):
        if count == _MOST_VALUES:
            raise _mistake(root, f"with its aliases written out, it has over {count} values")
        if isinstance(node, yaml.MappingNode) and node not in seen:
            seen.add(node)
            _warn_of_repeats(node, source)
    return loader.construct_document(root)


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        text = node.value
        if node.tag in _NUMBERS and (len(text) > _LONGEST_NUMBER or _KEPT_AS_TEXT.fullmatch(text)):
            return text
        try:
            text.encode()
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            kind = node.tag.rpartition(":")[2]
            raise _mistake(node, f"{quoted(text)} is not a valid {kind}") from None


def _expanded(node: Any, depth: int) -> Iterator[Any]:
    if depth > _DEEPEST:
        raise _mistake(node, f"it is nested over {_DEEPEST} deep, or holds itself by an alias")
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for item in node.value:
            for child in item if isinstance(item, tuple) else [item]:
                yield from _expanded(child, depth + 1)


def _warn_of_repeats(mapping: Any, source: str) -> None:
    """Only a warning, since Paddle Serving runs such files."""
    names = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in names:
                where = f"{source}, line {key.start_mark.line + 1}"
                log.warning("%s: %s is set again, and the last one wins", where, quoted(key.value))
            names.add(key.value)


def _mistake(node: Any, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
