"""OCR dictionaries, which list the characters of a recogniser's classes."""

import string
from pathlib import Path

from npu_serving.core.errors import quoted
from npu_serving.core.text import read_lines


class CharacterDictionary:
    """A dictionary file, or with no file the digits and the small Latin letters.

    PaddleOCR takes each line for a class, even an empty one. Paddle Serving takes each character.
    The model's number of classes tells which of them the file was written for.
    """

    def __init__(self, file: Path | None) -> None:
        self._source = file or "the dictionary of char_type 'en'"
        lines = read_lines(file) if file else list(string.digits + string.ascii_lowercase)
        entries = [line.strip() or line[:1] for line in lines]  # A lone space is a character.
        self._entries = [entry for entry in entries if entry]
        self._joined = list("".join(lines))
        self._readings = (entries, self._entries, self._joined)

    def characters(self, classes: int | None) -> list[str]:
        """The text of each class but the blank. Raises ValueError if the count does not fit."""
        entries = self._entries
        if classes is None:
            return [*(entries if all(len(each) == 1 for each in entries) else self._joined), " "]
        # Most models have a class for the space, which the file leaves out.
        for reading in self._readings:
            if len(reading) == classes - 2:
                return [*reading, " "]
        # With a title, such a model's file would seem to fit a model that has no space.
        if len(entries) > 1 and len(entries[0]) > 1 and all(len(each) == 1 for each in entries[1:]):
            raise ValueError(
                f"{self._source} starts with {quoted(entries[0])}, which is not one character; "
                "if that is a title or the blank class, remove it"
            )
        for reading in self._readings:
            if len(reading) == classes - 1:
                return reading
        raise ValueError(
            f"{self._source} has {len(entries)} entries, but the model's {classes} classes need "
            f"{classes - 2}, or {classes - 1} if it adds no space; use the dictionary that the "
            "model was trained with"
        )
