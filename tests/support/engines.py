"""Reads, converts and runs models without a server."""

import argparse
import functools
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import onnx.parser
import pytest

from npu_serving.backends import onnxruntime
from npu_serving.cli import install_converter
from npu_serving.core.device import CPU
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model
from tests.support.paths import ROOT
from tests.support.stock_env.once import Unavailable, built_once

_SCRATCH = tempfile.TemporaryDirectory(prefix="npu_serving-tests-")
RUN_CACHE = Path(_SCRATCH.name, "cache")
"""Empty at each test run, and shared within it, so that a model converts once."""

_WORKER = """
import pickle, sys
from npu_serving.core.errors import ServingError

def outcome(feed):
    try:
        return instance.run(feed)
    except ServingError as error:
        return error

open_instance, device, feeds = pickle.load(sys.stdin.buffer)
try:
    instance = open_instance(device)
    outcomes = [outcome(feed) for feed in feeds]
    instance.close()
except ServingError as error:
    outcomes = [error]
with open(sys.argv[1], "wb") as file:
    pickle.dump(outcomes, file)
"""


def spec_of(path, cache_dir=RUN_CACHE, **options):
    return read_model(path, None, EngineOptions(cache_dir=cache_dir, **options))


def refusal(cause, call, *arguments):
    """The one line that `call` fails with."""
    with pytest.raises(ServingError) as caught:
        call(*arguments)
    assert caught.value.cause is cause, caught.value
    assert "\n" not in caught.value.message
    return caught.value.message


def on_onnxruntime(path, device=CPU, **options):
    return onnxruntime.build(spec_of(path, **options), device).open(device)


def run_isolated(build, device, *feeds):
    """The outputs or the error for each feed, from a process of its own; or the load's error."""
    with tempfile.NamedTemporaryFile() as outcomes:
        subprocess.run(
            [sys.executable, "-c", _WORKER, outcomes.name],
            input=pickle.dumps((build.open, device, feeds)),
            env={**os.environ, **build.environment},
            cwd=ROOT,
            check=True,
        )
        return pickle.load(outcomes)


def onnx_model(graph, opset=17):
    """A model from ONNX's text form."""
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {graph}')


def save_onnx(path, graph, opset=17, **how):
    onnx.save(onnx_model(graph, opset), path, **how)
    return path


def use_pir_converter():
    """Puts the converter in RUN_CACHE. It is downloaded once, by the command that users run."""
    installed = built_once(f"pir-converter-{sys.implementation.cache_tag}", _install_converter)
    RUN_CACHE.mkdir(exist_ok=True)
    if not (RUN_CACHE / "converter").exists():
        (RUN_CACHE / "converter").symlink_to(installed / "converter")


def _install_converter(folder):
    try:
        install_converter.run(argparse.Namespace(cache_dir=folder))
    except ServingError as error:
        if error.cause is not Cause.UNAVAILABLE:
            raise
        raise Unavailable(error.message) from error


def record_package(folder, name, version):
    """Makes a package count as installed in `folder`."""
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def without_paddle(script, *arguments):
    """What a script prints in an environment that has all of our packages but Paddle."""
    command = [_plain_python(), "-c", script, *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


@functools.cache
def _plain_python():
    home, ours = Path(_SCRATCH.name, "plain"), Path(sysconfig.get_path("purelib"))
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    for entry in ours.iterdir():
        if entry.name != "paddle" and not entry.name.startswith("paddlepaddle"):
            (packages / entry.name).symlink_to(entry)
    return home / "bin/python"
