"""Makes the Python source that the `python_models` family runs inside its models.

A probe is one expression. The model answers with its value, or with the type of what it raised.
"""

HELPERS = """
import asyncio, json, sys, threading
import numpy as np
import triton_python_backend_utils as pb

A = np.arange(6, dtype=np.float32).reshape(2, 3)
CONFIG = json.dumps({"name": "m", "max_batch_size": 4, "output": [], "input": [
    {"name": "x", "data_type": "TYPE_FP32", "dims": [4], "optional": False}]})
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
FAMILIES, GIVEN = [], {}

def shown(value):
    if isinstance(value, pb.Tensor):
        return ["Tensor", value.name(), value.shape(), shown(value.as_numpy())]
    if isinstance(value, pb.TritonError):
        return ["TritonError", int(value.code())]
    if isinstance(value, pb.InferenceResponse):
        tensors = sorted(value.output_tensors(), key=pb.Tensor.name)
        return ["InferenceResponse", shown(tensors), shown(value.error()), value.has_error()]
    if isinstance(value, pb.InferenceRequest):
        names = "request_id correlation_id flags timeout requested_output_names inputs"
        return [shown(getattr(value, name)()) for name in names.split()]
    if isinstance(value, (np.ndarray, np.generic)):
        return [str(value.dtype), value.shape, repr(value.tolist())]
    if isinstance(value, (list, tuple, set)):
        items = sorted(value) if isinstance(value, set) else value
        return [type(value).__name__, *map(shown, items)]
    if isinstance(value, dict):
        return {key: shown(each) for key, each in value.items()}
    if isinstance(value, type):
        return "NumPy's " + np.dtype(value).name if value.__module__ == "numpy" else value.__name__
    is_plain = value is None or isinstance(value, (bool, int, float, str, bytes))
    return repr(value) if is_plain else type(value).__name__

def tried(work, *arguments):
    try:
        return shown(work(*arguments))
    except Exception as error:
        return "raised " + type(error).__name__

def T(name="x", values=A):
    return pb.Tensor(name, values)

def R(*tensors, **options):
    return pb.InferenceResponse(list(tensors), **options)

def Y(value=1):
    return R(T("y", np.float32([value])))

def call(model="inner", inputs=None, outputs=("y",), **options):
    inputs = [T()] if inputs is None else inputs
    return pb.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=list(outputs), **options)

def metric(kind, **options):
    FAMILIES.append(pb.MetricFamily(f"probe_{len(FAMILIES)}", "", getattr(pb.MetricFamily, kind)))
    return FAMILIES[-1].Metric(**{"labels": {}, **options})

def after(thing, *steps):
    for step in steps:
        step(thing)
    return thing

def fill(array):
    array[...] = 7

def throw(error):
    raise error

def in_thread(work):
    after(threading.Thread(target=work), threading.Thread.start).join()

def awaited(work):
    async def run():
        return await work()
    return asyncio.run(run())
"""

