"""Build the wheel from a clean copy of the source, so that no stale build folder gets into it."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def build_wheel(out: Path, gpu: bool = False, pure: bool = False) -> Path:
    """A pure wheel suits any processor, and has no quick path for gRPC."""
    with tempfile.TemporaryDirectory() as scratch:
        source, built = Path(scratch, "source"), Path(scratch, "built")
        compiled = shutil.ignore_patterns("*.so")
        shutil.copytree(ROOT / "npu_serving", source / "npu_serving", ignore=compiled)
        for name in ("LICENSE", "MANIFEST.in", "README.md", "setup.py"):
            shutil.copy(ROOT / name, source)
        (source / "pyproject.toml").write_text(_project(gpu), "utf-8")
        # Isolation downloads setuptools, which a host with no internet cannot do.
        isolation = ["--no-build-isolation"] if _has_new_setuptools() else []
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        env = os.environ | ({"NPU_SERVING_PURE_PYTHON": "1"} if pure else {})
        build = ["wheel", "--no-deps", *isolation, "-w", built, source]
        subprocess.run([*pip, *build], env=env, check=True)
        out.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(next(built.glob("*.whl")), out))


def _project(gpu: bool) -> str:
    text = (ROOT / "pyproject.toml").read_text("utf-8")
    if gpu:
        text = text.replace('"onnxruntime>=', '"onnxruntime-gpu[cuda,cudnn]>=')
    return text


def _has_new_setuptools() -> bool:
    found = metadata.distributions(name="setuptools")
    return any(int(setuptools.version.split(".")[0]) >= 77 for setuptools in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to leave the wheel in")
    parser.add_argument("--gpu", action="store_true", help="require ONNX Runtime's CUDA build")
    args = parser.parse_args()
    try:
        print(build_wheel(args.out, args.gpu))
    except subprocess.CalledProcessError:
        sys.exit(f"no wheel was built: {sys.executable} needs pip, and an index or setuptools>=77")


if __name__ == "__main__":
    main()
