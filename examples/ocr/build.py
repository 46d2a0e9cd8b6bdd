"""Builds ocr_det_model and ocr_rec_model, with their client folders, from PP-OCRv4."""

import argparse
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples import building
from examples.serving_conf import TYPE_NUMBERS, config_class, write_conf
from npu_serving.client import Cause, ServingError

REPOSITORY = "PaddlePaddle/PP-OCRv4_mobile_{}"
KEYS = "ppocr_keys_v1.txt"


def build(kind: str, source: Path | None, keys: Path | None, server: Path, client: Path) -> None:
    source = source or download(REPOSITORY.format(kind))
    convert(source, server, client)
    if kind == "det":
        # With `--model ocr_det_model ocr_rec_model`, a client sends the image as text.
        stored = (client / "serving_client_conf.stream.prototxt").read_bytes()
        config = config_class().FromString(stored)
        del config.feed_var[1:]
        config.feed_var[0].feed_type = TYPE_NUMBERS["object"]
        config.feed_var[0].shape[:] = [1]
        write_conf(config, client, "client")
    elif keys:
        shutil.copyfile(keys, client / KEYS)
    else:
        (client / KEYS).write_text("\n".join(listed_characters(source)), encoding="utf-8")


def convert(source: Path, server: Path, client: Path) -> None:
    """Copies an inference model into Paddle Serving's two folders, which are side by side."""
    command = [sys.executable, "-m", "npu_serving", "convert", str(source), "--to", "serving"]
    command += ["-o", str(server.parent), "--accuracy_guard", "off"]
    command += ["--serving_server", server.name, "--serving_client", client.name]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(1)  # The command has printed its error.


def download(repository: str) -> Path:
    names = ["inference.json", "inference.pdiparams", "inference.yml"]
    return [building.download(repository, name) for name in names].pop().parent


def listed_characters(source: Path) -> list[str]:
    if not (file := source / "inference.yml").exists():
        raise ServingError(Cause.BAD_SETUP, f"{source} lists no characters; pass --keys {KEYS}")
    try:
        # BaseLoader reads every value as text, even a bare = or 1.
        return list(yaml.load(file.read_bytes(), yaml.BaseLoader)["PostProcess"]["character_dict"])
    except (yaml.YAMLError, KeyError, TypeError):
        raise ServingError(
            Cause.BAD_SETUP, f"{file} lists no characters; pass --keys {KEYS}"
        ) from None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    building.add_output(parser)
    for flag in ("--detector", "--recogniser"):
        parser.add_argument(flag, type=Path, metavar="DIR", help="an inference model of your own")
    parser.add_argument("--keys", type=Path, metavar="FILE", help="the recogniser's characters")
    args = parser.parse_args()
    for kind, source in [("det", args.detector), ("rec", args.recogniser)]:
        building.make(f"ocr_{kind}", partial(build, kind, source, args.keys), args.output)
