"""Builds model repositories, and calls the real `tritonclient` alike over both transports."""

import queue
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support import onnx_models
from tests.support.server import serving, wait_until

TRANSPORTS = ("http", "grpc")
HTTP_STATUS_OF = {
    "UNAUTHENTICATED": 401,
    "INVALID_ARGUMENT": 400,
    "ALREADY_EXISTS": 400,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
}
_PRELUDE = """\
import json, os, time
import numpy as np
import triton_python_backend_utils as pb

def get(request, name="x"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def reply(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, np.asarray(a)) for name, a in arrays.items()])

class TritonPythonModel:
"""

GATED = """
    def execute(self, requests):
        '''`x` comes back as `y`. A request whose parameters name a gate waits for that file.'''
        for request in requests:
            if gate := json.loads(request.parameters()).get("gate"):
                open(f"{gate}.{request.request_id()}.entered", "w").close()
                while not os.path.exists(gate):
                    time.sleep(0.005)
        return [reply(y=get(request)) for request in requests]
"""


def tensor(side, name, kind="FP32", dims=(4,), more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {list(dims)} {more} }}\n'


def x_to_y(kind="FP32", dims=(4,), rows=8, more=""):
    ends = tensor("input", "x", kind, dims, more) + tensor("output", "y", kind, dims)
    return f"max_batch_size: {rows}\n{ends}"


def ensemble(*steps):
    """Each step is a model's name, its input map and its output map."""

    def pairs(field, names):
        return " ".join(f'{field} {{ key: "{k}" value: "{v}" }}' for k, v in names.items())

    listed = [
        f'step {{ model_name: "{name}" model_version: -1 '
        f"{pairs('input_map', takes)} {pairs('output_map', gives)} }}\n"
        for name, takes, gives in steps
    ]
    return f'platform: "ensemble"\nensemble_scheduling {{\n{"".join(listed)}}}\n'


class Repository:
    def __init__(self, folder):
        self.root = Path(folder) / "models"
        self.root.mkdir()

    def add(self, name, config=None, version=1):
        """The version's folder."""
        folder = self.root / name / str(version)
        folder.mkdir(parents=True, exist_ok=True)
        if config is not None:
            (folder.parent / "config.pbtxt").write_text(config)
        return folder

    def onnx(self, name, graph, config=None, version=1):
        folder = self.add(name, config, version)
        return onnx_models.save(folder.parents[2], "model", graph).replace(folder / "model.onnx")

    def scale(self, name, factor=2, config=None, version=1, width=4):
        """`y` is `x` times `factor`."""
        graph = f"""(float[N, {width}] x) => (float[N, {width}] y) <float k = {{{factor}.0}}>
            {{ y = Mul(x, k) }}"""
        return self.onnx(name, graph, config, version)

    def python(self, name, methods, config, version=1):
        script = self.add(name, f'backend: "python"\n{config}', version) / "model.py"
        script.write_text(_PRELUDE + textwrap.indent(textwrap.dedent(methods), "    "))
        return script

    def copy(self, name, source, config=None, version=1):
        return shutil.copytree(source, self.add(name, config, version), dirs_exist_ok=True)

    @contextmanager
    def serving(self, *flags, **options):
        options = {"env": {"CUDA_VISIBLE_DEVICES": ""}, **options}
        with serving("--model-repository", self.root, *flags, **options) as server:
            yield server


