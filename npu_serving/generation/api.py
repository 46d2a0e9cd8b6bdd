"""Runs a language model in your own program, with no server."""

import asyncio
import math
import threading
import weakref
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from npu_serving.core.errors import ServingError, bad_setup, invalid
from npu_serving.core.spec import DEFAULT_THREADS, EngineOptions, default_cache_dir
from npu_serving.deployment.plan import Placement
from npu_serving.devices.cpu import usable_cores
from npu_serving.generation.checkpoint.files import fetch
from npu_serving.generation.model import LanguageModel, PreparedPrompt
from npu_serving.generation.options import LanguageOptions, LanguagePlan
from npu_serving.generation.prompts import Chat
from npu_serving.generation.text.stream import Piece

__all__ = ["Generator", "Piece", "from_pretrained"]

_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "max_context",
    "max_streams",
)
_Result = TypeVar("_Result")
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


def from_pretrained(
    model: str | Path,
    *,
    use_ascend_cl: bool = False,
    npu_ids: str | None = None,
    gpu_ids: Sequence[int] = (),
    no_fallback: bool = False,
    precision: str | None = None,
    threads: int | None = None,
    cache_dir: str | Path | None = None,
    **language: Any,
) -> "Generator":
    """`model` is a folder or a hub name. Each option is the server's flag of that name."""
    known = [each.name for each in fields(LanguageOptions)]
    if unknown := sorted(language.keys() - known):
        raise TypeError(f"from_pretrained has no option {unknown[0]!r}; it has {', '.join(known)}")
    for size in _SIZES:
        if (given := language.get(size)) is not None and not (type(given) is int and given > 0):
            raise bad_setup(f"{size} is a whole number above 0, not {given!r}")
    if precision not in (None, "fp32", "fp16", "int8"):
        raise bad_setup(f"precision is fp32, fp16 or int8, not {precision!r}")
    folder = Path(cache_dir or default_cache_dir()).absolute()
    options = EngineOptions(folder, threads or min(usable_cores(), DEFAULT_THREADS), precision)
    placement = Placement(
        use_npu=use_ascend_cl or npu_ids is not None,
        npu_ids=None if npu_ids is None else str(npu_ids),
        runtime_ids=tuple(gpu_ids),
        use_gpu=bool(gpu_ids),
        fallback=not no_fallback,
    )
    name = Path(model).absolute().name
    plan = LanguagePlan(name, fetch(model), LanguageOptions(**language), options, placement)
    return Generator(plan)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Its thread never ends, since a worker dies with the thread that started it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="npu_serving-generation", daemon=True).start()
    return loop


def wait_for(work: Coroutine[Any, Any, _Result]) -> _Result:
    running = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return running.result()
    finally:
        running.cancel()


@dataclass
class _Caller:
    gone: bool = False


def _unload(model: LanguageModel) -> None:
    unloading = asyncio.run_coroutine_threadsafe(model.unload(), _loop())
    if threading.current_thread().name != "npu_serving-generation":
        unloading.result()


class Generator:
    """Generates text. Threads may share it, and their requests are then batched together."""

    def __init__(self, plan: LanguagePlan) -> None:
        self._model = LanguageModel(plan)
        self._closing = weakref.finalize(self, _unload, self._model)
        try:
            wait_for(self._model.load())
        except BaseException:
            self.close()
            raise

    @property
    def devices(self) -> list[str]:
        return self._model.process.load_plan.device_names

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer."""
        return self._model.limits.context

    def generate(self, prompt: Prompt, *, adapter: str | None = None, **parameters: Any) -> str:
        """The new text alone. `prompt` is a text, tokens, or a chat's messages."""
        return "".join(piece.text for piece in self.stream(prompt, adapter=adapter, **parameters))

    def stream(
        self, prompt: Prompt, *, adapter: str | None = None, **parameters: Any
    ) -> Iterator[Piece]:
        """A piece for each token. Closing the iterator frees the request's slot."""
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        given = Chat(prompt) if is_chat else prompt
        return self._run(wait_for(self._model.prepare(given, parameters, adapter)))

    def score(self, text: str | Sequence[int], *, adapter: str | None = None) -> list[float]:
        """The natural logarithm of each token's probability, after the first."""
        prepared = wait_for(self._model.prepare(text, {"logprobs": 0, "ignore_eos": True}, adapter))
        first, *rest = prepared.job.prompt
        job = replace(prepared.job, prompt=[first], forced=rest, most_tokens=len(rest))
        pieces = self._run(replace(prepared, job=job)) if rest else ()
        return [piece.odds[0].chosen for piece in pieces]

    def memory(self) -> dict[str, int]:
        """Bytes that the model holds on each device."""
        return wait_for(self._model.process.measure_memory())

    def close(self) -> None:
        self._closing()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, prepared: PreparedPrompt) -> Iterator[Piece]:
        if not self._closing.alive:
            raise invalid("the model has been closed")
        pieces, caller = SimpleQueue[Piece | ServingError](), _Caller()
        _loop().call_soon_threadsafe(self._model.start, prepared, caller, math.inf, pieces.put)
        try:
            while not isinstance(piece := pieces.get(), ServingError):
                yield piece
                if piece.finish_reason:
                    return
            raise piece
        finally:
            caller.gone = True