_ODD = [
    *("None", "True", "0", "1", "-1", "7", "2**32", "2**64", "1.5", "np.int64(1)", "np.float32(1)"),
    *("''", "'word'", "'\\u4e2d'", "b'word'", "np.str_('word')", "[]", "()", "{}", "['y']", "[1]"),
    *("[None]", "['']", "('y', 'z')", "T()", "[T()]", "(T(),)", "A", "[A]", "ValueError('no')"),
    *("pb.TritonError('no')", "{'a': 'b'}"),
    *("{'a': 1}", "[1.0, 2.0]"),
]
_CALLS = [
    "pb.Tensor(?, A)",
    "pb.Tensor('x', ?)",
    "pb.Tensor.from_dlpack(?, T())",
    "pb.Tensor.from_dlpack('x', (lambda v: None if v is A else v)(?))",  # An array crashes Triton.
    "pb.TritonError(?).message()",
    "pb.TritonError('no', ?)",
    "pb.InferenceResponse(?)",
    "pb.InferenceResponse(error=?)",
    "pb.InferenceRequest(model_name='inner', inputs=?, requested_output_names=[])",
    "pb.InferenceRequest(model_name='inner', inputs=[], requested_output_names=?)",
    "call(?)",
    *(f"call({name}=?)" for name in ("request_id", "correlation_id", "flags", "timeout")),
    *(f"call({name}=?)" for name in ("model_version", "preferred_memory", "trace")),
    "after(call(), lambda c: c.set_flags(?))",
    "pb.Logger.log_verbose(?)",
    "pb.Logger.log('', ?)",
    "pb.is_model_ready(?)",
    "pb.is_model_ready('inner', ?)",
    "pb.get_input_tensor_by_name(request, ?)",
    "pb.triton_string_to_numpy(?)",
    "pb.MetricFamily('odd_help', ?, pb.MetricFamily.GAUGE)",
    "pb.MetricFamily('odd_kind', '', ?)",
    "metric('COUNTER', labels=?)",
    "metric('HISTOGRAM', buckets=?)",
    "metric('GAUGE', buckets=?)",
    "after(metric('COUNTER'), lambda m: m.increment(?)).value()",
    "after(metric('GAUGE'), lambda m: m.set(?)).value()",
]
_ARRAYS = [
    *(f"A.astype({kind!r})" for kind in [*"?bBhHiIlLqQefdgFOSU", ">f4", "M8[s]", "V4"]),
    *("A.T", "A[:, ::2]", "A[::-1]", "A[:0]", "A[:, :0]", "A[0, 0]", "A[0, 0, ...]", "A[None]"),
    *("np.asfortranarray(A)", "np.broadcast_to(A, (2, 2, 3))", "np.ma.array(A)", "np.matrix(A)"),
    *("np.array([b'a\\0', '\\u4e2d', 1, None], object)", "np.array([b'a', b'bcd'])"),
    *("np.array([], object)", "np.array('word', object)", "np.array([[b'a', b'b']], object).T"),
]
_WITH_ARRAYS = [
    "T('x', ?)",
    "pb.Tensor.from_dlpack('y', T('x', ?).to_dlpack())",
    "pb.Tensor.from_dlpack('y', T('x', ?))",
    "np.from_dlpack(T('x', ?))",
    "pb.serialize_byte_tensor(?)",
    "pb.numpy_to_triton_type((?).dtype)",
    "call(inputs=[T('x', ?)]).exec()",
    "call('text', [T('x', ?)]).exec()",
]
_TYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_KINDS = ("COUNTER", "GAUGE", "HISTOGRAM")
_SOUND = [
    *(f"pb.triton_string_to_numpy('TYPE_{name}')" for name in _TYPES.split()),
    *(f"pb.triton_to_numpy_type({number})" for number in range(16)),
    *(f"pb.numpy_to_triton_type(np.{name})" for name in ("bytes_", "object_", "str_", "int8")),
    *(f"pb.deserialize_bytes_tensor({raw!r})" for raw in (b"", b"\1\0\0\0a", b"\2\0\0\0a", b"\1")),
    *(
        f"after(metric({kind!r}, buckets={[1] if kind == 'HISTOGRAM' else None}), {step})"
        for kind in _KINDS
        for step in (f"lambda m: m.{how}" for how in ("set(1)", "observe(1)", "increment(-1)"))
    ),
    "metric('HISTOGRAM', buckets=[1]).value()",
    "metric('HISTOGRAM', buckets=[2, 1])",
    "pb.TRITON_STRING_TO_NUMPY",
    "pb.Logger.log('', pb.Logger.VERBOSE)",
    "pb.TritonError('no', pb.TritonError.NOT_FOUND)",
    "{key: each for key, each in GIVEN.items() if key not in ('model_config', 'model_repository')}",
    "[sorted(GIVEN), GIVEN['model_repository'].split('/')[-1]]",
    "[T().is_cpu(), T().__dlpack_device__()]",
    "pb.TritonError('no').code() == pb.TritonError.INTERNAL",
    "str(pb.TritonModelException('no'))",
    "pb.get_model_dir().split('/')[-2:]",
    "pb.get_output_tensor_by_name(Y(), 'z')",
    "pb.get_input_config_by_name(json.loads(CONFIG), 'x')",
    "pb.get_output_config_by_name({}, 'x')",
    "pb.using_decoupled_model_transaction_policy(json.loads(CONFIG))",
    "pb.load_model('inner')",
    "pb.unload_model('inner')",
    "pb.load_model('inner', files=[])",
    "pb.InferenceRequest(model_name='inner', inputs=[T()])",
    "call(preferred_memory=pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU, 0)).exec()",
    "call(trace=request.trace()).exec()",
    "request.trace().get_context()",
    "request.is_cancelled()",
    "request.get_response_sender().is_cancelled()",
    "request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_ALL)",
    "after(request, lambda r: r.inputs().clear()).inputs()",
    "after(Y(), lambda r: r.output_tensors().clear())",
    "call().get_response_sender().send(Y())",
    "call().async_exec()",
    # Who shares memory with whom.
    "call(inputs=[after(T('x', A.copy()), lambda t: fill(t.as_numpy()))]).exec()",
    "call(inputs=[after(request.inputs()[0], lambda t: fill(t.as_numpy()))]).exec()",
    "after(request.inputs()[0], lambda t: fill(t.as_numpy()))",
    "call(inputs=[[T('x', (a := A.copy()).T), fill(a)][0]]).exec()",
    "call(inputs=[[pb.Tensor.from_dlpack('x', T('x', a := A.copy())), fill(a)][0]]).exec()",
    "call('text', [[T('x', a := A.astype(object)), fill(a)][0]]).exec()",
    "call('text', [[T('x', a := A.astype('S')), fill(a)][0]]).exec()",
    "call('text', [T('x', np.array([[np.bytes_(b'a')]], object))]).exec()",
    # NumPy 1, which the real Triton has.
    "[np.NINF, np.PINF, np.Inf, np.infty, np.NZERO, np.float_, np.string_, np.unicode_, np.int0]",
    "[np.product(A), np.cumproduct(A), np.trapz(A), np.in1d(A, [1]), np.row_stack([A, A])]",
    "[A.ptp(), A.ptp(0), A.tostring(), A.newbyteorder(), np.asfarray([1]), np.msort(-A)]",
    "after(A.copy(), lambda a: a.itemset(4, 9), lambda a: a.itemset((0, 1), 8))",
    "str([np.float32(0.9), np.str_('a'), np.bool_(1)])",
]
_CONFIG_CHANGES = [
    *(f"set_max_batch_size({size})" for size in (0, 4, 8)),
    "set_dynamic_batching()",
    *(f"set_model_transaction_policy({each})" for each in ({}, {"other": 1})),
    *(f"set_model_transaction_policy({{'decoupled': {each}}})" for each in (True, False)),
    *(
        f"add_{side}({ ({'name': name, 'data_type': 'TYPE_FP32', 'dims': [4]} | more) })"
        for side in ("input", "output")
        for name in "xy"
        for more in ({}, {"dims": [2]}, {"data_type": "TYPE_INT8"}, {"optional": True}, {"a": 1})
    ),
    "add_input({'name': 'z'})",
]
_CALL_FORMS = [
    "?.exec()",
    "list(?.exec(decoupled=True))",
    "[list(it := ?.exec(decoupled=True)), list(it)]",
    "[next(it := ?.exec(True)), list(it)]",
    "awaited(lambda: ?.async_exec())",
    "list(awaited(lambda: ?.async_exec(decoupled=True)))",
    "awaited(lambda: asyncio.gather(*[?.async_exec() for _ in range(3)]))",
]


