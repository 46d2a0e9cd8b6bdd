"""Makes the soak's requests, and decides whether a reply is right."""

import itertools
from dataclasses import dataclass
from enum import Enum

import numpy as np

from tests.soak.models import LANGUAGE, WORDS, continuation

FLAWS = ("wrong name", "wrong shape", "too few values", "cut body")
_LARGEST = 500  # So that fp16 holds every answer of a card exactly.
_serials = itertools.count()


class Verdict(Enum):
    RIGHT = "right"
    REFUSED = "refused"
    BAD_REFUSED = "bad, refused"
    WRONG = "wrong"
    BAD_ANSWERED = "bad, answered"
    UNANSWERED = "unanswered"


@dataclass(frozen=True)
class Refusal:
    """An error in the protocol's own terms."""

    status: object
    message: str


@dataclass(frozen=True)
class NoReply:
    """No reply in time, a connection that broke, or bytes that are no reply."""

    reason: str


class TensorRequest:
    """Its first three values spell a number that no other request has."""

    def __init__(self, model, random, flaw=None, rows=None):
        self.model, self.flaw, self._reference = model.name, flaw, model
        self.serial = next(_serials)
        x = random.integers(1, _LARGEST + 1, (rows or random.integers(1, 4), model.width))
        x[0, :3] = [self.serial // _LARGEST**place % _LARGEST + 1 for place in range(3)]
        self.x = x.astype(np.float32)

    def poison(self, value):
        self.x[0, -1], self.flaw = value, "poison"

    def is_owed_a_retry(self, reply):
        return False

    @property
    def tensor(self):
        """The name, shape and flat values to send."""
        name, x = self._reference.input, self.x
        if self.flaw == "wrong shape":
            x = np.hstack([x, x[:, :1]])
        values = x.ravel()[:-1] if self.flaw == "too few values" else x.ravel()
        return "unheard_of" if self.flaw == "wrong name" else name, list(x.shape), values

    def as_sent(self, body):
        return body[:-3] if self.flaw == "cut body" else body

    def is_answered_by(self, y):
        expected, tolerance = self._reference.answer(self.x), self._reference.tolerance
        return y.shape == expected.shape and np.allclose(y, expected, tolerance, tolerance)


class Prompt:
    model = LANGUAGE

    def __init__(self, random, flaw=None):
        self.flaw = flaw
        self.words = list(random.choice(WORDS, 100 if flaw else random.integers(1, 9)))
        self.count = int(random.integers(1, 5))
        self.is_streamed = bool(random.integers(2))

    def is_owed_a_retry(self, reply):
        """Whether it is known to have had no token, so that no fault excuses its refusal."""
        return self.count == 1 or (self.is_streamed and reply.status != "an event")

    def is_answered_by(self, text):
        return text.split() == continuation(self.words[-1], self.count)


def verdict_on(request, reply):
    if isinstance(reply, NoReply) or (isinstance(reply, Refusal) and not reply.message):
        return Verdict.UNANSWERED
    if isinstance(reply, Refusal):
        return Verdict.BAD_REFUSED if request.flaw else Verdict.REFUSED
    if request.flaw:
        return Verdict.BAD_ANSWERED
    return Verdict.RIGHT if request.is_answered_by(reply) else Verdict.WRONG
