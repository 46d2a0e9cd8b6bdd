"""Builds the `docker run` line that serves a model on chosen cards of this host."""

import logging
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npu_serving.core.errors import bad_setup
from npu_serving.devices import cuda
from npu_serving.devices.placement import choose_from
from npu_serving.tools.doctor.driver import Wanted
from npu_serving.tools.doctor.host import CONTROL_NODES, DRIVER, DRIVER_EXTRAS, NPU_SMI, HostFacts

log = logging.getLogger(__name__)

_PORT = "9292"
# A plain 910B is of the first generation; 910B1 and on are Atlas A2.
_TAGS = {
    r"910B\d.*": "910b",
    r"910(|[AB]|Pro.|Premium.|vir.*)": "910",
    r"310P.*": "310p",
    r"310": "310",
}

_Words = list[str]


def docker_run(host: HostFacts, wanted: Wanted, model: Path | None, image: str | None) -> str:
    """Quoted for a shell, an option a line."""
    if host.has_ascend or wanted:
        ids, names = _cards(host, wanted)
        options = [*_devices(host, ids), *_driver_mounts(host), ["--shm-size", "1g"]]
        flags = ["--use_ascend_cl", "--npu_ids", ",".join(map(str, ids)), "--no_fallback"]
        image = image or image_for(names)
    elif cuda.has_driver():
        options, flags, image = [["--gpus", "all"]], ["--gpu_ids", "0"], image or "npu-serving:gpu"
    else:
        options, flags, image = [], [], image or "npu-serving:cpu"
    mount, inside = _model_mount(model)
    lines = [
        ["docker", "run", "--rm", "-p", f"{_PORT}:{_PORT}"],
        *options,
        ["-v", mount],
        ["-v", "npu-serving-cache:/cache"],
        [image],
        ["npu-serving", "serve", "--model", inside, "--port", _PORT, *flags],
    ]
    return " \\\n  ".join(map(shlex.join, lines))


def image_for(names: Sequence[str]) -> str:
    """By npu-smi's names for the chips."""
    if not names:
        log.warning("no source names the chip, so the image is the 910's; --image sets another")
        return "npu-serving:910"
    tags = {next((t for p, t in _TAGS.items() if re.fullmatch(p, n)), None) for n in names}
    if len(tags) > 1 or None in tags:
        raise bad_setup(
            f"no image of ours is for {' with '.join(dict.fromkeys(names))}; name one with --image"
        )
    return f"npu-serving:{tags.pop()}"


def _cards(host: HostFacts, wanted: Wanted) -> tuple[Sequence[int], list[str]]:
    """Their physical numbers and names. The image brings CANN, so the host needs none."""
    cards = host.survey.cards or list(host.survey.hidden)
    if not cards or any(card.id is None for card in cards):
        if not isinstance(wanted, tuple):
            raise bad_setup("the cards' numbers are not known here; give them, as in --npu_ids 4-7")
        return wanted, [card.name for card in cards if card.name]
    listed = replace(host.survey, cards=cards, problem=None)
    ids = [device.id for device in choose_from(listed, wanted or "all")]
    return ids, [card.name for card in cards if card.name and card.id in ids]


def _devices(host: HostFacts, ids: Sequence[int]) -> list[_Words]:
    # Docker refuses a node that is not there, and boards differ in which they have.
    control = [node.path for node in host.nodes if not node.is_card] or CONTROL_NODES
    paths = [*(f"/dev/davinci{number}" for number in ids), *control]
    gids = {node.gid for node in host.nodes if node.path in paths and not node.is_public}
    groups = [["--group-add", str(gid)] for gid in sorted(gids)]
    return [*(["--device", path] for path in paths), *groups]


def _driver_mounts(host: HostFacts) -> list[_Words]:
    """Only what exists, since Docker makes a folder in place of a missing file."""
    mounts = {DRIVER: host.driver or DRIVER}
    if host.npu_smi or not host.driver:
        mounts[NPU_SMI] = host.npu_smi.path if host.npu_smi else NPU_SMI
    mounts |= {path: path for path in (host.driver_extras if host.nodes else DRIVER_EXTRAS)}
    return [["-v", f"{outside}:{inside}:ro"] for inside, outside in mounts.items()]


def _model_mount(model: Path | None) -> tuple[str, str]:
    if model is None:
        return f"{Path.cwd() / 'models'}:/models:ro", "/models/MODEL"
    model = model.resolve()
    if not model.exists():
        raise bad_setup(f"--model {model} does not exist")
    if ":" in str(model):
        raise bad_setup(f"Docker's -v cannot take the colon in {model}")
    inside = f"/models/{model.name}"
    # An .onnx may keep its weights, and an .om its description, in a file beside it.
    return f"{model}:{inside}:ro" if model.is_dir() else f"{model.parent}:/models:ro", inside
