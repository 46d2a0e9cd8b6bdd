"""Headers that are forwarded as parameters, and changes of the trace settings."""

import json
from functools import partial

import numpy as np

from tests.differential.driver import Case
from tests.differential.peer import UNARY
from tests.support.triton import tensor

FLAGS = [
    *("--http-header-forward-pattern=shop|^x-.*id$", "--grpc-header-forward-pattern=SHOP|agent"),
    "--trace-config=mode=opentelemetry",  # The level stays off, so nothing is sent.
]
LISTED = []
_NAMES = ("shop", "my-shop-name", "x-user-id", "x-id-of", "other", "shop.v2", "shop-bin")
_ECHO = """
    def execute(self, requests):
        texts = [json.dumps(json.loads(each.parameters()), sort_keys=True) for each in requests]
        return [reply(y=np.array([text], object)) for text in texts]
"""
_X = {"x": np.zeros(1, np.float32)}


def generate(rng, repository, count):
    ends = tensor("input", "x", dims=[1]) + tensor("output", "y", "STRING", [1])
    repository.python("echo", _ECHO, ends + "instance_group { kind: KIND_CPU }")
    return [rng.choice([_forwarding, _settings])(rng) for _ in range(count)]


def _forwarding(rng):
    transport = rng.choice([*UNARY, "stream"])
    is_grpc = transport in ("grpc", "stream")
    headers = {}
    for name in rng.sample(_NAMES, rng.randrange(4)):
        value = rng.choice(["7", "true", "a b", 'say "x"'])
        spelt = name if is_grpc else rng.choice([name, name.title(), name.upper()])
        headers[spelt] = value.encode() if is_grpc and name.endswith("-bin") else value
    parameters = dict.fromkeys(rng.sample(_NAMES, rng.randrange(3)), 1)

    def run(peer):
        if transport == "stream":
            request = {"model": "echo", "inputs": _X, "parameters": parameters}
            return peer.stream_all([request], dict(headers))
        return peer.infer(transport, "echo", _X, headers=dict(headers), parameters=parameters)

    return Case(f"{transport} {headers} {parameters}", run)


def _settings(rng):
    model = rng.choice(["", "/models/echo", "/models/absent"])
    names = rng.sample(["trace_rate", "trace_count"], rng.randrange(3))
    changes = {name: rng.choice([None, "3", "40", "often"]) for name in names}
    return Case(f"settings {model} {changes}", partial(_change, model, changes))


def _change(model, changes, peer):
    status, _ = peer.server.request("POST", f"/v2{model}/trace/setting", json.dumps(changes))
    paths = ("/v2/trace/setting", "/v2/models/echo/trace/setting")
    return status, [json.loads(peer.server.request("GET", path)[1]) for path in paths]
