"""Writes OpenAI's replies and errors: whole at the end, or as an event for each piece."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.json_writing import dumps, long_list
from npu_serving.core.offload import offload
from npu_serving.core.pieces import MANY_VALUES, pieces_of
from npu_serving.generation.text.stream import Piece
from npu_serving.generation.text.tokenizer import Tokenizer
from npu_serving.protocols.openai.requests import Completion
from npu_serving.transport.http_call import HttpCall
from npu_serving.transport.statuses import TRITON_STATUS_OF, openai_error_body

Document = dict[str, Any]
_FEW_PIECES = 64


@dataclass
class _Choice:
    echo: str | Sequence[int]
    pieces: list[Piece] = field(default_factory=list)
    sent: int = 0
    offset: int = 0


class Answer:
    """Collects or streams the choices of one completion."""

    def __init__(
        self,
        call: HttpCall,
        asked: Completion,
        model: str,
        tokenizer: Tokenizer,
        prompts: Sequence[Sequence[int]],
    ) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._call, self._asked, self._tokenizer = call, asked, tokenizer
        self._prompt_tokens = sum(map(len, prompts))
        self._choices = [
            _Choice((text if isinstance(text, str) else tokens) if asked.echoes else "")
            for text, tokens in zip(asked.prompts, prompts, strict=True)
            for _ in range(asked.choices)
        ]
        self._unfinished = len(self._choices)
        kind = "chat.completion" + ".chunk" * asked.streams if asked.is_chat else "text_completion"
        number = f"{'chat' * asked.is_chat}cmpl-{uuid.uuid4().hex}"
        self._head = {"id": number, "object": kind, "created": int(time.time()), "model": model}

    @property
    def request_id(self) -> str:
        return self._call.request_id

    @property
    def tenant(self) -> bytes:
        return self._call.tenant

    @property
    def gone(self) -> bool:
        """One choice's failure ends the others."""
        return self._call.gone or self.ended.done()

    def take(self, index: int, piece: Piece | ServingError) -> None:
        if self.ended.done():
            return
        if isinstance(piece, ServingError):
            self.ended.set_exception(piece)
            return
        choice = self._choices[index]
        choice.pieces.append(piece)
        if self._asked.streams and (piece.text or piece.finish_reason or not choice.sent):
            usage = {"usage": None} if self._asked.tells_usage else {}
            self._send(choices=[self._unsent(index)], **usage)
        self._unfinished -= bool(piece.finish_reason)
        if self._unfinished:
            return
        if self._asked.streams:
            self._end_events()
        elif self._is_slow_to_encode():
            offload(self._call, self._whole, self._respond, self._fail)
        else:
            self._respond(self._whole())

    def _is_slow_to_encode(self) -> bool:
        count = sum(len(choice.pieces) + len(choice.echo) for choice in self._choices)
        likeliest: int = self._asked.parameters.get("logprobs", 0)
        return count * (1 + 16 * likeliest) > MANY_VALUES

    def _whole(self) -> bytes:
        choices = long_list([self._unsent(index)] for index in range(len(self._choices)))
        return dumps({**self._head, "choices": choices, "usage": self._usage()})

    def _respond(self, body: bytes) -> None:
        self._call.respond(body)
        if not self.ended.done():
            self.ended.set_result(None)

    def _fail(self, error: Exception) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)

    def _end_events(self) -> None:
        if self._asked.tells_usage:
            self._send(choices=[], usage=self._usage())
        self._call.send_event(b"[DONE]")
        self._call.end_events()
        self.ended.set_result(None)

    def _send(self, **members: object) -> None:
        self._call.send_event(dumps({**self._head, **members}))

    def _unsent(self, index: int) -> Document:
        choice, asked = self._choices[index], self._asked
        pieces, is_first = choice.pieces[choice.sent :], not choice.sent
        choice.sent = len(choice.pieces)
        text = "".join(piece.text for piece in pieces)
        document: Document = {
            "index": index,
            "finish_reason": pieces[-1].finish_reason,
            "logprobs": None,
        }
        if "logprobs" in asked.parameters:
            document["logprobs"] = (
                self._chat_logprobs(pieces)
                if asked.is_chat
                else self._text_logprobs(choice, pieces)
            )
        if not asked.is_chat:
            echo = choice.echo if is_first else ""
            echo = echo if isinstance(echo, str) else self._tokenizer.decode(echo)
            return {**document, "text": echo + text}
        role = {"role": "assistant"} if is_first else {}
        return {**document, "delta" if asked.streams else "message": {**role, "content": text}}

    def _chat_logprobs(self, pieces: list[Piece]) -> Document:
        def described(token: int, log: float) -> Document:
            return {
                "token": self._token_text(token),
                "logprob": log,
                "bytes": list(self._tokenizer.bytes_of(token)),
            }

        def entries(some: list[Piece]) -> list[Document]:
            return [
                {
                    **described(token, odds.chosen),
                    "top_logprobs": [described(*each) for each in odds.likeliest],
                }
                for piece in some
                for token, odds in zip(piece.tokens, piece.odds, strict=False)
            ]

        if len(pieces) <= _FEW_PIECES:
            return {"content": entries(pieces)}
        return {"content": long_list(filter(None, map(entries, pieces_of(pieces, _FEW_PIECES))))}

    def _text_logprobs(self, choice: _Choice, pieces: list[Piece]) -> Document:
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        columns: Document = {name: [] for name in names}
        for piece in pieces:
            for token, odds in zip(piece.tokens, piece.odds, strict=False):
                likeliest = {
                    self._token_text(each): log
                    for each, log in [*odds.likeliest, (token, odds.chosen)]
                }
                row = (self._token_text(token), odds.chosen, likeliest, choice.offset)
                for column, value in zip(columns.values(), row, strict=True):
                    column.append(value)
            choice.offset += len(piece.text)
        return columns

    def _token_text(self, token: int) -> str:
        return self._tokenizer.bytes_of(token).decode(errors="backslashreplace")

    def _usage(self) -> Document:
        made = sum(len(piece.tokens) for choice in self._choices for piece in choice.pieces)
        cached = sum(
            choice.pieces[0].cached_tokens for choice in self._choices[:: self._asked.choices]
        )
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self._prompt_tokens + made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def error_body(error: ServingError) -> bytes:
    usual_code = "model_not_found" if error.cause is Cause.NOT_FOUND else None
    parameter, code = getattr(error, "parameter", None), getattr(error, "code", usual_code)
    return openai_error_body(TRITON_STATUS_OF[error.cause].http, error.message, parameter, code)


def fail(call: HttpCall, error: ServingError) -> None:
    """A stream that has begun has sent its status, so the error is its last event."""
    if call.streamed is None:
        call.respond(error_body(error), status=TRITON_STATUS_OF[error.cause].http)
    else:
        call.send_event(error_body(error))
        call.end_events()
