"""Runs `npu-serving` as a user does."""

import json
import os
import subprocess
import sys

from tests.support.paths import CACHE


def npu_serving(*words, prefix=(), cwd=None):
    done = subprocess.run(
        [*prefix, sys.executable, "-m", "npu_serving", *map(str, words)],
        env={**os.environ, "NPU_SERVING_CACHE": str(CACHE / "served"), "CUDA_VISIBLE_DEVICES": ""},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=540,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def reported(*words, status=0, **options):
    done = npu_serving(*words, "--json", **options)
    assert done.returncode == status and done.stdout, done.stdout + done.stderr
    return json.loads(done.stdout)


def error_of(*words, **options):
    done = npu_serving(*words, **options)
    assert done.returncode, done.stdout
    return done.stderr.splitlines()[-1]