def _call_to_a_model(rng):
    model = rng.choice(["inner"] * 4 + ["streamer"] * 3 + ["absent"])
    # A negative value is the code to fail with. An error inside a stream hangs Triton's iterator.
    failing = [f"[T('x', A - {code})]" for code in range(1, 9) if model != "streamer"]
    options = {
        "inputs": [
            "[]",
            "[T(), T()]",
            "[T(), T('z')]",
            "[T('x', A[0])]",
            "[T('x', A[:0])]",
            *failing,
        ],
        "outputs": ["[]", "['y', 'y']", "['told']", "['y', 'told']", "['absent']"],
        "model_version": [-1, 1, 2],
        "request_id": ["'id'"],
        "correlation_id": [5, "'five'"],
        "flags": [1, 2, 3],
        "timeout": [60_000_000],
    }
    chosen = [f"{k}={rng.choice(v)}" for k, v in options.items() if rng.random() < 0.35]
    return rng.choice(_CALL_FORMS).replace("?", f"call({', '.join([repr(model), *chosen])})")


def _config_changes(rng):
    steps = [f"lambda c: c.{each}" for each in rng.choices(_CONFIG_CHANGES, k=rng.randint(1, 3))]
    return f"after(pb.ModelConfig(CONFIG), {', '.join(steps)}).as_dict()"


