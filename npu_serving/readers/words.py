"""Reads vocabulary files, and turns text into the numbers of its words."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from npu_serving.core.errors import quoted
from npu_serving.core.tensors import Array
from npu_serving.core.text import read_lines, read_text
from npu_serving.readers.chinese import convert_to_unicode

_MOST_CHARACTERS_A_TOKEN = 100
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_IMDB_SEPARATORS = re.compile(r"([;,.?!()\s])")


def _word_pieces(vocabulary: dict[str, int], lower_case: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def padded_encoder(file: Path, length: int) -> Callable[[str], dict[str, Array]]:
    """From a tokenizer.json or a BERT vocab.txt. It gives ids, positions, segments and mask."""
    tokenizer = _from_json(file) if file.suffix.lower() == ".json" else _from_vocabulary(file)
    tokenizer.enable_truncation(length)
    usual = tokenizer.token_to_id("[PAD]") or tokenizer.token_to_id("<pad>") or 0
    tokenizer.enable_padding(length=length, pad_id=(tokenizer.padding or {}).get("pad_id", usual))

    def encode(text: str) -> dict[str, Array]:
        row = tokenizer.encode(text[: length * _MOST_CHARACTERS_A_TOKEN])
        parts = {"ids": row.ids, "segments": row.type_ids, "mask": row.attention_mask}
        return {"positions": np.arange(length)} | {k: np.array(v) for k, v in parts.items()}

    return encode


def _from_json(file: Path) -> Any:
    try:
        return Tokenizer.from_str(read_text(file))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"cannot read a tokenizer from {file}: {error}") from None


def _from_vocabulary(file: Path) -> Any:
    words = read_word_pieces(file)
    check_has(file, words, "[CLS]", "[SEP]")
    beside = file.with_name("tokenizer_config.json")
    try:
        settings = dict(json.loads(read_text(beside))) if beside.is_file() else {}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{beside} is not a JSON object: {error}") from None
    tokenizer = _word_pieces(words, settings.get("do_lower_case", not is_cased(words)))
    # As in transformers, these stay whole where a text has them.
    tokenizer.add_special_tokens([token for token in _SPECIAL_TOKENS if token in words])
    ends = [(token, words[token]) for token in ("[SEP]", "[CLS]")]
    tokenizer.post_processor = processors.BertProcessing(*ends)
    return tokenizer


class FullTokenizer:
    """BERT's WordPiece."""

    def __init__(self, vocab_file: str | Path, do_lower_case: bool = True) -> None:
        self.vocab = read_word_pieces(Path(vocab_file))
        self.inv_vocab = {number: word for word, number in self.vocab.items()}
        self._tokenizer = _word_pieces(self.vocab, do_lower_case)

    def tokenize(self, text: str | bytes) -> list[str]:
        return list(self._tokenizer.encode(convert_to_unicode(text)).tokens)

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        return [self.vocab[token] for token in tokens]

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.inv_vocab[number] for number in ids]


class ChineseBertReader:
    """For any language that the vocabulary has. As in Paddle Serving, it adds no [SEP]."""

    def __init__(self, args: Mapping[str, Any] | None = None) -> None:
        args = args or {}
        file = Path(args.get("vocab_file", "vocab.txt"))
        if "vocab_file" not in args and not file.exists():
            raise FileNotFoundError(
                'ChineseBertReader downloads nothing: pass {"vocab_file": PATH}, or put the '
                "model's vocab.txt in the current folder"
            )
        self.tokenizer = FullTokenizer(file)
        self.vocab = self.tokenizer.vocab
        check_has(file, self.vocab, "[PAD]", "[CLS]", "[SEP]")
        self.max_seq_len: int = args.get("max_seq_len", 20)
        self.pad_id, self.cls_id, self.sep_id = (
            self.vocab[f"[{name}]"] for name in ("PAD", "CLS", "SEP")
        )
        self.feed_keys = ["input_ids", "position_ids", "segment_ids", "input_mask"]

    def process(self, line: str | bytes) -> dict[str, list[Any]]:
        tokens = ["[CLS]", *self.tokenizer.tokenize(line)[: self.max_seq_len - 2]]
        count, spare = len(tokens), self.max_seq_len - len(tokens)
        numbers = [self.tokenizer.convert_tokens_to_ids(tokens), list(range(count)), [0] * count]
        feeds = [each + [self.pad_id] * spare for each in numbers] + [[1] * count + [0] * spare]
        return dict(zip(self.feed_keys, feeds, strict=True))


class IMDBDataset:
    def load_resource(self, dictfile: str | Path) -> None:
        self._vocabulary = read_vocabulary(Path(dictfile))

    def get_words_only(self, line: str) -> list[int]:
        pieces = _IMDB_SEPARATORS.split(line.lower().replace("<br />", " ").strip())
        unknown = len(self._vocabulary)
        return [self._vocabulary.get(piece, unknown) for piece in pieces if piece not in ("", " ")]

    def get_words_and_label(self, line: str) -> tuple[list[int], list[int]]:
        """Of a line such as `a fine film | 1`."""
        words, _, label = line.rpartition("|")
        return self.get_words_only(words), [int(label)]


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
