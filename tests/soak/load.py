"""The clients: two for each protocol, one that keeps its connection and one that never does."""

import threading
import time
from collections import Counter
from functools import partial

import numpy as np

from tests.soak import dialects, lines
from tests.soak.drops import DROPS
from tests.soak.judge import Exchange
from tests.soak.models import MODELS, PIPELINE, USUAL
from tests.soak.questions import FLAWS, Prompt, Question, Silence, Verdict, verdict_on

FOR_TENSORS = {
    "Paddle, HTTP JSON": partial(lines.Http, dialects.PaddleJson),
    "Paddle, HTTP protobuf": partial(lines.Http, dialects.PaddleProto),
    "Paddle, brpc": lines.Brpc,
    "Paddle, gRPC": lines.PaddleGrpc,
    "KServe, HTTP JSON": partial(lines.Http, dialects.KserveJson),
    "KServe, HTTP binary": partial(lines.Http, dialects.KserveBinary),
    "KServe, gRPC": lines.KserveGrpc,
    "KServe, gRPC stream": lines.KserveStream,
}
FOR_TEXT = {
    "OpenAI, completions": partial(lines.Http, dialects.OpenAi),
    "OpenAI, chat": partial(lines.Http, dialects.OpenAiChat),
}
FOR_PIPELINE = {
    "Pipeline, HTTP": partial(lines.Http, dialects.PipelineJson),
    "Pipeline, gRPC": lines.PipelineGrpc,
}
PROTOCOLS = FOR_TENSORS | FOR_TEXT | FOR_PIPELINE
_BAD_SHARE, _COMPRESSED_SHARE = 0.1, 0.2
_BURSTS = (1, 1, 2, 4, 8)
_KEPT_PAUSE, _FRESH_PAUSE, _DROP_PAUSE = 0.2, 1.0, 0.4
"""Mean seconds between one client's turns."""


class Load:
    def __init__(self, server, pipeline, seed):
        self.exchanges = []
        self.drops = Counter(dict.fromkeys(DROPS, 0))
        self.errors = []
        """Of the clients themselves."""
        self._server, self._pipeline, self._enough = server, pipeline, threading.Event()
        work = [partial(self._call, name, keeps) for name in PROTOCOLS for keeps in (True, False)]
        self._threads = [
            threading.Thread(target=self._run, args=[each, [seed, index]], daemon=True)
            for index, each in enumerate([*work, self._drop, self._watch])
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._enough.set()
        for thread in self._threads:
            thread.join()

    def connect(self, protocol):
        return PROTOCOLS[protocol](self._pipeline if protocol in FOR_PIPELINE else self._server)

    def ask(self, protocol, line, questions, compressed=False):
        """Records each exchange. False if the line is of no further use."""
        sent, replies = time.monotonic(), []
        try:
            for reply in line.ask(questions, compressed):
                replies.append((reply, time.monotonic()))
        except Exception as error:
            silence = Silence(repr(error)), time.monotonic()
            replies += [silence] * (len(questions) - len(replies))
        for question, (reply, ended) in zip(questions, replies, strict=True):
            verdict = verdict_on(question, reply)
            is_usual = verdict in (Verdict.RIGHT, Verdict.BAD_REFUSED) and question.flaw != "poison"
            detail = "" if is_usual else repr(reply)[:300]
            is_owed = verdict is Verdict.REFUSED and question.is_owed_a_retry(reply)
            self.exchanges.append(
                Exchange(protocol, question.model, sent, ended, verdict, detail, is_owed)
            )
        return not isinstance(replies[-1][0], Silence)

    def _run(self, work, seed):
        try:
            work(np.random.default_rng(seed))
        except Exception as error:
            self.errors.append(repr(error))

    def _call(self, protocol, keeps, random):
        line, pause = None, _KEPT_PAUSE if keeps else _FRESH_PAUSE
        while not self._enough.wait(random.exponential(pause)):
            line = line or self.connect(protocol)
            compressed = random.random() < _COMPRESSED_SHARE
            if not (self.ask(protocol, line, _burst(protocol, random), compressed) and keeps):
                line.close()
                line = None
        if line:
            line.close()

    def _drop(self, random):
        while not self._enough.wait(random.exponential(_DROP_PAUSE)):
            name = random.choice(list(DROPS))
            DROPS[name](self._server, random)
            self.drops[name] += 1

    def _watch(self, random):
        while not self._enough.wait(15):
            status, _ = self._server.request("GET", "/metrics")
            assert status == 200, f"/metrics gave {status}"


def _burst(protocol, random):
    # Bytes that are no message end a gRPC stream, and rightly take its other requests along.
    flaws = [each for each in FLAWS if each != "cut body" or "stream" not in protocol]

    def flaw():
        return random.choice(flaws) if random.random() < _BAD_SHARE else None

    if protocol in FOR_TEXT:
        return [Prompt(random, flaw() and "too long")]
    count = random.choice(_BURSTS)
    if protocol in FOR_PIPELINE:
        return [Question(MODELS[PIPELINE], random, flaw()) for _ in range(count)]
    if random.random() < 0.5:  # Requests that look alike take the server's express path.
        model = random.choice(USUAL)
        return [Question(model, random, flaw(), rows=1) for _ in range(count)]
    return [Question(random.choice(USUAL), random, flaw()) for _ in range(count)]
