"""Model control in the explicit mode: loads, unloads, overrides, versions, and configs."""

import json
import shutil

from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.differential.driver import Case, Difference
from tests.differential.model_configs import CONFIGS
from tests.differential.model_states import (
    ECHO,
    ENDS,
    ON_CPU,
    POLICIES,
    VERSIONS,
    config_of,
    only_our_index_tells_more,
    rows_of,
    state_of,
    write,
)
from tests.differential.peer import Answer
from tests.differential.raw_requests import dumps

FLAGS = ("--model-control-mode=explicit", "--load-model=echo", "--strict-readiness=false")
OUR_FLAGS = ("--allow_model_upload",)
_TRANSPORTS = ("http", "grpc")
_SCRIPTS = {
    "initialize raises": f"def initialize(self, arguments): raise ValueError\n{ECHO}",
    "syntax error": "def execute(",
}


def generate(rng, repository, count):
    repository.python("echo", ECHO, ENDS + ON_CPU)
    # Each of these starts a process in each server, so a short run takes only a few.
    loads = [(name, ECHO, config) for name, config in CONFIGS.items()]
    loads += [(name, script, ENDS + ON_CPU) for name, script in _SCRIPTS.items()]
    cases = []
    for number, (name, *files) in enumerate(rng.sample(loads, min(count // 20, len(loads)))):
        repository.python(model := f"python{number}", *files)
        cases += _load_once(name, model, rng.choice(_TRANSPORTS))
    odd = list(_odd_calls())
    cases += rng.sample(odd, min(count // 8, len(odd)))
    while len(cases) < count:
        cases += rng.choice([_versions, _versions, _dependents, _overrides])(rng, f"m{len(cases)}")
    return cases[:count]


def _call(name, transport, method, *arguments, **options):
    def run(peer):
        return peer.call(transport, method, *arguments, **options)

    return Case(name, run, {"call": (transport, method, *arguments), **options})


def _load_once(name, model, transport):
    def describe(peer):
        config = peer.call("http", "get_model_config", model)
        answers = {"config": config, "metadata": peer.call("http", "get_model_metadata", model)}
        peer.call("http", "unload_model", model)
        return answers

    return [_call(name, transport, "load_model", model), Case(f"{name}, described", describe)]


def _step(rng, name, model, method, history, prepare=None, shown=(), **options):
    """A call, and then the state of each model that it may have changed."""
    transport = rng.choice(_TRANSPORTS)
    history.append(name)
    facts = {"model": model, "history": tuple(history)}

    def run(peer):
        if prepare:
            prepare(peer.root)
        return peer.call(transport, method, model, **options)

    def state(each):
        return Case("state", lambda peer: state_of(peer, transport, each), facts | {"model": each})

    return [Case(method, run, facts), *map(state, shown or [model])]


def _writing(rng, model, member="echo", broken=""):
    versions, policy = rng.sample(VERSIONS, rng.randint(1, 3)), rng.choice(POLICIES)
    config = config_of(member, policy) + broken
    return f"{versions} {policy} {broken}", lambda root: write(root, model, config, versions)


def _versions(rng, model):
    cases, history = [], []
    for action in ["write", *rng.choices(["write", "write", "load", "unload", "break"], k=4)]:
        if action in ("load", "unload"):
            cases += _step(rng, action, model, f"{action}_model", history)
        else:
            name, prepare = _writing(rng, model, broken="mine: 1" * (action == "break"))
            cases += _step(rng, name, model, "load_model", history, prepare)
    remove = ("removed", model, "load_model", history, lambda root: shutil.rmtree(root / model))
    return cases + (_step(rng, *remove) if rng.random() < 0.3 else [])


def _dependents(rng, stem):
    """Two ensembles have one member, which may have been loaded by its own name too."""
    member, *users = models = [f"{stem}_{each}" for each in ("member", "a", "b")]

    def prepare(root):
        write(root, member, config_of(), ["1"])
        for each in users:
            write(root, each, config_of(member), ["1"])

    cases, history = [], []
    for at in range(5):
        model = rng.choice(models)
        options = {"unload_dependents": rng.random() < 0.7} if at > 1 and rng.random() < 0.7 else {}
        method = "unload_model" if options else "load_model"
        name = f"{method} {model} {options}"
        cases += _step(rng, name, model, method, history, not at and prepare, models, **options)
    return cases


def _overrides(rng, model):
    def as_json(policy):
        return json_format.MessageToJson(
            text_format.Parse(config_of("echo", policy), ModelConfig())
        )

    history = []
    cases = _step(rng, "unload", model, "unload_model", history, _writing(rng, model)[1])
    for _ in range(3):
        config, files = as_json(rng.choice(POLICIES[:3])), {f"file:{rng.choice(VERSIONS)}/a": b"a"}
        name, options = rng.choice(
            [
                ("config", {"config": config}),
                ("files", {"config": config, "files": files}),
                ("files with no config", {"files": files}),
                ("bad config", {"config": "{"}),
                ("unknown field", {"config": json.dumps(json.loads(config) | {"mine": 1})}),
                ("load", {}),
            ]
        )
        cases += _step(rng, name, model, "load_model", history, **options)
    return cases


def _odd_calls():
    for transport in _TRANSPORTS:
        for method in ("load_model", "unload_model", "is_model_ready", "get_model_config"):
            yield _call("unknown model", transport, method, "absent")
        for method in ("get_model_metadata", "get_model_config", "get_inference_statistics"):
            yield _call("unknown version", transport, method, "echo", "7")
        yield _call("unknown model", transport, "get_inference_statistics", "absent")
        yield _call("unchanged model", transport, "load_model", "echo")
        yield Case("index", lambda peer, how=transport: rows_of(peer, how, "echo"))

    def status(name, method, path, body=None):
        return Case(name, lambda peer: peer.server.request(method, path, body)[0], {"path": path})

    load, unload = (f"/v2/repository/models/absent/{each}" for each in ("load", "unload"))
    for method, path in (("GET", load), ("GET", "/v2/repository/index"), ("POST", "/v2")):
        yield status("wrong method", method, path)
    yield status("wrong method", "GET", "/v2/models/echo/infer")
    for path in ("/v2/models", "/v2/models/echo/other", "/v2/models/echo/"):
        yield status("odd path", "GET", path)
    yield status("named repository", "POST", "/v2/repository/mine/models/absent/unload")
    for body in (b"{", b"[]", dumps({"ready": 1}), dumps({"ready": True})):
        yield status(f"index of {body}", "POST", "/v2/repository/index", body)
    for given in ({"unload_dependents": 1}, {"mine": 1}):
        yield status(f"unload with {given}", "POST", unload, dumps({"parameters": given}))
    load = "/v2/repository/models/echo/load"
    for given in ({"config": 1}, {"mine": 1}, {}):
        yield status(f"load with {given}", "POST", load, dumps({"parameters": given}))


def _is_our_4xx(case, tritons, ours):
    if type(ours) is int:
        return (tritons, ours) == (500, 400)
    is_refused = type(ours) is Answer and (ours.failed_with(400) or ours.failed_with(404))
    return is_refused and "load" in ours.message and tritons.failed_with(500)


def _statuses(names, *statuses):
    return lambda case, *answers: case.name in names and answers == statuses


def _is_unknown_statistics(case, tritons, ours):
    is_asked = "get_inference_statistics" in case.facts.get("call", ())
    return is_asked and tritons.failed_with(400) and ours.failed_with(404)


def _loads_only_in(side, *names):
    def covers(case, *answers):
        if case.name.removesuffix(", described") not in names:
            return False
        loads = [(each["config"] if type(each) is dict else each).is_ok for each in answers]
        return loads == [side == "Triton", side == "ours"]

    return covers


def _is_ready(state):
    return state[""][0].value


def _lacks_its_member(case, tritons, ours):
    """Neither answers, but ours still has its metadata."""
    if case.name != "state" or not case.facts["model"].endswith(("_a", "_b")):
        return False
    return (
        not (_is_ready(tritons) or _is_ready(ours)) and "member is missing" in ours[""][2].message
    )


def _keeps_a_named_member(case, tritons, ours):
    if case.name != "state" or not (model := case.facts["model"]).endswith("_member"):
        return False
    own = [each for each in case.facts["history"] if model in each]
    return bool(own) and own[-1].startswith("load") and _is_ready(ours) and not _is_ready(tritons)


def _undoes_an_override(case, tritons, ours):
    loads = [each for each in case.facts.get("history", ()) if each in ("config", "files", "load")]
    if "load" not in loads or "config" not in loads[: len(loads) - loads[::-1].index("load")]:
        return False
    if case.name == "load_model":  # The folder may have no version that its own config wants.
        return tritons.is_ok and "at least one version" in ours.message
    return _is_ready(tritons) and _is_ready(ours)


LISTED = [
    Difference("A load call that cannot succeed gets 400 or 404", _is_our_4xx),
    Difference("an unknown model's statistics 404", _is_unknown_statistics),
    Difference("The index tells of every failure", only_our_index_tells_more),
    Difference("An ensemble that lacks a member keeps its metadata", _lacks_its_member),
    Difference("A model that was loaded by its own name stays", _keeps_a_named_member),
    Difference("A load with no parameters always serves the folder's config", _undoes_an_override),
    Difference(
        "A config that contradicts itself is refused",
        _loads_only_in("Triton", "input twice", "output twice", "negative count", "other platform"),
    ),
    Difference(
        "These configs load, since their meaning is clear",
        _loads_only_in(
            "ours",
            *("no version at all", "shape tensor"),
            *("reshape to a scalar", "reshape across an open axis"),
        ),
    ),
    Difference(
        "A request that Triton would run with other values is refused",
        _statuses(["index of b'[]'", "unload with {'unload_dependents': 1}"], 200, 400),
    ),
    Difference(
        "A request that has only one meaning is answered", _statuses(["odd path"], 404, 200)
    ),
    Difference(
        "A request that has only one meaning is answered", _statuses(["named repository"], 501, 200)
    ),
]
