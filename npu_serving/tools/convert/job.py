"""Holds what the user asks of a conversion, and the report of what it made."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from npu_serving.compiler.accuracy import Deviation
from npu_serving.core.spec import EngineOptions
from npu_serving.tools.table import aligned


@dataclass(frozen=True)
class ConvertJob:
    """Names the model to convert, where to write it, and the options."""

    model: Path
    output: Path
    options: EngineOptions
    overwrite: bool = False

    @property
    def samples(self) -> Path | None:
        return self.options.accuracy_inputs

    @property
    def is_checked(self) -> bool:
        return self.options.accuracy_guard != "off"


@dataclass(frozen=True)
class ConversionCheck:
    what: str
    """The two things that were compared, and on what."""
    outputs: Sequence[Deviation]
    objection: str | None = None


@dataclass
class ConversionReport:
    """Says what a conversion made, and how near it is to its source."""

    form: str
    outputs: list[Path]
    precision: str | None = None
    checks: list[ConversionCheck] = field(default_factory=list)
    facts: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        paths = (path for output in self.outputs for path in (output, *output.rglob("*")))
        return sum(path.stat().st_size for path in paths if path.is_file())

    def as_json(self) -> str:
        return json.dumps({**asdict(self), "bytes": self.size}, indent=1, default=str)

    def as_text(self) -> str:
        size = f"{self.size / 1e6:.1f} MB" if self.size >= 1e5 else f"{self.size / 1e3:.1f} kB"
        details = ", ".join(filter(None, [self.form, self.precision, size]))
        lines = [f"Wrote {' and '.join(map(str, self.outputs))} ({details})"]
        lines += [f"  {name}: {_formatted(value)}" for name, value in self.facts.items()]
        for check in self.checks:
            lines += [f"Checked {check.what}:", *_table(check.outputs)]
            lines += [f"  PAST THE TOLERANCE: {check.objection}"] if check.objection else []
        return "\n".join([*lines, *self.notes])


def _formatted(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _table(deviations: Sequence[Deviation]) -> list[str]:
    rows = [["output", "largest error", "relative", "cosine", "top 5"]]
    rows += [[each.name, *each.cells()] for each in deviations]
    return [f"  {line}" for line in aligned(rows)]
