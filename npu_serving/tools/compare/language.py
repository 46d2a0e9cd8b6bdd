"""Compares language models by their logits along a text, from the engine that serves them."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import EngineOptions, Signature, TensorSpec
from npu_serving.core.tensors import OPEN, Tensors
from npu_serving.generation.api import Generator, wait_for
from npu_serving.generation.checkpoint.files import fetch
from npu_serving.generation.options import LanguageOptions, LanguagePlan
from npu_serving.generation.worker.sampling import Sampling
from npu_serving.tools.compare.comparison import Comparison, known_by_tensors
from npu_serving.tools.compare.sides import Side, SideChoice

SIGNATURE = Signature(
    (TensorSpec("input_ids", np.dtype(np.int64), (1, OPEN)),),
    (TensorSpec("logits", np.dtype(np.float32), (OPEN, OPEN)),),
)
_TEXTS = (
    "The river froze early that year, so the ferry stayed in port until March.",
    "def area(radius):\n    return math.pi * radius ** 2",
    "春天来了，河边的柳树又绿了。",  # noqa: RUF001
)
_MOST_STEPS = 12


class LanguageSide(Generator):
    @property
    def precision(self) -> str:
        return self._model.process.load_plan.precision

    @property
    def label(self) -> str:
        return f"our decoder on {', '.join(self.devices)}, {self.precision}"

    def examples(self) -> list[Tensors]:
        return [{"input_ids": np.array([self._model.tokenizer.encode(text)])} for text in _TEXTS]

    def run(self, inputs: Tensors) -> Tensors:
        """Of the last tokens, one step each, and centred, since only their differences count."""
        tokens, vocabulary = inputs["input_ids"][0].tolist(), self._model.limits.vocabulary
        prepared = wait_for(self._model.prepare(tokens, {"ignore_eos": True}, None))
        cut = max(len(tokens) - _MOST_STEPS + 1, 1)
        prompt, forced, every = tokens[:cut], [*tokens[cut:], 0], Sampling(logprobs=vocabulary)
        job = replace(
            prepared.job, prompt=prompt, forced=forced, most_tokens=len(forced), sampling=every
        )
        pieces = self._run(replace(prepared, job=job))
        logs = np.array([[log for _, log in sorted(piece.odds[0].likeliest)] for piece in pieces])
        return {"logits": (logs - logs.mean(axis=1, keepdims=True)).astype(np.float32)}


class LanguageComparison(Comparison):
    """Is the `Comparison` of a decoder."""

    def __init__(
        self, model: str, language: LanguageOptions, options: EngineOptions, stack: ExitStack
    ) -> None:
        super().__init__(known_by_tensors(Path(model).name, SIGNATURE, options), stack)
        self._path, self._language = fetch(model), language
        self._opened: list[LanguageSide] = []

    def open(self, choice: SideChoice) -> Side:
        if choice.is_saved:
            return super().open(choice)
        if choice.url:
            raise bad_setup("a server gives no logits, so a language model is compared here")
        language = self._language
        if choice.is_on_cpu:
            language = replace(
                language, tensor_model_parallel_size=1, pipeline_model_parallel_size=1
            )
        options, path = choice.options(self.spec.options), choice.path or self._path
        plan = LanguagePlan(self.spec.name, path, language, options, choice.placement)
        self._opened.append(side := LanguageSide(plan))
        self._stack.callback(side.close)
        return side

    def _made_up(self, side: Side) -> Iterator[list[Tensors]]:
        yield self._opened[0].examples()
