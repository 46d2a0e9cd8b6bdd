"""Turns texts into vectors, with any served encoder that has a tokenizer."""

import asyncio
import base64
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_serving.core.errors import ServingError, bad_setup, quoted
from npu_serving.core.request import Caller, Outcome, Request
from npu_serving.core.tensors import OPEN, Array
from npu_serving.generation.checkpoint.files import EMBEDDING, other_task, read_object
from npu_serving.generation.embedding.modules import EmbeddingModules, read_settings
from npu_serving.generation.embedding.tokenizer import EncoderTokenizer
from npu_serving.generation.parameters import TokenLimits, refusal
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.openai.requests import given_in, prompts_in

_TAKES = {"input_ids", "attention_mask", "token_type_ids"}
_POOLED = "sentence_embedding"
_GIVES = (_POOLED, "last_hidden_state", "token_embeddings")
_MOST_TEXTS, _AT_ONCE, _SHORTEST = 2048, 64, 32
_MOST_CHARACTERS_A_TOKEN = 256
_USUAL_LENGTH = 512
_SEND_TEXTS = "Send texts; in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"


class Embedder:
    """Tokenizes texts, submits them to one encoder, and pools its outputs."""

    def __init__(self, served: ServedModel) -> None:
        """It reads files, and so runs beside the loop. Whoever asks it holds `served`."""
        self._served: ServedModel = weakref.proxy(served)
        takes, start = served.contract.inputs, f"model {served.name!r} gives no embeddings"
        files = next((model.plan.spec.text_files for model in served.kind.models), None)
        if not (files and {"input_ids", "attention_mask"} <= takes.keys() <= _TAKES):
            raise refusal(
                "model",
                f"{start}; that needs an encoder that takes {sorted(_TAKES)}, with a "
                "tokenizer.json beside it or --tokenizer-name-or-path",
            )
        self._fixed = (takes["input_ids"].shape or (OPEN,))[-1]
        home = files.snapshot.path_of(files.home)
        try:
            files.snapshot.check()
            self._read(home, files.snapshot.path_of(files.tokenizer))
        except ServingError as error:
            raise refusal("model", f"{start}: {error.message.replace(f'{home}/', '')}") from None

    def _read(self, home: Path, tokenizer: Path) -> None:
        config, settings = read_object(home, "config.json"), read_settings(home)
        self._prompts, self._usual_prompt = settings.prompts, settings.default_prompt_name
        self._output = _output_of(list(self._served.contract.outputs), config)
        self._modules = EmbeddingModules(settings, are_in_graph=self._output == _POOLED)
        self._tokenizer = EncoderTokenizer(tokenizer, settings.do_lower_case)
        # RoBERTa's positions begin after its padding token's.
        is_roberta = "roberta" in str(config.get("model_type"))
        reserved = config.get("pad_token_id", 1) + 1 if is_roberta else 0
        positions = config.get("max_position_embeddings", _USUAL_LENGTH) - reserved
        if settings.cuts_texts:
            own = min(self._tokenizer.config.get("model_max_length") or positions, positions)
            self._tokenizer.cut_at(settings.max_seq_length or int(own))
        longest = positions if self._fixed == OPEN else self._fixed
        self._limits = TokenLimits(longest, config.get("vocab_size", 1 << 31), frozenset(), {})

    async def answer(
        self, document: Mapping[str, Any], caller: Caller, deadline: float
    ) -> dict[str, Any]:
        given = given_in(document)
        texts, size = given.pop("input", None), given.pop("dimensions", None)
        form = given.pop("encoding_format", "float")
        prompt = self._prompt(given.pop("prompt_name", self._usual_prompt))
        if given:
            name = min(given)
            raise refusal(
                name, f"the parameter {quoted(name)} is not supported", "unsupported_parameter"
            )
        if form not in ("float", "base64"):
            raise refusal(
                "encoding_format", f"encoding_format is float or base64, not {quoted(form)}"
            )
        coded, vectors = await asyncio.to_thread(self._tokens, texts, prompt), list[Array]()
        prompt_length = self._tokenizer.prompt_length(prompt)
        for start in range(0, len(coded), _AT_ONCE):
            states = await asyncio.gather(
                *(self._states(each, caller, deadline) for each in coded[start : start + _AT_ONCE])
            )
            vectors += [self._modules.vector(each, prompt_length) for each in states]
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
        usage = {"prompt_tokens": used, "total_tokens": used}
        return {"object": "list", "data": data, "usage": usage}

    def _prompt(self, name: Any) -> str:
        if name not in (None, *self._prompts):
            message = f"prompt_name is one of {list(self._prompts)}, not {quoted(name)}"
            raise refusal("prompt_name", message)
        return self._prompts.get(name, "")

    def _tokens(self, texts: Any, prompt: str) -> list[list[int]]:
        listed = prompts_in(texts)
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
            is_text = type(each) is str
            if len(each) > limits.context * _MOST_CHARACTERS_A_TOKEN or (
                is_text and self._tokenizer.has_far_more(each, limits.context)
            ):
                raise limits.too_long(f"an input has {len(each)} characters", "input")
            coded.append(
                self._tokenizer.encode_cut(prompt + each) if is_text else self._ids(each, prompt)
            )
            if len(coded[-1]) > limits.context:
                raise limits.too_long(f"an input has {len(coded[-1])}", "input")
        return coded

    def _ids(self, given: list[Any], prompt: str) -> list[int]:
        if not self._tokenizer.could_give(given):
            raise refusal(
                "input",
                "input has token ids without this model's special tokens around them, so they may "
                f"be another tokenizer's. {_SEND_TEXTS}",
            )
        if prompt:
            raise refusal("input", f"a prompt cannot be put before token ids. {_SEND_TEXTS}")
        return self._limits.tokens("input", given)

    async def _states(self, tokens: list[int], caller: Caller, deadline: float) -> Array:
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

        def finish(outcome: Outcome) -> None:
            if not done.done():
                done.set_result(outcome)

        self._served.submit(Request(inputs, caller, finish, deadline))
        if isinstance(outputs := await done, ServingError):
            raise outputs
        states: Array = outputs[self._output][0]
        return states[:count] if states.ndim > 1 else states


def _output_of(outputs: list[str], config: Mapping[str, Any]) -> str:
    """Returns the output that has the states. A classifier's or a reranker's scores are none."""
    if made_for := other_task(config, EMBEDDING):
        raise bad_setup(f"it is a {made_for}, which was made for another task")
    name = next((each for each in _GIVES if each in outputs), outputs[0])
    if "logits" in name or "score" in name:
        raise bad_setup(f"its output {name!r} has scores for another task, and no token states")
    return name
