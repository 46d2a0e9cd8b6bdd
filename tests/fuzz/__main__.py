"""Fuzz our parsers with atheris. The exit status is 1 if there is a finding."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.fuzz.targets import NAMES, Target
from tests.support.paths import CACHE, ROOT

_FOLDER = CACHE / "fuzz"
# Each release has wheels for only a few Pythons.
_ATHERIS = {10: "2.3.0", 11: "3.0.0"}.get(sys.version_info.minor, "3.1.0")
_ROW = "{:<12} {:>8} {:>11} {:>7} {:>12} {:>8}  {}"


class Row(NamedTuple):
    target: str
    seconds: str
    runs: str
    edges: str
    lines: str
    peak_mb: str
    finding: str


def install_atheris():
    folder = _FOLDER / f"atheris-{_ATHERIS}-{sys.implementation.cache_tag}"
    if not (folder / "atheris").is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.run([*pip, "--target", folder, f"atheris=={_ATHERIS}"]).returncode:
            sys.exit(f"cannot install atheris {_ATHERIS}; where it has no wheel, it needs clang")
    return folder


def fuzz(atheris, seconds, name):
    folder = _FOLDER / name
    folder.mkdir(exist_ok=True)
    env = {**os.environ, "PYTHONPATH": f"{atheris}:{ROOT}", "OPENBLAS_NUM_THREADS": "1"}

    def run(module, output, *flags):
        with (folder / output).open("w") as file:
            command = [sys.executable, "-m", f"tests.fuzz.{module}", name, folder, *flags]
            ended = subprocess.run(command, cwd=folder, env=env, stdout=file, stderr=file)
        return ended.returncode, (folder / output).read_text(errors="replace")

    print(f"fuzzing {name} for {seconds} s; its log is {folder / 'log'}", flush=True)
    status, log = run("child", "log", f"-max_total_time={seconds}", "-print_final_stats=1")
    finding = reach = ""
    if status:
        finding = _last(r"Test unit written to (\S+)", log) or f"exit status {status}"
        print(*log.splitlines()[-40:], sep="\n")
    else:
        reach = run("reach", "missed-lines")[1]
    return Row(
        name,
        _last(r"Done \d+ runs in (\d+)", log),
        _last(r"number_of_executed_units: (\d+)", log),
        _last(r" cov: (\d+)", log),
        _last(r"\n(\d+ of \d+)\n", reach),
        _last(r"peak_rss_mb: +(\d+)", log),
        finding,
    )


def _last(pattern, text):
    return ["", *re.findall(pattern, text)][-1]


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default: 600)")
    parser.add_argument("--jobs", type=int, default=1, help="targets at once (default: 1)")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one finding again")
    args = parser.parse_args()
    if min(args.seconds, args.jobs) < 1:
        parser.error("--seconds and --jobs must be 1 or more")
    if args.replay:
        if (name := args.replay.absolute().parent.name) not in NAMES:
            parser.error(f"a finding lies in its target's folder, under {_FOLDER}")
        Target(name).check(args.replay.read_bytes())
        print("it is no longer a finding")
        return 0
    with ThreadPoolExecutor(args.jobs) as pool:
        rows = list(pool.map(partial(fuzz, install_atheris(), args.seconds), args.targets))
    print(_ROW.format("target", "seconds", "runs", "edges", "lines", "peak MB", "finding"))
    for row in rows:
        print(_ROW.format(*row[:-1], row.finding or "none"))
    return int(any(row.finding for row in rows))


if __name__ == "__main__":
    sys.exit(main())
