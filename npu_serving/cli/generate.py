"""Continue a prompt with a language model, or time it."""

import argparse
import json
import time
from typing import TYPE_CHECKING, Any

from npu_serving.cli import generation_flags
from npu_serving.settings.command_line import spell_out

if TYPE_CHECKING:
    from npu_serving.generation import Generator

__all__ = ["add_arguments", "run", "spell_out"]

_BENCH_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    parser.add_argument("--chat", action="store_true", help="send it as a user's message")
    parser.add_argument(
        "--bench", action="store_true", help="report speed and memory, after a warm-up"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    generation_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    prompt = [{"role": "user", "content": args.prompt}] if args.chat else args.prompt
    parameters = generation_flags.parameters(args)
    with generation_flags.load(args) as model:
        if args.bench:
            report = _bench(model, prompt, parameters)
            print(json.dumps(report, ensure_ascii=False) if args.json else _in_words(report))
        elif args.json:
            report = {"text": model.generate(prompt, **parameters), "devices": model.devices}
            print(json.dumps(report, ensure_ascii=False))
        else:
            generation_flags.show(model.stream(prompt, **parameters))
    return 0


def _bench(model: "Generator", prompt: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    if not (parameters["max_new_tokens"] or parameters["max_length"]):
        parameters["max_new_tokens"] = _BENCH_TOKENS
    # With other tokens than the prompt's, which would then be found in the cache.
    model.generate([0] * 8, max_new_tokens=4, ignore_eos=True)
    started = time.perf_counter()
    timed = [
        (time.perf_counter(), piece.text)
        for piece in model.stream(prompt, ignore_eos=True, **parameters)
    ]
    first, last = timed[0][0], timed[-1][0]
    return {
        "text": "".join(text for _, text in timed),
        "devices": model.devices,
        "new_tokens": len(timed),
        "time_to_first_token_ms": round((first - started) * 1e3, 1),
        "tokens_per_second": round((len(timed) - 1) / (last - first), 1) if last > first else None,
        "memory_mb": {device: size >> 20 for device, size in model.memory().items()},
    }


def _in_words(report: dict[str, Any]) -> str:
    memory = ", ".join(f"{size} MB on {device}" for device, size in report["memory_mb"].items())
    return (
        f"{report['text']}\n\n"
        f"time to first token: {report['time_to_first_token_ms']} ms\n"
        f"tokens a second:     {report['tokens_per_second']}, over {report['new_tokens']} tokens\n"
        f"device memory:       {memory}"
    )
