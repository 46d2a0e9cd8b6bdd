"""Runs two clients for each protocol: one keeps its connection, and one always reconnects."""

import threading
import time
from collections import Counter
from functools import partial

import numpy as np

from tests.soak import connections, payloads
from tests.soak.disconnects import DISCONNECTS
from tests.soak.models import MODELS, PIPELINE, USUAL
from tests.soak.request_types import FLAWS, NoReply, Prompt, TensorRequest, Verdict, verdict_on
from tests.soak.rules import Exchange

FOR_TENSORS = {
    "Paddle, HTTP JSON": partial(connections.Http, payloads.PaddleJson),
    "Paddle, HTTP protobuf": partial(connections.Http, payloads.PaddleProto),
    "Paddle, brpc": connections.Brpc,
    "Paddle, gRPC": connections.PaddleGrpc,
    "KServe, HTTP JSON": partial(connections.Http, payloads.KserveJson),
    "KServe, HTTP binary": partial(connections.Http, payloads.KserveBinary),
    "KServe, gRPC": connections.KserveGrpc,
    "KServe, gRPC stream": connections.KserveStream,
}
FOR_TEXT = {
    "OpenAI, completions": partial(connections.Http, payloads.OpenAi),
    "OpenAI, chat": partial(connections.Http, payloads.OpenAiChat),
}
FOR_PIPELINE = {
    "Pipeline, HTTP": partial(connections.Http, payloads.PipelineJson),
    "Pipeline, gRPC": connections.PipelineGrpc,
}
PROTOCOLS = FOR_TENSORS | FOR_TEXT | FOR_PIPELINE
_BAD_SHARE, _COMPRESSED_SHARE = 0.1, 0.2
_BURSTS = (1, 1, 2, 4, 8)
_KEPT_PAUSE, _FRESH_PAUSE, _DISCONNECT_PAUSE = 0.2, 1.0, 0.4
"""Mean seconds between one client's turns."""


class Load:
    def __init__(self, server, pipeline, seed):
        self.exchanges = []
        self.disconnects = Counter(dict.fromkeys(DISCONNECTS, 0))
        self.errors = []
        """Of the clients themselves."""
        self._server, self._pipeline, self._enough = server, pipeline, threading.Event()
        work = [partial(self._call, name, keeps) for name in PROTOCOLS for keeps in (True, False)]
        self._threads = [
            threading.Thread(target=self._run, args=[each, [seed, index]], daemon=True)
            for index, each in enumerate([*work, self._disconnect, self._watch])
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

    def ask(self, protocol, connection, requests, compressed=False):
        """Records each exchange. False if the connection is of no further use."""
        sent, replies = time.monotonic(), []
        try:
            for reply in connection.ask(requests, compressed):
                replies.append((reply, time.monotonic()))
        except Exception as error:
            no_reply = NoReply(repr(error)), time.monotonic()
            replies += [no_reply] * (len(requests) - len(replies))
        for request, (reply, ended) in zip(requests, replies, strict=True):
            verdict = verdict_on(request, reply)
            is_usual = verdict in (Verdict.RIGHT, Verdict.BAD_REFUSED) and request.flaw != "poison"
            detail = "" if is_usual else repr(reply)[:300]
            is_owed = verdict is Verdict.REFUSED and request.is_owed_a_retry(reply)
            self.exchanges.append(
                Exchange(protocol, request.model, sent, ended, verdict, detail, is_owed)
            )
        return not isinstance(replies[-1][0], NoReply)

    def _run(self, work, seed):
        try:
            work(np.random.default_rng(seed))
        except Exception as error:
            self.errors.append(repr(error))

    def _call(self, protocol, keeps, random):
        connection, pause = None, _KEPT_PAUSE if keeps else _FRESH_PAUSE
        while not self._enough.wait(random.exponential(pause)):
            connection = connection or self.connect(protocol)
            compressed = random.random() < _COMPRESSED_SHARE
            if not (self.ask(protocol, connection, _burst(protocol, random), compressed) and keeps):
                connection.close()
                connection = None
        if connection:
            connection.close()

    def _disconnect(self, random):
        while not self._enough.wait(random.exponential(_DISCONNECT_PAUSE)):
            name = random.choice(list(DISCONNECTS))
            DISCONNECTS[name](self._server, random)
            self.disconnects[name] += 1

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
        return [TensorRequest(MODELS[PIPELINE], random, flaw()) for _ in range(count)]
    if random.random() < 0.5:  # Requests that look alike take the server's fast path.
        model = random.choice(USUAL)
        return [TensorRequest(model, random, flaw(), rows=1) for _ in range(count)]
    return [TensorRequest(random.choice(USUAL), random, flaw()) for _ in range(count)]
