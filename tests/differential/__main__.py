"""Compare our server with the real Triton. The exit status is 1 if a difference is not listed."""

import argparse
import sys

import pytest

from tests.differential.driver import compare
from tests.differential.families import NAMES, family_named


def main():
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    parser.add_argument("--cases", type=int, default=2000, help="in all (default: 2000)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="these families")
    parser.add_argument("--show", type=int, default=10, help="differences a family (default: 10)")
    args = parser.parse_args()
    if args.cases < len(args.only):
        parser.error("--cases must be at least the number of families")
    status = 0
    for index, name in enumerate(args.only):
        share = len(range(index, args.cases, len(args.only)))
        try:
            report = compare(family_named(name), share, args.seed)
        except pytest.skip.Exception as absent:
            sys.exit(str(absent))
        counts = f"{report.equal} equal, {report.listed.total()} listed"
        print(f"{name}: {counts}, {len(report.unlisted)} unlisted", flush=True)
        for reason, count in report.listed.most_common():
            print(f"{count:6}  {reason}")
        for difference in report.unlisted[: args.show]:
            print(difference)
        status |= bool(report.unlisted)
    return status


if __name__ == "__main__":
    sys.exit(main())
