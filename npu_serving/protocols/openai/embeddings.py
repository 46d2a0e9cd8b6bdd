"""Texts to vectors, by any served encoder that has a tokenizer."""

import asyncio
import base64
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.catalog.served import Served
from npu_serving.core.errors import ServingError, quoted
from npu_serving.core.request import Caller, Outcome, Request
from npu_serving.core.tensors import OPEN, Array
from npu_serving.generation.checkpoint.files import read_object
from npu_serving.generation.parameters import Limits, refusal
from npu_serving.generation.text.tokenizer import Tokenizer
from npu_serving.protocols.openai.requests import given_in

_TAKES = {"input_ids", "attention_mask", "token_type_ids"}
_MOST_TEXTS, _AT_ONCE, _SHORTEST = 2048, 64, 32
_MOST_CHARACTERS_A_TOKEN = 256
_USUAL_LENGTH = 512


class Embedder:
    def __init__(self, served: Served) -> None:
        """It reads files, and so runs beside the loop. Whoever asks it holds `served`."""
        self._served: Served = weakref.proxy(served)
        takes = served.contract.inputs
        home = next((model.plan.spec.tokenizer for model in served.engine.models), None)
        if not (home and {"input_ids", "attention_mask"} <= takes.keys() <= _TAKES):
            raise refusal(
                "model",
                f"model {served.name!r} gives no embeddings; that needs an encoder that takes "
                f"{sorted(_TAKES)}, with a tokenizer.json beside it or --tokenizer-name-or-path",
            )
        self._tokenizer = Tokenizer(home)
        config = read_object(home, "config.json")
        is_pooled = "sentence_embedding" in served.contract.outputs
        self._takes_first = not is_pooled and _takes_first(home)
        self._fixed = (takes["input_ids"].shape or (OPEN,))[-1]
        reserved = 2 * ("roberta" in config.get("model_type", ""))
        longest = (
            config.get("max_position_embeddings", _USUAL_LENGTH) - reserved
            if self._fixed == OPEN
            else self._fixed
        )
        self._limits = Limits(longest, config.get("vocab_size", 1 << 31), frozenset(), {})

    async def answer(
        self, document: Mapping[str, Any], caller: Caller, deadline: float
    ) -> dict[str, Any]:
        given = given_in(document)
        texts, form, size = (
            given.pop("input", None),
            given.pop("encoding_format", "float"),
            given.pop("dimensions", None),
        )
        if given:
            name = min(given)
            raise refusal(
                name, f"the parameter {quoted(name)} is not supported", "unsupported_parameter"
            )
        if form not in ("float", "base64"):
            raise refusal(
                "encoding_format", f"encoding_format is float or base64, not {quoted(form)}"
            )
        coded, vectors = await asyncio.to_thread(self._tokens, texts), list[Array]()
        for start in range(0, len(coded), _AT_ONCE):
            vectors += await asyncio.gather(
                *(self._embed(each, caller, deadline) for each in coded[start : start + _AT_ONCE])
            )
        if size not in (None, len(vectors[0])):
            raise refusal(
                "dimensions", f"this model gives {len(vectors[0])} dimensions, not {quoted(size)}"
            )
        data = [
            {
                "object": "embedding",
                "index": at,
                "embedding": each if form == "float" else base64.b64encode(each.tobytes()).decode(),
            }
            for at, each in enumerate(vectors)
        ]
        used = sum(map(len, coded))
        return {
            "object": "list",
            "data": data,
            "usage": {"prompt_tokens": used, "total_tokens": used},
        }

    def _tokens(self, texts: Any) -> list[list[int]]:
        listed = texts if type(texts) is list and texts and type(texts[0]) is not int else [texts]
        if len(listed) > _MOST_TEXTS or not all(
            each and type(each) in (str, list) for each in listed
        ):
            raise refusal(
                "input",
                f"input is a text or up to {_MOST_TEXTS} of them, none empty, but got "
                f"{quoted(texts)}",
            )
        coded, limits = [], self._limits
        for each in listed:
            if len(each) > limits.context * _MOST_CHARACTERS_A_TOKEN:
                raise limits.too_long(f"an input has {len(each)} characters", "input")
            coded.append(
                self._tokenizer.encode_as_text(each)
                if type(each) is str
                else limits.tokens("input", each)
            )
            if len(coded[-1]) > limits.context:
                raise limits.too_long(f"an input has {len(coded[-1])}", "input")
        return coded

    async def _embed(self, tokens: list[int], caller: Caller, deadline: float) -> Array:
        """Padded to a power of two, so that texts of about one length share a batch."""
        count = len(tokens)
        padded = min(max(1 << (count - 1).bit_length(), _SHORTEST), self._limits.context)
        length = padded if self._fixed == OPEN else self._fixed
        rows = {"input_ids": tokens, "attention_mask": [1] * count, "token_type_ids": [0] * count}
        inputs = {
            name: np.array([rows[name] + [0] * (length - count)], spec.dtype)
            for name, spec in self._served.contract.inputs.items()
        }
        done: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._served.submit(
            Request(
                inputs, caller, lambda got: None if done.done() else done.set_result(got), deadline
            )
        )
        if isinstance(outputs := await done, ServingError):
            raise outputs
        states = outputs.get("sentence_embedding", next(iter(outputs.values())))[0].astype(
            np.float32
        )
        vector = (
            states
            if states.ndim == 1
            else states[0]
            if self._takes_first
            else states[:count].mean(axis=0)
        )
        return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12), np.float32)


def _takes_first(home: Path) -> bool:
    """Whether a text's vector is its first token's, and not the mean. Other ways are refused."""
    pooling = read_object(home / "1_Pooling", "config.json")
    ways = [
        str(value) if name == "pooling_mode" else name.removeprefix("pooling_mode_")
        for name, value in pooling.items()
        if value and name.startswith("pooling_mode")
    ]
    ways += sorted(each.name for each in home.glob("[0-9]_Dense"))
    if ways not in ([], ["mean"], ["mean_tokens"], ["cls"], ["cls_token"]):
        raise refusal(
            "model",
            f"this model makes its vectors by {' and '.join(ways)}, but only the mean and the "
            "first token are built; export it to ONNX with a sentence_embedding output",
        )
    return ways in (["cls"], ["cls_token"])
