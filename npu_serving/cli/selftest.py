"""Compile and run small built-in models on each card, and compare with the CPU."""

import argparse
import json
import sys
from pathlib import Path

from npu_serving.core.errors import bad_setup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--npu_ids",
        "--npu-ids",
        metavar="IDS",
        help="the N of each /dev/davinciN, as in 4,6 or 4-7 (default: every card)",
    )
    parser.add_argument("--json", action="store_true", help="print the report in place of a table")
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("selftest-report.json"),
        metavar="FILE",
        help="where to write the report (default: %(default)s)",
    )
    parser.add_argument(
        "--cache_dir",
        "--cache-dir",
        type=Path,
        metavar="FOLDER",
        help="keep the compiled models here, or take them from here on a host with no atc",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long one card may take, compiling apart (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    from npu_serving.cann.toolkit import find_toolkit
    from npu_serving.devices.discovery import survey
    from npu_serving.devices.placement import choose_from, parse_npu_ids
    from npu_serving.tools.selftest import report
    from npu_serving.tools.selftest.report import SelftestFindings
    from npu_serving.tools.selftest.trials import try_cards

    wanted = None if args.npu_ids is None else parse_npu_ids(args.npu_ids)
    host, toolkit = survey(), find_toolkit()
    if host.problem or toolkit is None:
        findings = SelftestFindings(problem=host.problem or "no CANN toolkit was found")
    else:
        # A server would leave out a card whose health is Critical; a test must not.
        every_card = [card.runtime_id or 0 for card in host.cards]
        devices = choose_from(host, None if wanted == "all" else wanted, every_card)
        cards = [*host.cards, *host.hidden]
        findings = try_cards(devices, cards, toolkit, args.cache_dir, args.timeout)
    text = json.dumps(report.as_json(findings, toolkit, host.cards), indent=2)
    print(text if args.json else report.as_text(findings))
    try:
        args.report.write_text(text + "\n")
    except OSError as error:
        message = f"cannot write {args.report}: {error.strerror}; give --report another place"
        raise bad_setup(message) from None
    note = f"The report is in {args.report}; attach it if you report a bug."
    print(note, file=sys.stderr if args.json else sys.stdout)
    return 0 if findings.passed else 1


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError("it must be a number of seconds above 0")
    return seconds
