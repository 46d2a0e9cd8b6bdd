"""The state folder: cards, faults and counters, shared by every process of an emulated host.

The structures mirror src/machine.h.
"""

import fcntl
import json
import math
import mmap
import os
import struct
import time
from contextlib import contextmanager
from ctypes import Structure, c_char, c_double, c_int64, sizeof
from pathlib import Path

from .chips import MOST_CHIPS, parse_cards

MB = 1 << 20
HEALTH = ("OK", "Warning", "Alarm", "Critical")
STAGES = ("execute", "open", "load", "malloc", "copy", "all", "join", "reduce")
ALWAYS = -1
STATE_VARIABLE = "ASCEND_EMULATOR_STATE"
RUN_VARIABLE = "ASCEND_EMULATOR_RUN"

_MOST_TENANTS = 1024
_FLOCK = struct.Struct("hhqqi4x")


def _integers(names):
    return [(name, c_int64) for name in names.split()]


class Chip(Structure):
    _fields_ = (
        ("name", c_char * 32),
        ("soc", c_char * 32),
        *_integers("physical card chip chips_a_card has_hbm total_bytes idle_bytes"),
        *_integers("foreign_bytes health occupied fault_code fault_stage faults hangs slow_ns"),
        *_integers("executions rows loads busy_ns free_at_ns recent_busy_ns recent_at_ns"),
        *_integers("uploaded_bytes downloaded_bytes all_reduces"),
    )


class Tenant(Structure):
    _fields_ = _integers("pid chip bytes")


class Board(Structure):
    _fields_ = (
        *_integers("size chip_count holds hold_batch_ns hold_row_ns dcmi_hangs smi_hangs poisoned"),
        ("poison", c_double),
        ("chips", Chip * MOST_CHIPS),
        ("tenants", Tenant * _MOST_TENANTS),
    )


class Machine:
    def __init__(self, folder):
        self.folder = Path(folder)
        with (self.folder / "board").open("r+b") as file:
            self.board = Board.from_buffer(mmap.mmap(file.fileno(), sizeof(Board)))
        self.chips = self.board.chips[: self.board.chip_count]

    @classmethod
    def create(cls, folder, cards, memory_mb=None):
        """A new host, or the one already in `folder` if it has the same cards."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        board = _new_board(cards, memory_mb)
        with locked(folder / "lock"):
            if not (folder / "board").exists():
                (folder / "tenants").touch()
                (folder / "board").write_bytes(bytes(board))
        machine = cls(folder)
        if _hardware(machine.board, memory_mb) != _hardware(board, memory_mb):
            raise ValueError(f"{folder} holds a host with other cards; use a new folder")
        return machine

    def chip(self, physical):
        for chip in self.chips:
            if chip.physical == physical:
                return chip
        raise KeyError(f"the emulated host has no /dev/davinci{physical}")

    def tenants(self, chip=None):
        """The processes that hold a card. Each keeps a lock, which its death releases."""
        with (self.folder / "tenants").open("rb") as locks:
            return [
                tenant
                for slot, tenant in enumerate(self.board.tenants)
                if tenant.pid and (chip is None or tenant.chip == chip.physical)
                if _is_locked(locks, slot)
            ]

    def used_bytes(self, chip):
        return chip.idle_bytes + chip.foreign_bytes + sum(t.bytes for t in self.tenants(chip))

    def load_percent(self, chip):
        idle_seconds = max(time.monotonic_ns() - chip.recent_at_ns, 0) / 1e9
        return min(round(chip.recent_busy_ns * math.exp(-idle_seconds) / 1e7), 100)

    def atc_faults(self):
        path = self.folder / "atc.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def set_atc_faults(self, faults):
        draft = self.folder / f"atc.json.{os.getpid()}"
        draft.write_text(json.dumps(faults))
        draft.replace(self.folder / "atc.json")

    def append(self, log, line):
        with (self.folder / log).open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")

    def lines(self, log):
        path = self.folder / log
        return path.read_text("utf-8", "replace").splitlines() if path.exists() else []

    def findings(self, run=None):
        """Each misuse and leak, of one run or of all."""
        entries = (line.partition("\t") for line in self.lines("findings"))
        return [text for owner, _, text in entries if run in (None, str(owner))]


@contextmanager
def locked(path):
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _is_locked(file, slot):
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, slot, 1, 0)
    return _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))[0] != fcntl.F_UNLCK


def _new_board(cards, memory_mb):
    kind, numbers = parse_cards(cards)
    board = Board(size=sizeof(Board), chip_count=len(numbers))
    for logical, physical in enumerate(numbers):
        card, place = divmod(physical, kind.chips_a_card)
        board.chips[logical] = Chip(
            name=kind.name.encode(),
            soc=kind.soc.encode(),
            physical=physical,
            card=kind.first_card + card * kind.card_step,
            chip=sum(n // kind.chips_a_card == card for n in numbers[:logical]) if place else 0,
            chips_a_card=kind.chips_a_card,
            has_hbm=kind.has_hbm,
            total_bytes=(memory_mb or kind.memory_mb) * MB,
            idle_bytes=0 if memory_mb else kind.idle_mb * MB,
        )
    return board


def _hardware(board, with_memory):
    chips = board.chips[: board.chip_count]
    return [(chip.soc, chip.physical, with_memory and chip.total_bytes) for chip in chips]
