"""What the user asks of a conversion."""

from dataclasses import dataclass
from pathlib import Path

from npu_serving.core.spec import EngineOptions


@dataclass(frozen=True)
class ConvertJob:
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

    def protected(self, *files: Path) -> list[Path]:
        """What no result may replace. `files` are the model's own."""
        return [self.model, *files, self.options.cache_dir, *filter(None, [self.samples])]