class Client:
    """Its other attributes are those of a new `InferenceServerClient`, so threads may share it."""

    def __init__(self, server, transport):
        self.server, self.transport = server, transport
        self.library = getattr(tritonclient, transport)

    def connect(self):
        patient = {"network_timeout": 240} if self.transport == "http" else {}
        return self.library.InferenceServerClient(f"127.0.0.1:{self.server.port}", **patient)

    def __getattr__(self, method):
        def call(*arguments, **options):
            with closing(self.connect()) as client:
                return getattr(client, method)(*arguments, **options)

        return call

    def document(self, method, *arguments, **options):
        as_json = {"as_json": True} if self.transport == "grpc" else {}
        return getattr(self, method)(*arguments, **options, **as_json)

    def inputs(self, arrays, **how):
        made = []
        for name, values in arrays.items():
            kind = np_to_triton_dtype(values.dtype)
            made.append(self.library.InferInput(name, list(values.shape), kind))
            made[-1].set_data_from_numpy(values, **how)
        return made

    def run(self, model, arrays, outputs=(), **options):
        """Every output that came, by name."""
        asked = [self.library.InferRequestedOutput(name) for name in outputs] or None
        return arrays_of(self.infer(model, self.inputs(arrays), outputs=asked, **options))

    def run_together(self, model, feeds, **options):
        with ThreadPoolExecutor(len(feeds)) as pool:
            return list(pool.map(lambda arrays: self.run(model, arrays, **options), feeds))

    def config(self, model):
        document = self.document("get_model_config", model)
        return document.get("config", document)

    def index(self):
        rows = self.document("get_model_repository_index")
        return rows.get("models", []) if self.transport == "grpc" else rows

    def state(self, model):
        return [row.get("state") for row in self.index() if row["name"] == model]

    def stats(self, model):
        return self.document("get_inference_statistics", model)["model_stats"][0]

    def executions(self, model):
        return int(self.stats(model).get("execution_count", 0))

    def count(self, model, phase):
        return int(self.stats(model)["inference_stats"][phase].get("count", 0))

    def batches(self, model):
        """How many of each size have run."""
        sizes = self.stats(model).get("batch_stats", [])
        return {int(each["batch_size"]): int(each["compute_infer"]["count"]) for each in sizes}

    def wait_for_queue(self, model, length):
        def has_it():
            return self.server.metric("nv_inference_pending_request_count", model=model) == length

        wait_until(has_it, what=f"a queue of {length}")


def arrays_of(result):
    reply = result.get_response()
    outputs = reply["outputs"] if isinstance(reply, dict) else reply.outputs
    names = [each["name"] if isinstance(each, dict) else each.name for each in outputs]
    return {name: result.as_numpy(name) for name in names}


@contextmanager
def refused(status, *fragments):
    """`status` is HTTP's, and stands for its gRPC twin too."""
    with pytest.raises(InferenceServerException) as caught:
        yield
    got, message = caught.value.status(), caught.value.message()
    assert int(HTTP_STATUS_OF.get(got.removeprefix("StatusCode."), got)) == status, message
    for fragment in fragments:
        assert fragment in message


@contextmanager
def streaming(server, **options):
    """A function that sends, and one that gives the next (result, error)."""
    caller, replies = Client(server, "grpc"), queue.Queue()
    with closing(caller.connect()) as client:
        client.start_stream(lambda result, error: replies.put((result, error)), **options)

        def send(model, arrays, **how):
            client.async_stream_infer(model, caller.inputs(arrays), **how)

        try:
            yield send, lambda: replies.get(timeout=60)
        finally:
            client.stop_stream(cancel_requests=True)


class Gate:
    """Holds requests inside a GATED model for as long as a test needs an instance busy."""

    def __init__(self, folder):
        self._path = Path(folder, "gate")
        self.pool = ThreadPoolExecutor(16)

    def options(self, name):
        return {"request_id": name, "parameters": {"gate": str(self._path)}}

    def send(self, client, model, name, **options):
        return self.pool.submit(client.run, model, {"x": row(1)}, **self.options(name), **options)

    def hold(self, client, model, name="holder"):
        held = self.send(client, model, name)
        wait_until(lambda: name in self.entered)
        return held

    @property
    def entered(self):
        return {path.name.split(".")[1] for path in self._path.parent.glob("gate.*.entered")}

    def open(self):
        self._path.touch()


def row(value, width=4, rows=1, dtype=np.float32):
    return np.full((rows, width), value, dtype)
