"""Reads label files, which name a model's classes, one on each line."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from npu_serving.core.errors import bad_setup, quoted
from npu_serving.core.text import read_lines

log = logging.getLogger(__name__)

_BACKGROUND = re.compile(r"[\W\d_]*(background|背景)[\W_]*", re.IGNORECASE)
# Pascal VOC's 20 is the shortest common list that models extend with a background class.
_LONG_LIST = 20


@dataclass
class Labels:
    """Holds a label file. How its blank lines are read depends on the number of classes."""

    source: str
    lines: list[str]
    """Without the empty ones at the end."""
    filled: list[str]
    """The lines that are not blank."""
    may_be_partial: bool
    """Whether the last classes may have no label, as Triton allows."""
    _has_warned: bool = False

    def names(self, classes: int) -> list[str]:
        """The labels in the order of the classes. Raises ServingError if they may be shifted."""
        lines, filled = self.lines, self.filled
        for reading in (lines, filled):
            if len(reading) == classes:
                return reading
        if len(filled) == classes + 1:
            if _BACKGROUND.fullmatch(filled[0]):
                return filled[1:]
            if _BACKGROUND.fullmatch(filled[-1]):
                return filled[:-1]
        lacks_background = len(lines) == classes - 1 >= _LONG_LIST
        if self.may_be_partial and len(lines) < classes and not lacks_background:
            if not self._has_warned:
                self._has_warned = True
                log.warning("%s names only %d of %d classes", self.source, len(lines), classes)
            return lines
        fix = (
            f"if its first line, {quoted(lines[0])}, is a title, remove it"
            if len(lines) > classes
            else "give each class a line, and the background class too if the model has one"
        )
        raise bad_setup(
            f"{self.source} has {len(lines)} lines, but the model has {classes} classes; {fix}"
        )


def read_labels(path: Path, source: str | None = None, may_be_partial: bool = False) -> Labels:
    """`source` is what messages call the file."""
    lines = [line.strip() or line for line in read_lines(path)]  # A space may be a class.
    while lines and not lines[-1]:
        lines.pop()
    filled = [line for line in lines if line.strip()]
    return Labels(source or str(path), lines, filled, may_be_partial)
