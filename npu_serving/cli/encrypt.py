"""Encrypt a model, so that only a server with the key can read it."""

import argparse
import shutil
import tempfile
from pathlib import Path

from npu_serving.core import values
from npu_serving.core.errors import bad_setup
from npu_serving.encryption.keys import read_key, write_new_key
from npu_serving.formats.folder import ENCRYPTED_ARCHIVE, is_encrypted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=values.path, help="a model's folder or file, or its folder in a repository"
    )
    parser.add_argument("-o", "--output", type=values.path, required=True, help="a new folder")
    parser.add_argument(
        "--key", type=values.path, required=True, help="the key's file; it is made if it is absent"
    )


def run(args: argparse.Namespace) -> int:
    model, output, key_file = args.model.absolute(), args.output.absolute(), args.key.absolute()
    if not model.exists():
        raise bad_setup(f"the model {model} does not exist")
    if output.exists():
        raise bad_setup(f"{output} exists already; name a new folder")
    for path in (output, key_file):
        if path.resolve().is_relative_to(model.resolve()) or key_file.is_relative_to(output):
            raise bad_setup("the model, the output and the key must not lie inside one another")
    try:
        if not key_file.exists():
            write_new_key(key_file)
            print(f"made the key {key_file}; without it, the model cannot be read again")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".encrypting-", dir=output.parent) as scratch:
            _encrypt(model, Path(scratch, "model"), read_key(key_file))
            Path(scratch, "model").rename(output)
    except OSError as error:
        raise bad_setup(f"cannot encrypt {model}: {error}") from None
    print(f"wrote {output}; serve it with --model_key_file {key_file}")
    return 0


def _encrypt(model: Path, output: Path, key: bytes) -> None:
    """In a repository's model each version is encrypted, and the config and labels stay plain."""
    versions = [each for each in model.glob("*") if each.is_dir() and each.name.isdigit()]
    if not versions:
        _encrypt_one(model, output, key)
        return
    names = [each.name for each in versions]
    shutil.copytree(model, output, ignore=lambda at, _: names if Path(at) == model else [])
    for version in versions:
        _encrypt_one(version, output / version.name, key)
    if plain := [
        str(each.relative_to(output)) for each in _files(output) if each.name != ENCRYPTED_ARCHIVE
    ]:
        print(f"left plain, since they are outside the version folders: {', '.join(plain)}")


def _encrypt_one(source: Path, output: Path, key: bytes) -> None:
    from npu_serving.core.spec import EngineOptions
    from npu_serving.encryption.archive import encrypt_archive
    from npu_serving.formats import read_model

    if is_encrypted(source):
        raise bad_setup(f"{source} is encrypted already")
    output.mkdir()
    if source.is_dir():
        encrypt_archive(source, _files(source), output / ENCRYPTED_ARCHIVE, key)
    else:
        files = read_model(source, None, EngineOptions()).files
        parts = {files.graph, *files.weights, *files.compiled, *source.parent.glob("*.prototxt")}
        encrypt_archive(source.parent, sorted(parts), output / ENCRYPTED_ARCHIVE, key)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
