"""Chooses the devices for a model, and the number of instances on each."""

from npu_serving.core.device import CPU, Device
from npu_serving.core.errors import bad_setup
from npu_serving.deployment.plan import Placement


def spread(kind: str, placement: Placement) -> dict[Device, int]:
    if placement.shares and kind == ("npu" if placement.use_npu else "gpu"):
        return _shared_out(kind, placement)
    # With two instances on a card, one copies while the other computes.
    instances = placement.instances or (2 if kind == "npu" else 1)
    return dict.fromkeys(_chosen(kind, placement), instances)


def _chosen(kind: str, placement: Placement) -> list[Device]:
    if kind == "npu":
        from npu_serving.devices.placement import choose_cards

        return choose_cards(placement.npu_ids, placement.runtime_ids)
    if kind == "gpu":
        from npu_serving.devices.cuda import choose_gpus

        return choose_gpus(() if placement.use_npu else placement.runtime_ids)
    return [CPU]


def _shared_out(kind: str, placement: Placement) -> dict[Device, int]:
    """A config counts the devices that the flags name from 0, or else goes by the runtime."""
    if placement.npu_ids not in (None, "all") or placement.runtime_ids:
        numbered = dict(enumerate(_chosen(kind, placement)))
    else:
        numbered = {device.runtime_id: device for device in _every(kind)}
    counts: dict[Device, int] = {}
    for number, instances in placement.shares:
        if number is not None and number not in numbered:
            existing = ", ".join(f"{each} ({device})" for each, device in numbered.items())
            raise bad_setup(f"the config names device {number}, but those here are {existing}")
        for device in numbered.values() if number is None else [numbered[number]]:
            counts[device] = counts.get(device, 0) + instances
    return counts


def _every(kind: str) -> list[Device]:
    from npu_serving.devices.cuda import every_gpu
    from npu_serving.devices.placement import choose_cards

    return choose_cards("all") if kind == "npu" else every_gpu()
