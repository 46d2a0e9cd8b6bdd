"""Python models: every type and layout, each way to reply or fail, and the whole API."""

import json
import math
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
from tritonclient.utils import triton_to_np_dtype

from tests.differential import python_probes
from tests.differential.driver import Case, Difference
from tests.differential.peer import UNARY, Answer
from tests.support.triton import tensor, x_to_y

FLAGS = ("--exit-on-error=false", "--strict-readiness=false")
_CPU = "instance_group { kind: KIND_CPU }\n"
_DECOUPLED = "model_transaction_policy { decoupled: true }\n"
_TYPES = [
    *("BOOL", "FP16", "FP32", "FP64", "BF16", "BYTES"),
    *(f"{sign}INT{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)),
]
_X = {"x": np.float32([[1, 2]])}
_LAYOUTS = {
    "same": "pb.Tensor(name, t.as_numpy())",
    "dlpack": "pb.Tensor.from_dlpack(name, t.to_dlpack())",
    "transposed": "pb.Tensor(name, t.as_numpy().T)",
    "strided": "pb.Tensor(name, t.as_numpy()[:, ::-2])",
    "fortran": "pb.Tensor(name, np.asfortranarray(t.as_numpy()))",
    "flat": "pb.Tensor(name, t.as_numpy().ravel())",
    "none": "pb.Tensor(name, t.as_numpy()[:0])",
    "called": "pb.InferenceRequest('', 0, [t], [name], 'types').exec().output_tensors()[0]",
}
_ECHO = f"""
    def execute(self, requests):
        return [pb.InferenceResponse([self.copy(r, t) for t in r.inputs()]) for r in requests]

    def copy(self, request, t):
        name = t.name().replace("x", "y")
        usual = "same" if name == "y_BYTES" else "dlpack"
        return {{{", ".join(f"{key!r}: lambda: {each}" for key, each in _LAYOUTS.items())}
        }}[json.loads(request.parameters()).get("layout", usual)]()
"""
_INNER = """
    def answer(self, request):
        x = get(request)
        if x.dtype != object and x.size and x.flat[0] < 0:
            code = type(pb.TritonError.INTERNAL)(int(-x.flat[0]) - 1)
            return pb.InferenceResponse(error=pb.TritonError("no", code))
        told = [request.request_id(), request.correlation_id(), request.flags(), request.timeout(),
                sorted(request.requested_output_names()), request.parameters()]
        return reply(y=x, told=np.array([repr(told)], object))
"""
_RETURNS = "    def execute(self, requests): return [self.answer(each) for each in requests]\n"
_STREAMS = """
    def execute(self, requests):
        for request in requests:
            sender, is_flag_alone = request.get_response_sender(), not request.request_id()
            sender.send(self.answer(request))
            sender.send(self.answer(request), 0 if is_flag_alone else 1)
            if is_flag_alone:
                sender.send(flags=1)
"""
_PROBES = """
    def initialize(self, arguments):
        from snippets import GIVEN
        GIVEN.update(arguments)

    def execute(self, requests):
        from snippets import SNIPPETS, tried
        [request] = requests
        seen = tried(SNIPPETS[json.loads(request.parameters())["n"]], request, None)
        return [reply(y=np.array([json.dumps(seen)], object))]
"""
_REPLIES = """
    {} execute(self, requests):
        from snippets import SNIPPETS
        [request] = requests
        snippet = SNIPPETS[json.loads(request.parameters())["n"]]
        return snippet(request, request.get_response_sender().send)
"""
_STARTS = [
    "def initialize(self, arguments): raise ValueError('no')",
    "def initialize(self): pass",
    "def initialize(self, arguments): pb.InferenceRequest('', 0, [], [], 'absent').exec()",
    "def __init__(self, needed): pass",
    "import a_module_that_is_absent",
    "execute = None; del execute",
    *(
        f"@staticmethod\ndef auto_complete_config(c): {body}"
        for body in (
            "pass",
            "return c.as_dict()",
            "c.set_max_batch_size(0); return c",
            "c.set_max_batch_size(4); c.set_dynamic_batching(); return c",
            "c.set_model_transaction_policy({'decoupled': True}); return c",
            "c.add_input({'name': 'x', 'data_type': 'TYPE_INT8', 'dims': [2]}); return c",
            "c.add_input({'name': 'w', 'data_type': 'TYPE_INT8', 'dims': [2]}); return c",
            "c.add_output({'name': 'z', 'data_type': 'TYPE_NONE', 'dims': [2]}); return c",
        )
    ),
]
_COMPLETED = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")
_REPLIERS = ("plain", "plain_async", "decoupled", "decoupled_async")


def generate(rng, repository, count):
    snippets = []
    makers = [_tensors] * 3 + [_probe] * 11 + [_reply] * 5 + [_accessors]
    starts = rng.sample(_STARTS, min(count // 50, len(_STARTS)))  # Each costs a process.
    cases = [_start(repository, f"start_{n}", source) for n, source in enumerate(starts)]
    cases += [rng.choice(makers)(rng, snippets) for _ in range(count - len(cases))]
    lambdas = "".join(f"    lambda request, send: {each},\n" for each in snippets)
    for folder in _add_models(repository):
        (folder / "snippets.py").write_text(f"{python_probes.HELPERS}\nSNIPPETS = [\n{lambdas}]\n")
    return cases


def _add_models(repository):
    """Returns the folders of those that run snippets."""
    for name, rows, dims in (("types", 0, [-1, -1]), ("batched_types", 4, [-1])):
        config = f"max_batch_size: {rows}\n"
        for kind in _TYPES:
            in_config = kind.replace("BYTES", "STRING")
            config += tensor("input", f"x_{kind}", in_config, dims, "optional: true")
            config += tensor("output", f"y_{kind}", in_config, dims)
        repository.python(name, _ECHO, config + _CPU)
    for name, kind, execute, more in [
        ("inner", "FP32", _RETURNS, ""),
        ("text", "STRING", _RETURNS, ""),
        ("streamer", "FP32", _STREAMS, _DECOUPLED),
    ]:
        config = tensor("input", "x", kind, [-1, -1]) + tensor("output", "y", kind, [-1, -1])
        config += tensor("output", "told", "STRING", [1])
        repository.python(name, _INNER + execute, config + more + _CPU)
    x = tensor("input", "x", dims=[-1, -1]) + _CPU
    yield repository.python("probes", _PROBES, x + tensor("output", "y", "STRING", [1])).parent
    for name in _REPLIERS:
        config = x + tensor("output", "y", dims=[-1]) + tensor("output", "z", dims=[3])
        config += _DECOUPLED * name.startswith("decoupled")
        script = _REPLIES.format("async def" if name.endswith("async") else "def")
        yield repository.python(name, script, config).parent


def _start(repository, name, source):
    execute = "def execute(self, requests): return [reply(y=get(each)) for each in requests]"
    repository.python(name, f"{execute}\n{source}\n", x_to_y(dims=[2], rows=2) + _CPU)

    def run(peer):
        if not peer.call("http", "is_model_ready", name).value:
            return "not loaded"
        config = peer.call("http", "get_model_config", name).value
        return [config.get(each) for each in _COMPLETED], peer.infer("http", name, _X)

    return Case("start", run, {"source": source})


def _values(rng, kind, shape):
    size = math.prod(shape)
    if kind == "BYTES":
        texts = rng.choices([b"", b"a", b"a\0", "中".encode(), b"long" * 50], k=size)
        return np.array(texts, object).reshape(shape)
    dtype = np.dtype(ml_dtypes.bfloat16 if kind == "BF16" else triton_to_np_dtype(kind))
    if dtype.kind in "iu":
        pool = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 100]
    else:
        pool = [0, 1, -0.5, 0.1, 60000]
    return np.array(rng.choices(pool, k=size), dtype).reshape(shape)


def _tensors(rng, snippets):
    model, layout = rng.choice(["types", "batched_types"]), rng.choice(list(_LAYOUTS))
    layout = "same" if (model, layout) == ("types", "called") else layout
    kinds = rng.sample(_TYPES, rng.randint(1, 3))
    has_halves = {"FP16", "BF16"} & set(kinds)  # JSON cannot hold them.
    transport = rng.choice(["http", "grpc"] if has_halves else UNARY)
    shape = rng.randint(model != "types", 4), rng.randint(0, 3)
    inputs = {f"x_{kind}": (kind, _values(rng, kind, shape)) for kind in kinds}
    outputs = [f"y_{kind}" for kind in kinds] if transport == "json" or rng.random() < 0.5 else []
    facts = {"model": model, "layout": layout, "kinds": kinds, "shape": shape, "by": transport}

    def run(peer):
        return peer.infer(transport, model, inputs, outputs, parameters={"layout": layout})

    return Case("tensors", run, facts)


def _probe(rng, snippets):
    parameters = {"n": len(snippets)}
    snippets.append(source := python_probes.probe(rng))

    def run(peer):
        answer = peer.infer("grpc", "probes", _X, parameters=parameters)
        return json.loads(answer.outputs["y"].values[0]) if answer.is_ok else answer

    return Case("probe", run, {"source": source})


def _reply(rng, snippets):
    model, parameters = rng.choice(_REPLIERS), {"n": len(snippets)}
    is_decoupled = model.startswith("decoupled")
    source = python_probes.reply(rng, is_decoupled)
    while model == "decoupled_async" and not source.endswith(", None][-1]"):
        source = python_probes.reply(rng, is_decoupled)  # Triton would never end the request.
    snippets.append(source)
    transport = "stream" if is_decoupled else rng.choice([*UNARY, "stream"])
    outputs = rng.choice([[], [], ["y"], ["z", "y"]])
    flag = {"enable_empty_final_response": rng.random() < 0.5}

    def run(peer):
        if transport == "stream":
            return peer.stream(model, _X, outputs, parameters=parameters, **flag)
        return [peer.infer(transport, model, _X, outputs, parameters=parameters)]

    return Case("reply", run, {"source": source, "model": model, "by": transport, "for": outputs})


def _accessors(rng, snippets):
    choices = {
        "request_id": ["id", "中"],
        "sequence_id": [7, 2**63 - 1, "seven"],
        "sequence_start": [True],
        "sequence_end": [True],
        "timeout": [60_000_001],
        "priority": [1],
        "parameters": [{"a": 1}, {"a": True}, {"a": '中"\n'}, {"a": -(2**63)}, {"a": 0.5}],
    }
    options = {name: rng.choice(each) for name, each in choices.items() if rng.random() < 0.5}
    transport, outputs = rng.choice(UNARY), rng.choice([[], ["told"]])

    def run(peer):
        return peer.infer(transport, "inner", _X, outputs, **options)

    return Case("accessors", run, {"by": transport, **options})


def _source(case):
    return case.facts.get("source", "")


def _bf16_as_numpy(case, tritons, ours):
    if case.name == "tensors":
        return "BF16" in case.facts["kinds"] and "is BF16" in tritons.message and ours.is_ok
    return tritons in ("raised KeyError", "None") and ours == "bfloat16"


def _error_keeps_its_code(case, tritons, ours):
    if not (failing := re.search(r"A - (\d)", _source(case))):
        return False
    code = f"['TritonError', {int(failing[1]) - 1}]"
    return str(ours).replace(code, "['TritonError', 1]") == str(tritons)


def _response_has_parameters(case, tritons, ours):
    if _source(case) != python_probes.WITH_PARAMETERS:
        return False
    sent = {"a": 1, "b": "c", "d": True}
    return tritons[0].failed_with(500) and sent.items() <= ours[0].value["parameters"].items()


def _raises_type_error(case, tritons, ours):
    is_incidental = tritons == "raised RuntimeError" or "np.ma." in _source(case)
    return is_incidental and str(tritons).startswith("raised") and ours == "raised TypeError"


def _argument_is_optional(case, tritons, ours):
    is_left_out = re.search(r"(trace|memory)=None|'inner', inputs=\[T\(\)\]\)$", _source(case))
    return bool(is_left_out) and tritons == "raised TypeError" and isinstance(ours, list)


def _numpy_bytes_stay_bytes(case, tritons, ours):
    return "np.bytes_(b'a')" in _source(case) and "[[b'a']]" in json.dumps(ours)


def _starts(words, only_we_load):
    def covers(case, tritons, ours):
        refuser = tritons if only_we_load else ours
        return case.name == "start" and words in _source(case) and refuser == "not loaded"

    return covers


def _mended(case, tritons, ours):
    """Yields Triton's answers with the version, the final flag, and the first of two outputs."""
    is_alone = case.facts["model"].startswith("plain") and "send(flags=FINAL)" in _source(case)
    for answer, own in zip(tritons, ours, strict=False):
        if answer.is_ok and own.is_ok:
            head, is_empty = dict(answer.value), not answer.outputs
            if is_empty and head["parameters"] == {"triton_final_response": True}:
                head["model_version"] = head["model_version"] or "1"
            if is_alone and case.facts["by"] == "stream":
                head["parameters"] = {"triton_final_response": True}
            outputs = dict(answer.outputs)
            is_first = "y" in own.outputs and own.outputs["y"].values == [0, 1, 2]
            if "T('y', A[0]), T('y'" in _source(case) and "y" in outputs and is_first:
                outputs["y"] = own.outputs["y"]
            answer = replace(answer, value=head, outputs=outputs)
        yield answer


def _response_is_whole(case, tritons, ours):
    if case.name != "reply" or len(tritons) != len(ours):
        return False
    return list(_mended(case, tritons, ours)) == ours


def _error_is_not_lost(case, tritons, ours):
    is_sent = re.search(r"send\(R\(.*error=.*send\(flags=FINAL", _source(case))
    if not is_sent or case.facts["by"] != "grpc":
        return False
    return tritons[0].is_ok and not tritons[0].outputs and ours[0].message == "no"


def _we_report_an_error(case, tritons, ours):
    """A success of ours is not accepted, since nothing has checked its values."""
    if case.name == "probe" and not isinstance(ours, Answer):
        return str(ours).startswith("raised") or "'TritonError'" in str(ours)
    return case.name == "reply" and not all(each.is_ok for each in ours)


LISTED = [
    Difference("No use of the API ends the server", _we_report_an_error, is_a_crash=True),
    Difference("`as_numpy()` gives a BF16 array of `ml_dtypes`", _bf16_as_numpy),
    Difference("The called model's error keeps its code", _error_keeps_its_code),
    Difference("Requests and responses have parameters", _response_has_parameters),
    Difference("It raises a `TypeError` that names the argument", _raises_type_error),
    Difference("They may be left out, or be `None`", _argument_is_optional),
    Difference("Its bytes are sent as they are", _numpy_bytes_stay_bytes),
    Difference("A model may call others while it starts", _starts(".exec()", True)),
    Difference("The load fails, so the mistake shows at once", _starts("del execute", False)),
    Difference("The load fails, so the mistake shows at once", _starts("TYPE_NONE", False)),
    Difference("Each response is whole, and the last says that it is final", _response_is_whole),
    Difference("The client gets the error that the model sent", _error_is_not_lost),
]
