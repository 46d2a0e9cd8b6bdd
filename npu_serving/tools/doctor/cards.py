"""The check that sums up the others: can a model go on a card?"""

from collections import Counter
from typing import Literal

from npu_serving.core.errors import Cause, ServingError
from npu_serving.devices.placement import choose_from
from npu_serving.tools.doctor.check import DoctorCheck
from npu_serving.tools.doctor.driver import SEE_DOCKER_RUN
from npu_serving.tools.doctor.host import HostFacts

Wanted = tuple[int, ...] | Literal["all", "auto"] | None

_ASK_HEALTH = "`npu-smi info -t health -i CARD` gives the fault"


def check_cards(host: HostFacts, wanted: Wanted = None) -> DoctorCheck:
    try:
        choose_from(host.survey, wanted or "all")
    except ServingError as error:
        return DoctorCheck("cards", "fail", error.message, _fix(host, error))
    cards = host.survey.cards
    ids = ", ".join("?" if card.id is None else str(card.id) for card in cards)
    kinds = Counter(card.soc_version or card.name or "unnamed" for card in cards)
    detail = f"{', '.join(f'{count} x {kind}' for kind, count in kinds.items())}: {ids}"
    if reasons := dict.fromkeys(host.survey.hidden.values()):
        detail += f"; {len(host.survey.hidden)} more hidden, because {'; '.join(reasons)}"
    if unwell := [card for card in cards if (card.health or "OK").upper() != "OK"]:
        health = ", ".join(f"{card.health} on card {card.card}" for card in unwell)
        return DoctorCheck("cards", "warn", f"{detail}; health is {health}", _ASK_HEALTH)
    return DoctorCheck("cards", "ok", detail)


def _fix(host: HostFacts, error: ServingError) -> str:
    if error.cause is Cause.BAD_SETUP:
        return "name a card that `npu-serving devices` lists, or give the container its --device"
    if host.works:
        return _ASK_HEALTH
    if host.survey.hidden and not host.survey.cards:
        return "correct or unset ASCEND_RT_VISIBLE_DEVICES"
    if "another container" in error.message:
        return f"find the holder with `docker ps` and stop it; if there is none, {SEE_DOCKER_RUN}"
    return f"mend the checks above; {SEE_DOCKER_RUN}"
