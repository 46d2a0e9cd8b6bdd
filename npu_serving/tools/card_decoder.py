"""Compiles a decoder ahead, just as the server would, so that the server finds it cached."""

from pathlib import Path

from npu_serving.cann.toolkit import Toolkit
from npu_serving.core.device import Device
from npu_serving.core.spec import EngineOptions
from npu_serving.deployment.plan import Placement
from npu_serving.generation.checkpoint.files import fetch
from npu_serving.generation.checkpoint.weights import Checkpoint
from npu_serving.generation.graph.compiling import built_for_card
from npu_serving.generation.loader import DecoderLoader
from npu_serving.generation.options import LanguageOptions, LanguagePlan


class CardDecoder:
    """Works out a decoder's layout for a card, and compiles it."""

    def __init__(
        self, name: str, folder: Path, language: LanguageOptions, options: EngineOptions
    ) -> None:
        self._plan = LanguagePlan(name, folder, language, options, Placement(use_npu=True))
        self.layout = DecoderLoader(self._plan)._layout("npu")

    def compile(self, chip: str, toolkit: Toolkit) -> Path:
        """Gives its entry in the cache."""
        plan, card = self._plan, Device("npu", chip=chip)
        checkpoint = Checkpoint(plan.path, [fetch(each) for each in plan.language.lora.values()])
        return built_for_card(plan.name, checkpoint, self.layout, plan.options, card, toolkit)
