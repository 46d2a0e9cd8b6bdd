"""Start a server on a small model, send it requests, and show the answers and where they ran."""

import argparse
import http.client
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu_serving.core.children import python_module
from npu_serving.core.errors import Cause, ServingError, bad_setup

_CELSIUS = (0.0, 37.0, 100.0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--npu_ids", "--npu-ids", metavar="IDS", help="the cards to run on")


def run(args: argparse.Namespace) -> int:
    demonstrate([f"--npu_ids={args.npu_ids}"] if args.npu_ids else ["--use_ascend_cl"])
    return 0


def demonstrate(device_flags: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="npu_serving-demo-") as folder:
        model = Path(folder, "thermometer.onnx")
        _save_model(model)
        flags = ["--host", "127.0.0.1", "--port", "0", *device_flags]
        print(f"$ python -m npu_serving.serve --model {model.name} {' '.join(flags)}", flush=True)
        with _server(["--model", str(model), *flags]) as port:
            print()
            _ask_every_way(port)
            print(f"\n{_where_it_ran(port)}")
    print("Next, serve a model of your own: python -m npu_serving.serve --model DIR")


def _save_model(path: Path) -> None:
    """Degrees Celsius to Fahrenheit, so that anyone can check the answers."""
    import onnx.parser

    text = """
        <ir_version: 8, opset_import: ["" : 13]>
        thermometer (float[N, 1] celsius) => (float[N, 1] fahrenheit)
        <float[1, 1] slope = {1.8}, float[1] offset = {32}>
        { fahrenheit = Gemm(celsius, slope, offset) }
    """
    onnx.save(onnx.parser.parse_model(text), path)


@contextmanager
def _server(flags: Sequence[str]) -> Iterator[int]:
    command = python_module("npu_serving.serve", *flags)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            yield _echo_until_ready(server)
        finally:
            server.terminate()
            server.communicate()


def _echo_until_ready(server: "subprocess.Popen[str]") -> int:
    port = 0
    for line in server.stderr or ():
        print(f"  {line}", end="", flush=True)
        if listening := re.search(r"INFO listening on \S+:(\d+)", line):
            port = int(listening[1])
        elif line.endswith("INFO ready\n"):
            return port
    raise bad_setup("the demo's server did not start; its log is above")


def _ask_every_way(port: int) -> None:
    import numpy as np

    from npu_serving.client import Client, HttpClient, to_arrays

    over_json, over_grpc = HttpClient(), HttpClient()
    over_json.set_http_proto(False)
    over_grpc.set_use_grpc_client(True)
    clients: dict[str, Any] = {"brpc": Client(), "HTTP": over_json, "gRPC": over_grpc}
    for (protocol, client), celsius in zip(clients.items(), _CELSIUS, strict=True):
        with client:
            client.connect([f"127.0.0.1:{port}"])
            reply = client.predict({"celsius": np.array([celsius], np.float32)}, ["fahrenheit"])
        answer = (reply if protocol == "brpc" else to_arrays(reply))["fahrenheit"].item()
        print(f"{protocol}: {celsius:3.0f} Celsius is {answer:5.1f} Fahrenheit")
        if abs(answer - (celsius * 1.8 + 32)) > 0.25:
            message = "that answer is wrong; please run `npu-serving selftest` and report it"
            raise ServingError(Cause.DEVICE, message)


def _where_it_ran(port: int) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/status")
    [model] = json.load(connection.getresponse())["models"]
    connection.close()
    where = f"They ran on {', '.join(model['devices'])} ({model['backend']}, {model['precision']})."
    return where + (f" It fell back. {model['fallback']}" if model["fallback"] else "")
