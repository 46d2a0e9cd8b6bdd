"""Chat with a language model. /clear forgets the chat; /exit or Ctrl-D ends it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress

from npu_serving.cli import generation_flags
from npu_serving.core.errors import Cause, ServingError
from npu_serving.settings.command_line import spell_out

__all__ = ["add_arguments", "run", "spell_out"]

_EXITS = ("/exit", "/quit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", help="a system message to begin with")
    generation_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    opening = [{"role": "system", "content": args.system}] if args.system else []
    turns: list[dict[str, str]] = []
    with generation_flags.load(args) as model:
        for line in _lines():
            if line == "/clear":
                turns = []
                continue
            turns.append({"role": "user", "content": line})
            while turns:
                try:
                    if len(turns) > 1 and not (args.max_new_tokens or args.max_length):
                        # Never read, so it runs nothing: it raises if an answer has little room.
                        model.stream([*opening, *turns], max_new_tokens=model.context // 4)
                    answer = generation_flags.show(
                        model.stream([*opening, *turns], **generation_flags.parameters(args))
                    )
                    turns.append({"role": "assistant", "content": answer})
                except KeyboardInterrupt:
                    turns.pop()
                    print()
                except ServingError as error:
                    if _makes_room(turns, error):
                        continue
                break
    return 0


def _makes_room(turns: list[dict[str, str]], error: ServingError) -> bool:
    """Whether to try again, with the oldest exchange forgotten."""
    is_too_long = getattr(error, "code", None) == "context_length_exceeded"
    if is_too_long and len(turns) > 1:
        print("(the context is full, so the oldest exchange is forgotten)", file=sys.stderr)
        del turns[:2]
        return True
    if error.cause is Cause.INVALID_INPUT and not is_too_long:
        raise error
    print(f"npu-serving: {error}", file=sys.stderr)
    turns.pop()
    return False


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives `input` a history.
    with suppress(EOFError):
        while (line := input("> " * is_typed).strip()) not in _EXITS:
            if line:
                yield line
