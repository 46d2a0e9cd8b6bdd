"""Vocabulary files: a word a line, numbered from 0, or followed by a tab and its number."""

from collections.abc import Mapping
from pathlib import Path

from npu_serving.core.errors import quoted
from npu_serving.core.text import read_lines


def read_vocabulary(file: Path) -> dict[str, int]:
    return _numbered(file, read_lines(file))


def _numbered(file: Path, lines: list[str]) -> dict[str, int]:
    words: dict[int, str] = {}
    for at, line in enumerate(lines):
        word, _, given = (part.strip() for part in line.strip().partition("\t"))
        if given and not given.isdecimal():
            problem = f"expected a word's number after the tab, but got {quoted(given)}"
            raise ValueError(f"{file}, line {at + 1}: {problem}")
        number = int(given or at)
        if words.get(number) and word:
            problem = f"{quoted(word)} and {quoted(words[number])} both have the number {number}"
            raise ValueError(f"{file}, line {at + 1}: {problem}")
        words[number] = words.get(number) or word
    return {word: number for number, word in words.items()}


def read_word_pieces(file: Path) -> dict[str, int]:
    """A BERT vocabulary, which must not have a title or blank lines that shift its numbers."""
    lines = [line.strip() for line in read_lines(file)]
    words = _numbered(file, lines)
    check_has(file, words, "[UNK]")
    if any("\t" in line for line in lines):
        return words
    if len(lines) > 2 and not any(lines[1::2]):
        raise ValueError(f"{file} has a blank line after each word, which doubles their numbers")
    first, second, *_ = [*filter(None, lines), ""]
    if not lines[0] or (second == "[PAD]" and not _is_special(first)):
        raise ValueError(
            f"{file} starts with {quoted(lines[0]) if lines[0] else 'a blank line'}, which shifts "
            "the number of every word; remove it"
        )
    return words


def check_has(file: Path, words: Mapping[str, int], *tokens: str) -> None:
    if missing := [token for token in tokens if token not in words]:
        raise ValueError(f"{file} has no line {missing[0]}; use the vocab.txt of the BERT model")


def is_cased(words: Mapping[str, int]) -> bool:
    """An uncased vocabulary has capitals only in special tokens, and in a few added words."""
    capitals = sum(word != word.lower() for word in words if not _is_special(word))
    return "A" in words or capitals > len(words) / 100


def _is_special(word: str) -> bool:
    return word.startswith(("[", "<"))
