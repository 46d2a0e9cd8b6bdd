"""Compares many small models with Paddle in one process, since importing Paddle is slow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx

from npu_serving.compiler import converters
from npu_serving.compiler.onnx_session import open_on_cpu
from npu_serving.compiler.paddle_comparison import PaddleComparison
from npu_serving.compiler.paddle_conversion import convert
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model
from tests.support.paths import ROOT


def verdicts_of(folders, cache_dir, corrects):
    """The outcome and the reason for each model. Without `corrects`, many convert wrongly."""
    job = json.dumps([list(map(str, folders)), str(cache_dir), corrects])
    environment = {**os.environ, **converters.CHILD_ENVIRONMENT}
    subprocess.run([sys.executable, "-m", __name__, job], env=environment, cwd=ROOT, check=True)
    return [json.loads(folder.with_suffix(".verdict").read_text()) for folder in folders]


def _verdict(spec, scratch, corrects):
    def converted(spec):
        (folder := scratch / str(len(list(scratch.iterdir())))).mkdir()
        onnx.save(
            convert(spec, converters.extension_for(spec), folder, corrects), folder / "m.onnx"
        )
        return open_on_cpu(folder / "m.onnx")

    return PaddleComparison(spec, converted(spec), converted, scratch).verdict()


if __name__ == "__main__":
    from npu_serving.compiler.paddle_predictor import import_paddle

    import_paddle()
    folders, cache_dir, corrects = json.loads(sys.argv[1])
    for folder in map(Path, folders):
        (scratch := folder.with_suffix(".scratch")).mkdir()
        verdict = _verdict(
            read_model(folder, None, EngineOptions(Path(cache_dir))), scratch, corrects
        )
        folder.with_suffix(".verdict").write_text(json.dumps([verdict.outcome, verdict.reason]))
