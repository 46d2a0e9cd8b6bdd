"""PaddleDetection 2.6's own exports, with random weights, and photographs to show them."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from skimage import data

from examples.serving_conf import Variable, write_confs
from npu_serving.core.spec import EngineOptions
from npu_serving.formats import read_model
from tests.support.stock_env.environment import HERE
from tests.support.stock_env.once import built_once, set_up

NAMES = ("yolov3", "ppyolo", "ppyolo_dcn", "ppyoloe_plus", "picodet")
_SIDE = 320
_SCRIPT, _REQUIREMENTS = HERE / "export_detectors.py", HERE / "detection.txt"


def detector(name):
    """It takes `photographs(model)`, and gives `boxes` [M, 6] and `counts` [N]."""
    recipe = b"".join(path.read_bytes() for path in (_SCRIPT, _REQUIREMENTS, Path(__file__)))
    return built_once(f"real/detectors-{hashlib.sha256(recipe).hexdigest()[:8]}", _export) / name


def photographs(model=None):
    """Three of scikit-image's, as the inputs of that model, or of any."""
    pictures = [data.astronaut(), data.coffee(), data.chelsea()]
    small = np.stack([cv2.resize(each, (_SIDE, _SIDE)) for each in pictures])
    feed = {
        "image": ((small / 255 - 0.45) / 0.225).transpose(0, 3, 1, 2),
        "im_shape": np.full((len(pictures), 2), _SIDE),
        "scale_factor": _SIDE / np.array([each.shape[:2] for each in pictures]),
    }
    names = [each.name for each in _signature(model).inputs] if model else feed
    return {name: np.ascontiguousarray(feed[name], np.float32) for name in names}


def _signature(model):
    return read_model(model, None, EngineOptions()).signature


def _export(folder):
    with tempfile.TemporaryDirectory() as scratch:
        python, pictures = Path(scratch, "venv/bin/python"), Path(scratch, "pictures.npy")
        uv = [sys.executable, "-m", "uv"]
        set_up("make an environment", *uv, "venv", "--python", "<3.12", python.parents[1])
        install = [*uv, "pip", "install", "--python", python]
        set_up("install Paddle 2.6", *install, "-r", _REQUIREMENTS)
        set_up("install PaddleDetection", *install, "--no-deps", "paddledet==2.6.0")
        np.save(pictures, photographs()["image"])
        subprocess.run([python, "-I", _SCRIPT, pictures, folder], check=True)
    for name in NAMES:
        signature = _signature(folder / name)
        feeds = [Variable(each.name, each.name, "float32", each.shape) for each in signature.inputs]
        boxes, counts = (each.name for each in signature.outputs)
        fetches = [
            Variable(boxes, "boxes", "float32", [-1, 6]),
            Variable(counts, "counts", "int32", [-1]),
        ]
        write_confs(folder / name, folder / f"{name}_client", feeds, fetches)
