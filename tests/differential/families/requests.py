"""Right and wrong requests: JSON, binary, gRPC's two encodings, and `/generate`."""

import gzip
import json
import zlib
from copy import deepcopy

from tests.differential.driver import Case, Difference
from tests.differential.peer import Answer
from tests.differential.raw_requests import (
    ENCODINGS,
    binary_of,
    bytes_of,
    dumps,
    message_of,
    post,
    send,
)
from tests.differential.request_changes import IN_EVERY_ENCODING, IN_JSON, TYPES, tensor_of
from tests.support.triton import tensor

FLAGS = ()
_LENGTH = "Inference-Header-Content-Length"
_ECHO = """
    def execute(self, requests):
        return [reply(**self.outputs(request)) for request in requests]

    def initialize(self, arguments):
        self.tells = '"seen"' in arguments["model_config"]

    def outputs(self, request):
        given = {each.name() + "_out": each.as_numpy() for each in request.inputs()}
        if not self.tells:
            return given
        seen = [json.loads(request.parameters()), request.request_id(), request.flags()]
        seen += [request.correlation_id(), {name: each.shape for name, each in given.items()}]
        rows = len(next(iter(given.values())))
        return given | {"seen": np.full((rows, 1), json.dumps(seen, sort_keys=True), object)}
"""
_COUNT = """
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for number in range(get(request, "n")[0]):
                sender.send(reply(y=np.int32([number])))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_GENERATIONS = [
    ("rows", body)
    for body in (
        *({"x": [1, 2, 3][:n] * rows} for n, rows in ((3, 1), (3, 2), (3, 5), (2, 1), (0, 1))),
        *({"x": [1, 2, 3], "w": w} for w in (4, [4], [4, 5], "4", 4.5, None)),
        *({"x": [1, 2, 3], "mine": v} for v in (True, -1, 0.5, "汉", None, [1], {"a": 1})),
        *({"x": [1, 2, 3], key: 7} for key in ("id", "priority", "timeout", "sequence_id")),
        *({"x": [1, 2, 3], "parameters": p} for p in ({}, {"n": 1}, {"w": 2}, [1], {"n": [1]})),
        {"x": [1, 2, 3], "id": "mine", "stream": True},
        {"x": [1, 2, 3], "n": 1, "parameters": {"n": 2}},
        {"x": [[1, 2, 3]]},
        {"x": 1},
        {},
    )
]
_GENERATIONS += [("types", {"BYTES": v}) for v in ("汉", "", ["a", "b"], 1, {"a": 1})]
_GENERATIONS += [("types", {"BOOL": v}) for v in (True, [True, False], 1, "true")]
_GENERATIONS += [("types", {"UINT8": v}) for v in (255, 256, -1)]
_GENERATIONS += [("count", {"n": n}) for n in (0, 1, 3)] + [("absent", {})]


def generate(rng, repository, count):
    _add_models(repository)
    cases = [*_changed(rng), *_bodies(rng), *_messages(rng), *_generations(), *_routes(rng)]
    rng.shuffle(cases)
    cases = cases[: count * 4 // 5]
    return cases + [_right_case(rng) for _ in range(count - len(cases))]


def _add_models(repository):
    def both(name, kind, dims, more="", labels=""):
        kind = kind.replace("BYTES", "STRING")
        given = tensor("output", f"{name}_out", kind, dims, labels)
        return tensor("input", name, kind, dims, more) + given

    labels, cpu = 'label_filename: "labels.txt"', "instance_group { kind: KIND_CPU }\n"
    rows = both("x", "FP32", [3], labels=labels) + both("w", "INT32", [-1], "optional: true")
    seen = tensor("output", "seen", "STRING", [1])
    script = repository.python("rows", _ECHO, f"max_batch_size: 4\n{cpu}{rows}{seen}")
    script.parents[1].joinpath("labels.txt").write_text("cat\nhot: dog\n猫\n")
    types = "".join(both(kind, kind, [-1, -1], "optional: true") for kind in TYPES)
    repository.python("types", _ECHO, cpu + types)
    repository.python("one", _ECHO, cpu + both("x", "FP32", [-1, 3]))
    ends = tensor("input", "n", "INT32", [1]) + tensor("output", "y", "INT32", [1])
    repository.python("count", _COUNT, cpu + ends + "model_transaction_policy { decoupled: true }")


def _right(rng):
    return {"inputs": [tensor_of(rng, "x", "FP32", [2, 3])]}


def _case(name, encoding, document, model="rows", version=""):
    def run(peer):
        return send(peer, encoding, document, model, version)

    return Case(name, run, {"encoding": encoding, "document": document})


def _right_case(rng):
    encoding = rng.choice(ENCODINGS)
    if rng.random() < 0.3:
        model, inputs = "rows", [tensor_of(rng, "x", "FP32", [rng.randint(1, 4), 3])]
    else:
        kinds = rng.sample([k for k in TYPES if k != "FP16" or encoding in ("binary", "raw")], 3)
        shapes = [[rng.randint(1, 3), rng.choice([0, 1, 1, 2, 4])] for _ in kinds]
        model, inputs = "types", list(map(tensor_of, [rng] * 3, kinds, kinds, shapes))
    outputs = []
    for each in rng.sample(inputs, rng.randint(1, len(inputs))):
        is_binary = each["datatype"] == "FP16" or rng.random() < 0.5
        # Triton 2.51 crashes on the classes of text, or of an empty tensor.
        has_classes = each["data"] and each["datatype"] != "BYTES" and rng.random() < 0.4
        classes = {"classification": rng.randint(1, 4)} if has_classes else {}
        parameters = {"binary_data": is_binary} if encoding in ("json", "binary") else {}
        outputs.append({"name": f"{each['name']}_out", "parameters": parameters | classes})
    return _case("right", encoding, {"inputs": inputs, "outputs": outputs}, model)


def _changed(rng):
    for changes, encodings in ((IN_EVERY_ENCODING, ENCODINGS), (IN_JSON, ["json"])):
        for name, change in changes.items():
            for encoding in encodings:
                change(document := _right(rng))
                yield _case(name, encoding, deepcopy(document))
    for kind, data in (("FP16", [1]), ("BOOL", [1]), ("BOOL", [2]), ("BYTES", [1])):
        one = {"name": kind, "datatype": kind, "shape": [1, 1], "data": data}
        yield _case(f"{kind} from {data}", "json", {"inputs": [one]}, "types")
    for encoding in ("json", "typed"):
        one = {"name": "INT8", "datatype": "INT8", "shape": [1, 1], "data": [300]}
        yield _case("INT8 from [300]", encoding, {"inputs": [one]}, "types")


def _routes(rng):
    for encoding in ("json", "raw"):
        for version in ("1", "2", "0", "01", "-1", "latest", "1.0"):
            yield _case(f"version {version}", encoding, _right(rng), version=version)
        for model in ("absent", "ROWS"):
            yield _case("unknown model", encoding, _right(rng), model)
        counting = {"inputs": [{"name": "n", "datatype": "INT32", "shape": [1], "data": [1]}]}
        yield _case("decoupled model", encoding, counting, "count")
    for transport in ("http", "grpc"):
        for method in ("load_model", "unload_model"):
            yield Case(method, lambda peer, call=(transport, method, "rows"): peer.call(*call))


def _bodies(rng):
    text, (body, length) = dumps(_right(rng)), binary_of(_right(rng))
    raw, size = bytes_of(_right(rng)["inputs"][0]), int(length[_LENGTH])
    texts, texts_length = binary_of({"inputs": [tensor_of(rng, "BYTES", "BYTES", [1, 1])]})
    end = int(texts_length[_LENGTH])
    for name, model, *sent in (
        ("no body", "rows", b""),
        ("cut JSON", "rows", text[:-1]),
        ("a list", "rows", b"[]"),
        ("text after the JSON", "rows", text + b"x"),
        ("spaces around the JSON", "rows", b" \n" + text + b"\r\n"),
        ("a form's type", "rows", text, {"Content-Type": "application/x-www-form-urlencoded"}),
        ("length of plain JSON", "rows", text, {_LENGTH: str(len(text))}),
        ("no length", "rows", body),
        ("short length", "rows", body, {_LENGTH: str(size - 1)}),
        ("length past the body", "rows", body, {_LENGTH: str(len(body) + 1)}),
        ("length as a word", "rows", body, {_LENGTH: "all"}),
        ("cut tensor", "rows", body[:-1], length),
        ("bytes after the tensor", "rows", body + b"x", length),
        ("cut string", "types", texts[:end] + b"\xff\x0f" + texts[end + 2 :], texts_length),
        ("one raw tensor", "one", raw, {_LENGTH: "0"}),
        ("cut raw tensor", "one", raw[:-4], {_LENGTH: "0"}),
        ("raw tensor for several inputs", "types", raw, {_LENGTH: "0"}),
        ("gzip", "rows", gzip.compress(body), length | {"Content-Encoding": "gzip"}),
        ("deflate", "rows", zlib.compress(text), {"Content-Encoding": "deflate"}),
        ("identity", "rows", text, {"Content-Encoding": "identity"}),
        ("not gzip", "rows", text, {"Content-Encoding": "gzip"}),
        ("unknown encoding", "rows", text, {"Content-Encoding": "other"}),
    ):
        yield Case(name, lambda peer, to=f"/v2/models/{model}/infer", s=sent: post(peer, to, *s))


def _messages(rng):
    def case(name, change=lambda request: None, headers=()):
        change(request := message_of(_right(rng), "rows"))
        return Case(name, lambda peer: peer.send(request, headers))

    yield case("no raw contents", lambda request: request.ClearField("raw_input_contents"))
    yield case("further raw contents", lambda request: request.raw_input_contents.append(b"1234"))
    yield case("both contents", lambda r: r.inputs[0].contents.fp32_contents.extend([1] * 6))
    yield case("empty typed contents", lambda request: request.inputs[0].contents.SetInParent())
    yield case("parameter with no value", lambda request: request.parameters["mine"])
    yield case("no model", lambda request: request.ClearField("model_name"))
    for value in ("", " ", "Bearer ", " a", "a  b"):
        yield case(f"metadata {value!r}", headers=[("authorization", value), ("x-note", value)])
    yield case("metadata twice", headers=[("x-note", "a"), ("x-note", "b"), ("x-bin", b"\0\n")])
    for name, value in (("connection", "keep-alive"), ("keep-alive", "5"), ("host", "a.example")):
        yield case(f"metadata {name}", headers=[(name, value)])
    for name, value in (("transfer-encoding", "chunked"), ("content-length", "7")):
        yield case(f"metadata {name}", headers=[(name, value)])


def _generations():
    def case(model, body, action):
        def run(peer):
            status, reply = peer.server.request("POST", f"/v2/models/{model}/{action}", dumps(body))
            events = [json.loads(e.removeprefix(b"data: ")) for e in reply.split(b"\n\n") if e]
            errors = [each.pop("error") for each in events if "error" in each]
            value = events if status == 200 else None
            return Answer("OK" if status == 200 else str(status), value=value, message=str(errors))

        return Case(action, run, {"model": model, "body": body})

    for model, body in _GENERATIONS:
        yield from (case(model, body, action) for action in ("generate", "generate_stream"))


def _is_among(case, names, bodies=()):
    return case.name in names or case.facts.get("body") in bodies


def _is_our_400(case, tritons, ours):
    is_in_body = case.name == "generate" and tritons.value == [{}]
    is_in_path = case.name.startswith("version") and tritons.failed_with(404)
    is_tritons_own = tritons.failed_with(500) or tritons.failed_with(501)
    return ours.failed_with(400) and (is_tritons_own or is_in_body or is_in_path)


def _is_let_pass(case, tritons, ours):
    names = ("INT8 from [300]", "whole numbers past the type", "only the optional input")
    names += ("negative sequence", "negative timeout", "further raw contents", "version 1.0")
    return tritons.is_ok and ours.failed_with(400) and _is_among(case, names, [{"UINT8": 256}])


def _has_one_meaning(case, tritons, ours):
    names = ("null id", "null outputs", "null parameters", "FP16 from [1]", "BOOL from [1]")
    names += ("values as truths", "empty typed contents", "no classes", "parameter with no value")
    bodies = [{"x": [[1, 2, 3]]}, {"BOOL": 1}, {"BYTES": {"a": 1}}]
    return ours.is_ok and not tritons.is_ok and _is_among(case, names, bodies)


def _is_exact(case, tritons, ours):
    return case.name == "unsigned parameter" and str(2**63) in str(ours.outputs["seen"].values)


def _is_read_by_the_server(case, tritons, ours):
    """The model's report of what it got is all that differs."""
    if not (case.facts.get("body", {}).keys() & {"id", "sequence_id"} and tritons.is_ok):
        return False
    return ours.is_ok and ours.value[0] | {"seen": ""} == tritons.value[0] | {"seen": ""}


LISTED = [
    Difference("A caller's mistake always gets 400", _is_our_400),
    Difference("A request that Triton would run with other values is refused", _is_let_pass),
    Difference("A request that has only one meaning is answered", _has_one_meaning),
    Difference("A parameter past 2⁶³ reaches the model exactly", _is_exact),
    Difference("`/generate` reads `id` and the scheduler's parameters", _is_read_by_the_server),
]
