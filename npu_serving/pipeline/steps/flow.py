"""Checking each step of a recipe against the steps before it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from npu_serving.pipeline.steps.kinds import whole_number


@dataclass(frozen=True)
class Flow:
    """What is known at the start about the value that a step gets."""

    last_step: str = ""
    short_side: int | None = None
    """Of an image."""
    size: int | None = None
    """The number of values that a model gave."""

    def after(self, kind: str, settings: Mapping[str, Any]) -> "Flow":
        """What the next step gets. Raises ValueError if this one does not fit those before it."""
        if self.last_step == "normalize" and kind in ("resize", "crop", "normalize"):
            raise ValueError("it cannot follow normalize, which puts the channels first")
        if self.last_step == kind == "softmax":
            raise ValueError("the scores have been through softmax already")
        if self.last_step == "top_k":
            raise ValueError("it cannot follow top_k, which gives the final result")
        if kind not in ("resize", "crop"):
            return Flow(kind, size=self.size if kind in ("softmax", "unit_length") else None)
        side = min(whole_number(*each) for each in settings.items() if each[0] != "interpolation")
        if kind == "crop" and self.short_side and side > self.short_side:
            raise ValueError(
                f"it cannot crop {side} pixels, since {self.last_step} leaves a short side of "
                f"{self.short_side}; resize to {side} or more"
            )
        return Flow(kind, short_side=side)
