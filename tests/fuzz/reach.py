"""The lines of a target's files that its corpus runs: `python -m tests.fuzz.reach NAME FOLDER`.

Only the bodies of functions count. The last line printed is the share, after the lines missed.
"""

import inspect
import logging
import sys
from pathlib import Path
from types import CodeType

import npu_serving
from tests.fuzz.targets import Target

_PRODUCT = Path(npu_serving.__file__).parent


def _lines_in(code):
    is_function = code.co_flags & inspect.CO_NEWLOCALS and not code.co_name.startswith("<")
    lines = {line for _, _, line in code.co_lines() if line and is_function}
    inner = [_lines_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return (lines - {code.co_firstlineno}).union(*inner)


def main(name, folder):
    logging.disable(logging.WARNING)
    target = Target(name)
    files = [file for pattern in target.covers for file in sorted(_PRODUCT.glob(pattern))]
    missed = {str(file): _lines_in(compile(file.read_text(), file, "exec")) for file in files}
    total = sum(map(len, missed.values()))

    def trace(frame, event, argument):
        if (lines := missed.get(frame.f_code.co_filename)) is not None:
            lines.discard(frame.f_lineno)
            return trace
        return None

    for file in Path(folder, "corpus").iterdir():
        sys.settrace(trace)
        target.check(file.read_bytes())
    sys.settrace(None)
    for file, lines in missed.items():
        print(Path(file).relative_to(_PRODUCT), *sorted(lines))
    print(f"{total - sum(map(len, missed.values()))} of {total}")


if __name__ == "__main__":
    main(*sys.argv[1:])
