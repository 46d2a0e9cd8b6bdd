"""Turns a text or a chat into a prompt's tokens. It may be slow, so it runs in a thread."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from npu_serving.core.errors import quoted
from npu_serving.generation.parameters import TokenLimits, refusal
from npu_serving.generation.text.templates import Template
from npu_serving.generation.text.tokenizer import PIECE, Tokenizer

# No tokenizer packs more into a token over a whole text, so longer ones need not be tokenised.
_MOST_CHARACTERS_A_TOKEN = 16
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Chat:
    """Holds a prompt that is a list of messages, for the chat template."""

    messages: Any
    switches: Mapping[str, bool] = field(default_factory=dict)
    """For the template, such as Qwen3's `enable_thinking`."""


def tokens_of(
    prompt: Any, tokenizer: Tokenizer, template: Template | None, limits: TokenLimits
) -> list[int]:
    """`prompt` is a Chat, a text, or tokens."""
    parameter = "messages" if isinstance(prompt, Chat) else "prompt"
    if isinstance(prompt, Chat):
        tokens = _chat_tokens(prompt, tokenizer, template, limits)
    elif isinstance(prompt, str):
        _check_length(prompt, tokenizer, limits, parameter)
        tokens = tokenizer.encode(prompt)
    elif isinstance(prompt, list | tuple):
        tokens = list(prompt)
    else:
        message = f"a prompt is a text or a list of tokens, but got {quoted(prompt)}"
        raise refusal(parameter, message)
    limits.check_prompt(len(tokens), parameter)
    return limits.tokens(parameter, tokens)


def _chat_tokens(
    chat: Chat, tokenizer: Tokenizer, template: Template | None, limits: TokenLimits
) -> list[int]:
    if template is None:
        message = "this model has no chat template; give --chat_template or --dialogue_template"
        raise refusal("messages", message)
    if not (isinstance(chat.messages, list | tuple) and chat.messages):
        message = f"messages is a list of one or more, but got {quoted(chat.messages)}"
        raise refusal("messages", message)
    if len(chat.messages) > limits.context:
        raise limits.too_long(f"there are {len(chat.messages)} messages", "messages")
    read = [_message(f"messages[{at}]", each) for at, each in enumerate(chat.messages)]
    _check_length("".join(text for _, text in read), tokenizer, limits, "messages")
    # Templates look for the likes of `</think>` in earlier answers.
    messages = [
        {"role": role, "content": tokenizer.escape(text, keeps_markup=role != "user")}
        for role, text in read
    ]
    rendered = template.render(messages, chat.switches)
    # The template adds tokens of its own to each message.
    if tokenizer.has_far_more(tokenizer.unescape(rendered), limits.context):
        raise limits.too_long(f"its {len(messages)} messages have more", "messages")
    return tokenizer.encode_chat(rendered, template.adds_specials)


def _message(place: str, message: Any) -> tuple[str, str]:
    role = message.get("role") if isinstance(message, dict) else None
    if type(role) is not str or role not in _ROLES:
        problem = f"{place} needs a role, one of {', '.join(_ROLES)}, but got {quoted(message)}"
        raise refusal(place, problem)
    others = [key for key, value in message.items() if value and key not in ("role", "content")]
    if others:
        problem = f"{place} has {quoted(others[0])}, which is not supported"
        raise refusal(place, problem, "unsupported_parameter")
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise refusal(place, f"the content of {place} must be text, but got {quoted(content)}")
    return _ROLES[role], content


def _is_text(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def _check_length(text: str, tokenizer: Tokenizer, limits: TokenLimits, parameter: str) -> None:
    is_past_any = len(text) > max(limits.context * _MOST_CHARACTERS_A_TOKEN, PIECE)
    if is_past_any or tokenizer.has_far_more(text, limits.context):
        raise limits.too_long(f"the prompt has {len(text)} characters", parameter)