def probe(rng):
    return rng.choice(
        [
            rng.choice(_CALLS).replace("?", rng.choice(_ODD)),
            rng.choice(_CALLS).replace("?", rng.choice(_ODD)),
            rng.choice(_WITH_ARRAYS).replace("?", rng.choice(_ARRAYS)),
            rng.choice(_SOUND),
            rng.choice([_call_to_a_model(rng)] * 3 + [_config_changes(rng)]),
        ]
    )


_CODES = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED"
_RESPONSES = [
    *["Y(1)", "Y(2)"] * 4,
    *(f"R(error=pb.TritonError('no', pb.TritonError.{code}))" for code in _CODES.split()),
    *("R(T('y', A[0]), error=pb.TritonError('no'))", "R()"),
    *("R(T('z', A[0]))", "R(T('y', A[0]), T('z', A[1]))", "R(T('z', A[0]), T('y', A[1]))"),
    *("R(T('other'))", "R(T('y', A[0]), T('other'))", "R(T('y', A[0]), T('y', A[1]))"),
    *("R(T('y', A))", "R(T('y', A[0, 0, ...]))", "R(T('y', A[0, :0]))", "R(T('z', A[0, :2]))"),
    *("R(T('y', A[0].astype('i')))", "R(T('y', A[0].astype(object)))"),
]
WITH_PARAMETERS = "[R(T('y', A[0]), parameters={'a': 1, 'b': 'c', 'd': True})]"
_RAISED = ["ValueError('no')", "pb.TritonModelException('no')", "StopIteration()"]
_WRONG_RETURNS = ["[]", "[Y(), Y()]", "(Y(),)", "Y()", "[T()]", "[1]", "'word'", "iter([Y()])"]
_WRONG_SENDS = ["", "Y(), 2", "Y(), -1", "Y(), 1.0", "T()", "[Y()]", "None, 0", "Y(), None"]


def reply(rng, is_decoupled):
    """An expression that replies by `send`, or by its value. It always ends the request."""
    responses = rng.choices(_RESPONSES, k=rng.randint(0, 3) if is_decoupled else 1)
    sends = [f"send({each})" for each in responses]
    if sends and rng.random() < 0.5:
        sends[-1] = f"send({responses[-1]}, FINAL)"
    else:
        sends.append("send(flags=FINAL)")
    failure = rng.choice(
        [
            f"throw({rng.choice(_RAISED)})",
            rng.choice(_WRONG_RETURNS),
            f"send({rng.choice(_WRONG_SENDS)})",
            "[Y()]" if is_decoupled else "send(flags=FINAL)",
        ]
    )
    if rng.random() < 0.25:
        return f"[{', '.join([*sends[: rng.randrange(len(sends))] * is_decoupled, failure])}][-1]"
    if not is_decoupled and rng.random() < 0.6:
        return rng.choice([f"[{responses[0]}]"] * 20 + [WITH_PARAMETERS])
    sent = f"[{', '.join(sends)}]"
    sent = rng.choice([sent, f"in_thread(lambda: {sent})"])
    return f"[{sent}, {'None' if is_decoupled else rng.choice(['None', '[None]'])}][-1]"
