"""What the costliest requests within the default limits take of the server's main process.

A stall is the CPU time that the server spent while a health probe waited, so that a busy host does
not lengthen it. Run it with `python -m benchmarks.large_requests`.
"""

import gzip
import http.client
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

from npu_serving.core.long_protobuf import delimited
from npu_serving.protocols.kserve.messages import SERVICE, message
from tests.support.server import INFERENCE
from tests.support.triton import Repository
from tests.support.wire import Request, grpc_channel, over_brpc

_MIB = 1 << 20
_VALUES, _STRINGS, _RAW = 2**23 - 9999, 250_000, 400 * _MIB
_MODELS = {
    "floats": "(float[N] floats) => (float[1] y) { y = ReduceSum(floats) }",
    "ids": "(int64[N] ids) => (int64[1] y) { y = ReduceSum(ids) }",
    "texts": "(string[N] texts) => (string[N] y) { y = Identity(texts) }",
    "n": "(int64[1] n) => (float[N] y) <float[1] v = {0.12345678}> { y = Expand(v, n) }",
}


def _list(item, count):
    return b"[%b]" % b",".join([item] * count)


def _kserve(server, name, datatype, item, count, is_packed=False):
    labels = json.dumps({"name": name, "datatype": datatype, "shape": [count]}).encode()
    body = b'{"inputs":[%b,"data":%b}]}' % (labels[:-1], _list(item, count))
    headers = {"Content-Encoding": "gzip"} if is_packed else {}
    body = gzip.compress(body, 1) if is_packed else body
    return body, lambda: server.request("POST", f"/v2/models/{name}/infer", body, headers)


def _json(server, path, body):
    return body, lambda: server.request("POST", path, body)


def _brpc(server, name, kind, values):
    labels = Request().tensor.add(name=name, elem_type=kind).SerializeToString()
    body = b"".join(delimited(1, [labels, *values]))
    return body, lambda: over_brpc(server, body)


def _grpc(server, raw):
    tensor = {"name": "floats", "datatype": "FP32", "shape": [len(raw) // 4]}
    fields = {"model_name": "floats", "inputs": [tensor], "raw_input_contents": [raw]}
    body = message("ModelInferRequest")(**fields).SerializeToString()
    return body, lambda: grpc_channel(server).unary_unary(f"/{SERVICE}/ModelInfer")(body)


_CASES = {
    "JSON, 8 million floats": lambda s: _kserve(s, "floats", "FP32", b"0.1", _VALUES),
    "The same, with gzip": lambda s: _kserve(s, "floats", "FP32", b"0.1", _VALUES, True),
    "JSON, 8 million INT64": lambda s: _kserve(s, "ids", "INT64", b"999", _VALUES),
    "JSON, 250,000 strings": lambda s: _kserve(s, "texts", "BYTES", b'"ab"', _STRINGS),
    "JSON, a million stray numbers": lambda s: _json(s, INFERENCE, _list(b"0.1", 10**6)),
    "Protobuf, 8 million INT64": lambda s: _brpc(s, "ids", 0, delimited(1, [b"\1" * _VALUES])),
    "Protobuf, 8 million tagged floats": lambda s: _brpc(s, "floats", 1, [b"\x15abcd" * _VALUES]),
    "gRPC, raw floats": lambda s: _grpc(s, bytes(_RAW)),
    "A JSON reply of 20 million floats": lambda s: _kserve(s, "n", "INT64", b"20000000", 1),
}


def _cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # As `clock_getcpuclockid` numbers a process's clock.


def _probe(port, pid, is_over, longest):
    line = http.client.HTTPConnection("127.0.0.1", port)
    while not is_over.wait(0.004):
        cpu, clock = _cpu_seconds(pid), time.monotonic()
        line.request("GET", "/v2/health/live")
        line.getresponse().read()
        waited = min(_cpu_seconds(pid) - cpu, time.monotonic() - clock)
        longest.value = max(longest.value, waited)


def _mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def _measure(server, send):
    pid, context = server.process.pid, multiprocessing.get_context("fork")
    is_over, longest = context.Event(), context.Value("d", 0)
    (probe := context.Process(target=_probe, args=(server.port, pid, is_over, longest))).start()
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak.
    before = _mib(pid, "VmRSS")
    send()
    is_over.set()
    probe.join()
    peak = _mib(pid, "VmHWM") - before
    time.sleep(10)
    return f"{peak} MiB | {_mib(pid, 'VmRSS') - before} MiB | {longest.value * 1000:.0f} ms"


def main():
    with tempfile.TemporaryDirectory() as folder:
        repository = Repository(folder)
        for name, graph in _MODELS.items():
            repository.onnx(name, graph)
        with repository.serving("--backend-config", "onnxruntime,default-max-batch-size=0") as s:
            print("| Request | Body | Peak | Left after 10 s | Longest stall |")
            for name, make in _CASES.items():
                body, send = make(s)
                print(f"| {name} | {len(body) >> 20} MiB | {_measure(s, send)} |", flush=True)


if __name__ == "__main__":
    main()
