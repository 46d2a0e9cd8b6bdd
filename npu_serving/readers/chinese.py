"""Prepares Chinese text for Baidu's LAC word tagger and Senta sentiment models."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.core.errors import quoted
from npu_serving.core.text import read_lines


def convert_to_unicode(text: str | bytes) -> str:
    return text.decode(errors="ignore") if isinstance(text, bytes) else text


class LACReader:
    """Turns characters into LAC's numbers, and its tags into words."""

    def __init__(self, dict_folder: str | Path = "") -> None:
        files = [Path(dict_folder or "lac_dict", f"{name}.dic") for name in ("word", "tag", "q2b")]
        for file in files:
            _check_supplied(file, "LACReader", "the folder of word.dic, tag.dic and q2b.dic")
        words, labels, replacements = map(_read_pairs, files)
        self.id2word_dict, self.word2id_dict = dict(words), _by_name(files[0], words, "OOV")
        self.id2label_dict, self.label2id_dict = dict(labels), _by_name(files[1], labels, "O")
        self.word_replace_dict = dict(replacements)
        self.vocab_size = max(self.word2id_dict.values()) + 1
        self.num_labels = max(self.label2id_dict.values()) + 1

    def word_to_ids(self, words: str | bytes) -> list[int]:
        plain = (self.word_replace_dict.get(each, each) for each in convert_to_unicode(words))
        return [self.word2id_dict.get(each, self.word2id_dict["OOV"]) for each in plain]

    def label_to_ids(self, labels: Iterable[str]) -> list[int]:
        return [self.label2id_dict.get(each, self.label2id_dict["O"]) for each in labels]

    def process(self, sent: str | bytes) -> list[int]:
        return self.word_to_ids(convert_to_unicode(sent).strip())

    def parse_result(self, words: str | bytes, crf_decode: Any) -> list[str]:
        """The words of the text, given the model's tag for each of its characters."""
        tags = [self.id2label_dict[str(number)] for number in np.ravel(crf_decode).tolist()]
        text = convert_to_unicode(words)
        if len(text) != len(tags):
            text = text.strip()  # As `process` did.
        if len(text) < len(tags):
            raise ValueError(f"got {len(tags)} tags for a text of {len(text)} characters")
        found: list[str] = []
        for character, tag, before in zip(text, tags, ["", *tags], strict=False):
            if not found or tag.endswith("-B") or tag == "O" != before:
                found.append("")
            found[-1] += character
        return found


class SentaReader:
    """Turns words into Senta's numbers. As in Paddle Serving, `max_seq_len` has no effect."""

    def __init__(self, vocab_path: str | Path = "", max_seq_len: int = 20) -> None:
        self.max_seq_len = max_seq_len
        self.word_dict = self.load_vocab(vocab_path)

    def load_vocab(self, vocab_path: str | Path) -> dict[str, int]:
        file, numbers = Path(vocab_path or "senta_vocab.txt"), {}
        _check_supplied(file, "SentaReader", "the model's vocabulary")
        for line in filter(None, map(str.strip, read_lines(file))):
            word, number = line.split("\t")[:2] if "\t" in line else ("", line)
            numbers[word] = _number(file, number)
        return numbers | {"<unk>": len(numbers)}

    def process(self, cols: Iterable[str]) -> list[int]:
        return [self.word_dict.get(word, len(self.word_dict)) for word in cols]


def _check_supplied(file: Path, reader: str, argument: str) -> None:
    if not file.is_file():
        raise FileNotFoundError(
            f"{reader} downloads nothing: supply {file.absolute()}, or pass the path of {argument}"
        )


def _read_pairs(file: Path) -> list[tuple[str, str]]:
    rows = (line.split("\t") for line in read_lines(file))
    return [(row[0], row[1]) for row in rows if len(row) == 2]


def _by_name(file: Path, pairs: list[tuple[str, str]], for_unknown: str) -> dict[str, int]:
    """Several names may share a number."""
    numbers = {name: _number(file, number) for number, name in pairs}
    if for_unknown not in numbers:
        raise ValueError(f"{file} has no line with a number, a tab and {for_unknown}")
    return numbers


def _number(file: Path, text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{file}: expected a word's number, but got {quoted(text)}")
    return int(text)
