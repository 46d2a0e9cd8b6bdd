"""Loads an encoder's tokenizer, with the settings that transformers lays over its file."""

from collections.abc import Sequence
from pathlib import Path

from npu_serving.generation.text.tokenizer import PIECE, Tokenizer

_OF_BERTS_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_AS_SAVED = ("PreTrainedTokenizerFast", "TokenizersBackend")


class EncoderTokenizer(Tokenizer):
    """Tokenises and truncates texts as sentence-transformers does."""

    def __init__(self, path: Path, lowers_case: bool) -> None:
        super().__init__(path)
        from tokenizers import normalizers, pre_tokenizers

        inner, config = self._inner, self.config
        own = {} if config.get("tokenizer_class") in _AS_SAVED else config
        if isinstance(inner.normalizer, normalizers.BertNormalizer):
            for key in own.keys() & _OF_BERTS_NORMALIZER.keys():
                setattr(inner.normalizer, _OF_BERTS_NORMALIZER[key], own[key])
        if isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in own:
            inner.pre_tokenizer.add_prefix_space = bool(own["add_prefix_space"])
        if lowers_case:
            rest = [] if inner.normalizer is None else [inner.normalizer]
            inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
        self._around_any_text = self.encode("")

    def cut_at(self, length: int) -> None:
        """From now on a longer text loses its end, but not the special token that closes it."""
        self._inner.enable_truncation(length, direction=self.config.get("truncation_side", "right"))

    def encode_cut(self, text: str) -> list[int]:
        """As `encode`, without tokenising much more of a long text than `cut_at` keeps."""
        cut, size, before = self._inner.truncation, PIECE // 2, None
        while cut and size < len(text):
            tokens = self.encode(text[:size] if cut["direction"] == "right" else text[-size:])
            if tokens == before and len(tokens) == cut["max_length"]:
                return tokens
            size, before = 2 * size, tokens
        return self.encode(text)

    def has_far_more(self, text: str, count: int) -> bool:
        return not self._inner.truncation and super().has_far_more(text, count)

    def prompt_length(self, prompt: str) -> int:
        """Returns how many of a text's first tokens are those of this prompt, such as `[CLS]`."""
        tokens = self.encode(prompt) if prompt else []
        return len(tokens) - bool(tokens and tokens[-1] in self.specials.values())

    def could_give(self, tokens: Sequence[object]) -> bool:
        """Whether the special tokens around `tokens` show that they are this tokenizer's."""
        around, opening = self._around_any_text, len(self._opening)
        ends = [*tokens[:opening], *tokens[len(tokens) - len(around) + opening :]]
        return bool(around) and ends == around
