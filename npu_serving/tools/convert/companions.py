"""The files that go with a Hugging Face model's weights: its configs and its tokenizer."""

import shutil
from pathlib import Path

from npu_serving.generation.checkpoint.files import text_files

_VOCABULARIES = ("vocab.txt", "merges.txt")


def companions_in(source: Path | None) -> list[str]:
    if source is None:
        return []
    paths = [*text_files(source), *(source / name for name in _VOCABULARIES)]
    return [path.relative_to(source).as_posix() for path in paths if path.is_file()]


def copy_companions(source: Path, folder: Path) -> None:
    for name in companions_in(source):
        if not (target := folder / name).exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target)
