"""Builds streamed requests for the OpenAI API."""

import random
import re
from collections.abc import Sequence

import orjson

from npu_serving.client.transports.errors import malformed_reply
from npu_serving.core.errors import Cause, ServingError
from npu_serving.tools.bench.target import BenchWorkload, Target, parsed

_PROMPTS = 1024
_TEXT = re.compile(rb'"(?:content|reasoning_content|text)"\s*:\s*"[^"]')
_TOKENS = re.compile(rb'"completion_tokens"\s*:\s*(\d+)')
_ERROR_EVENT = re.compile(rb'^data: ?(\{\s*"error".*)', re.MULTILINE)


def models(target: Target) -> list[str]:
    try:
        return [str(each["id"]) for each in parsed(target.get("/v1/models"))["data"]]
    except (LookupError, TypeError) as error:
        raise malformed_reply("a list of models", error) from None


def bodies(target: Target, prompt: str | None, max_tokens: int) -> list[bytes]:
    prompts = _made_up_prompts() if prompt is None else [prompt]
    options = {
        "model": target.model,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if target.form == "chat":
        chats = ([{"role": "user", "content": text}] for text in prompts)
        return [orjson.dumps({**options, "messages": chat}) for chat in chats]
    return [orjson.dumps({**options, "prompt": text}) for text in prompts]


def workload(target: Target, bodies: Sequence[bytes]) -> BenchWorkload:
    path = "/v1/chat/completions" if target.form == "chat" else "/v1/completions"
    return BenchWorkload([target.json_call(path, body) for body in bodies], _count_tokens, _TEXT)


def _made_up_prompts() -> list[str]:
    """They differ from the first word on, so that a prefix cache cannot skip the work."""
    numbers = random.Random(0).sample(range(100_000), _PROMPTS)
    return [f"{number} ships left the harbour. Tell their story at length." for number in numbers]


def _count_tokens(reply: bytes) -> int:
    if failure := _ERROR_EVENT.search(reply):
        raise ServingError(Cause.INTERNAL, failure[1].decode(errors="replace"))
    counts = _TOKENS.findall(reply)
    return int(counts[-1]) if counts else 0
