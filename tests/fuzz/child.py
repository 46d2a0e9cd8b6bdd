"""One target under atheris: `python -m tests.fuzz.child NAME FOLDER [libFuzzer's flags]`."""

import logging
import resource
import sys
from pathlib import Path
from random import Random

import atheris

from tests.fuzz.targets import Target

# An allocation that is never touched would escape libFuzzer's watch on resident memory.
_ADDRESS_SPACE = 3 << 30
_LIMITS = ["-max_len=8192", "-len_control=0", "-timeout=10", "-rss_limit_mb=1024"]


def main(name, folder, *flags):
    logging.disable(logging.WARNING)
    with atheris.instrument_imports(include=["npu_serving"], enable_loader_override=False):
        target = Target(name)
    corpus, words = Path(folder, "corpus"), Path(folder, "words")
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    spelt = ("".join(f"\\x{byte:02x}" for byte in word[:64]) for word in target.words if word)
    words.write_text("".join(f'"{word}"\n' for word in spelt))

    def mutate(data, longest, seed):
        changed = target.mutate(data, Random(seed), lambda data: atheris.Mutate(data, longest))
        return changed[:longest]

    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    arguments = [name, *_LIMITS, f"-dict={words}", f"-artifact_prefix={folder}/", *flags]
    atheris.Setup([*arguments, str(corpus)], target.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
