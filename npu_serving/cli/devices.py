"""List the Ascend cards, with their health, memory and load."""

import argparse
import json
import sys
from pathlib import Path

from npu_serving.core.errors import Cause, ServingError, bad_setup
from npu_serving.core.text import read_text
from npu_serving.devices.card import Card
from npu_serving.devices.discovery import NO_ASCEND, Survey, survey
from npu_serving.devices.npu_smi import parse_npu_smi
from npu_serving.tools.table import aligned

_HEADINGS = ("ID", "Card", "Chip", "Name", "Health", "Memory (MB)", "AI Core")
_LARGEST_OUTPUT = 4 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.add_argument(
        "--npu-smi-output",
        "--npu_smi_output",
        type=Path,
        metavar="FILE",
        help="read a saved output of `npu-smi info` in place of this host",
    )


def run(args: argparse.Namespace) -> int:
    host = _saved(args.npu_smi_output) if args.npu_smi_output else survey()
    if not host.cards and host.problem and host.problem != NO_ASCEND:
        raise ServingError(Cause.UNAVAILABLE, host.problem)
    if args.json:
        print(json.dumps([card.as_json() for card in host.cards], indent=2))
    elif host.cards:
        print(*aligned([_HEADINGS, *map(_row, host.cards)]), sep="\n")
    for note in _notes(host):
        print(note, file=sys.stderr if args.json else sys.stdout)
    return 0


def _saved(path: Path) -> Survey:
    if path.is_file() and path.stat().st_size > _LARGEST_OUTPUT:
        raise bad_setup(
            f"{path} is over {_LARGEST_OUTPUT >> 20} MiB; save only the output of `npu-smi info`"
        )
    return Survey(parse_npu_smi(read_text(path), str(path)), {}, None)


def _row(card: Card) -> tuple[str, ...]:
    memory = f"{_shown(card.memory_used_mb)} / {_shown(card.memory_total_mb)}"
    load = None if card.aicore_percent is None else f"{card.aicore_percent}%"
    return tuple(map(_shown, (card.id, card.card, card.chip, card.name, card.health, memory, load)))


def _shown(value: object) -> str:
    return "-" if value is None else str(value)


def _notes(host: Survey) -> list[str]:
    notes = []
    for reason in dict.fromkeys(host.hidden.values()):
        ids = ", ".join(_shown(card.id) for card, why in host.hidden.items() if why == reason)
        notes.append(f"Hidden: {ids}, because {reason}")
    if host.problem:
        notes.append(f"No card can be used: {host.problem}")
    return notes
