"""Has the stock parts on which scripts build a BERT reader of their own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_serving.core.tensors import Array


class ReaderBase:
    """Holds the names of the inputs that a reader fills."""

    def __init__(self) -> None:
        self.feed_keys: list[str] = []

    def set_feed_keys(self, keys: list[str]) -> None:
        self.feed_keys = keys

    def get_feed_keys(self) -> list[str]:
        return self.feed_keys


def pad_batch_data(
    insts: Sequence[Sequence[int]],
    pad_idx: int = 0,
    max_seq_len: int = 128,
    return_pos: bool = False,
    return_input_mask: bool = False,
    return_max_len: bool = False,
    return_num_token: bool = False,
    return_seq_lens: bool = False,
) -> Any:
    """The rows as [rows, max_seq_len, 1], or a list of that and the other results asked for."""
    lengths = [len(row) for row in insts]
    if max(lengths, default=0) > max_seq_len:
        raise ValueError(f"a row has {max(lengths)} tokens, but max_seq_len is {max_seq_len}")

    def padded(rows: Sequence[Sequence[int]], filler: int) -> Array:
        filled = [[*row, *[filler] * (max_seq_len - len(row))] for row in rows]
        return np.array(filled, np.int64).reshape(-1, max_seq_len, 1)

    results = [
        (True, padded(insts, pad_idx)),
        (return_pos, padded([range(length) for length in lengths], pad_idx)),
        (return_input_mask, padded([[1] * length for length in lengths], 0)),
        (return_max_len, max_seq_len),
        (return_num_token, sum(lengths)),
        (return_seq_lens, np.array(lengths, np.int64).reshape(-1, 1)),
    ]
    wanted = [result for is_wanted, result in results if is_wanted]
    return wanted if len(wanted) > 1 else wanted[0]
