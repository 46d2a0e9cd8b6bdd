"""Reads the table that `npu-smi info` prints.

Each driver lays it out differently, so values are found by the labels above them: a chip has as
many rows as the header has, and each cell holds a value for each label in the header's cell.
"""

import logging
import re
from collections.abc import Iterator

from npu_serving.core.errors import one_line, unavailable
from npu_serving.devices.card import Card
from npu_serving.devices.probe import explain_ascend, known_cause

log = logging.getLogger(__name__)

_Row = list[str]
_Fields = dict[str, str]

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BORDER = re.compile(r"[-=]{4}")
_UNIT = re.compile(r" ?\([^()]{0,12}\)")
_TWO_WORD_LABEL = re.compile(r"\b(npu|chip|device|phy|bus|logic|ai) (id|util|core)\b")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_HEALTH_WORDS = {"ok", "warning", "alarm", "critical"}
_LONGEST_LINE = 1000


def parse_npu_smi(output: str, source: str = "npu-smi") -> list[Card]:
    """The chips in printed order. Text around the table is ignored."""
    lines = _COLOUR.sub("", output).splitlines()
    rows = [row for line in _with_closing_bars(lines) if (row := _cells(line))]
    header, body = _split_at_header(rows)
    cards = [_card(fields, source) for fields in _records(header, body, source)]
    if cards:
        return cards
    no_table = f"it has no table of `npu-smi info` ({explain_ascend(output)})"
    cause = known_cause(output) or ("its table is empty or cut off" if header else no_table)
    raise unavailable(f"{source} lists no card: {cause}")


def _with_closing_bars(lines: list[str]) -> Iterator[str]:
    """Restores a row's last bar where the table goes on. In the last line, its loss is a cut."""
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        is_inside = line.lstrip().startswith("|") and following.lstrip().startswith(("|", "+"))
        yield f"{line}|" if is_inside and not line.rstrip().endswith("|") else line


def _cells(line: str) -> _Row:
    line = line.rstrip()
    if len(line) > _LONGEST_LINE or not line.endswith("|") or _BORDER.search(line):
        return []
    return [" ".join(cell.split()) for cell in line.split("|")[1:-1]]


def _labels(cell: str) -> list[str]:
    words = _TWO_WORD_LABEL.sub(r"\1\2", _UNIT.sub(" ", cell.lower()))
    return words.replace("-", "").replace("_", "").split()


def _is_header(row: _Row) -> bool:
    return not any(cell[:1].isdigit() for cell in row) and any(
        label in {"health", "busid", "aicore", "memoryusage", "hbmusage", "process"}
        for label in _labels(" ".join(row))
    )


def _split_at_header(rows: list[_Row]) -> tuple[list[_Row], list[_Row]]:
    """The header's rows, and the rows from there to the next table, which lists processes."""
    header: list[_Row] = []
    body: list[_Row] = []
    for row in rows:
        if not header:
            header = [row] if {"name", "health"} <= set(_labels(" ".join(row))) else []
        elif not _is_header(row):
            # A row with no digit is a remark, or the dots that stand for rows left out.
            body += [row] if re.search(r"\d", "".join(row)) or _says_na(row) else []
        elif body or "process" in _labels(" ".join(row)):
            break
        else:
            header.append(row)
    return header, body


def _says_na(row: _Row) -> bool:
    return any(word in {"NA", "N/A", "-"} for cell in row for word in cell.split())


def _records(header: list[_Row], body: list[_Row], source: str) -> Iterator[_Fields]:
    body = [row for row in body if len(row) > 1 or row[0][:1].isdigit()]
    for start in range(0, len(body), len(header) or 1):
        rows = body[start : start + len(header)]
        if len(rows) < len(header):
            log.warning("%s is cut off in the middle of a card, which is left out", source)
            return
        fields: _Fields = {}
        for labels, values in zip(header, rows, strict=True):
            if len(labels) != len(values):
                labels, values = [" ".join(labels)], [" ".join(values)]
            for label_cell, value_cell in zip(labels, values, strict=True):
                fields |= _match(_labels(label_cell), value_cell)
        yield fields


def _match(labels: list[str], cell: str) -> _Fields:
    values = cell.replace(" /", "/").replace("/ ", "/").split()
    if labels[-1:] == ["name"] and len(values) > len(labels):
        values[len(labels) - 1 :] = [" ".join(values[len(labels) - 1 :])]
    if len(values) == len(labels):
        return dict(zip(labels, values, strict=True))
    # Some value is blank. The `used/total` pairs and the plain values may each still line up.
    fields: _Fields = {}
    for paired in (True, False):
        some_labels = [label for label in labels if label.endswith("usage") == paired]
        some_values = [value for value in values if ("/" in value) == paired]
        if len(some_labels) == len(some_values):
            fields.update(zip(some_labels, some_values, strict=True))
    return fields


def _card(fields: _Fields, source: str) -> Card:
    card = _number(fields, "npu", "npuid")
    health, bus = fields.get("health", ""), fields.get("busid", "").lower()
    # Health and Bus-Id share a column, so a lost row puts one in the other's place.
    is_shifted = re.search(r"\d", health) or bus in _HEALTH_WORDS
    if card is None or "name" not in fields or is_shifted:
        row = one_line(" ".join(fields.values()), 80)
        raise unavailable(f"{source} has a row that does not fit its header: {row!r}")
    used, total = _memory(fields)
    return Card(
        id=_number(fields, "phyid"),
        card=card,
        chip=_number(fields, "chip", "chipid") or 0,
        name=fields["name"],
        health=health or None,
        memory_used_mb=used,
        memory_total_mb=total,
        aicore_percent=_number(fields, "aicore", "npuutil"),
        logical_id=_number(fields, "device", "deviceid", "logicid"),
        pci_address=bus if _PCI_ADDRESS.fullmatch(bus) else None,
    )


def _memory(fields: _Fields) -> tuple[int | None, int | None]:
    """Models live in HBM where the chip has it."""
    for label in ("hbmusage", "memoryusage", "ddrusage"):
        used, _, total = fields.get(label, "").partition("/")
        if _whole(total):
            return _whole(used), _whole(total)
    return None, None


def _number(fields: _Fields, *labels: str) -> int | None:
    return next((_whole(fields[label]) for label in labels if label in fields), None)


def _whole(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]+)(\.[0-9]*)?%?", text)
    return int(match[1]) if match else None
