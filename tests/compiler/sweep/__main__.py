"""Runs each case of cases.txt as a model of its own, and prints those that do not agree.

    python -m tests.compiler.sweep pdmodel|pir [PATTERN] [--converter_alone]

It takes some minutes. The status is 1 if a case converts and then gives another answer.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from npu_serving.compiler import converters
from npu_serving.compiler.paddle_predictor import import_paddle
from npu_serving.core.errors import one_line
from tests.compiler.sweep import judging, programs
from tests.support.engines import use_pir_converter


def outcome_of(case, corrects):
    """In a process of its own, since Paddle and the converter may abort."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if not (child := os.fork()):
            log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            try:
                for outcome in judging.stages([case], folder, corrects):
                    (folder / "outcome").write_text(outcome)
            except BaseException as error:
                print("ERROR", one_line(error, 200), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        outcome, log = ((folder / each).read_text(errors="replace") for each in ("outcome", "log"))
    return (
        outcome
        if outcome.startswith(("same", "WRONG"))
        else f"{outcome}: {converters.error_line(log)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=["pdmodel", "pir"])
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--converter_alone", action="store_true", help="correct nothing")
    args = parser.parse_args()
    os.environ.update(FLAGS_enable_pir_api=str(int(args.form == "pir")))
    use_pir_converter()
    import_paddle().disable_signal_handler()
    counts = Counter()
    for case in filter(re.compile(args.pattern).search, programs.cases(args.form)):
        outcome = outcome_of(case, not args.converter_alone)
        counts[outcome.partition(":")[0]] += 1
        if outcome != "same":
            print(case, "=>", outcome, flush=True)
    print(dict(counts))
    return bool(counts["WRONG"] or counts["FAILS"])


if __name__ == "__main__":
    sys.exit(main())
