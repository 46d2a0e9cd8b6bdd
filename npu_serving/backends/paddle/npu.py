"""Checks that Paddle's NPU plugin can serve a card, and finds the environment that it needs."""

import os
import re

from npu_serving.cann.toolkit import find_toolkit
from npu_serving.compiler.converters import error_line
from npu_serving.core.children import Finished, python_module, run_child
from npu_serving.core.device import Device
from npu_serving.core.errors import ServingError, one_line, unsupported
from npu_serving.devices.probe import known_cause

_PROBE_SECONDS = 180.0
_TLS_FAULT = "static TLS block"


def check_chip(device: Device) -> None:
    if not device.chip.lower().removeprefix("ascend").startswith("910"):
        chip = device.chip or "of unknown kind"
        raise _plugin_error(f"runs only on an Ascend 910, and {device} is {chip}")


def proven_environment(device: Device) -> dict[str, str]:
    """The variables under which the plugin was seen to start and to know this card."""
    toolkit = find_toolkit()
    environment = {
        **(toolkit.environment() if toolkit else {}),
        # Left on, the plugin compiles its operators anew for each input shape.
        "FLAGS_npu_jit_compile": os.environ.get("FLAGS_npu_jit_compile", "0"),  # noqa: SIM112
    }
    probe = _probe(environment)
    if probe.status != 0 and _TLS_FAULT in probe.stdout + probe.stderr:
        # On ARM, OpenMP finds no thread-local space unless it is loaded before all else.
        environment["LD_PRELOAD"] = f"libgomp.so.1 {os.environ.get('LD_PRELOAD', '')}".strip()
        probe = _probe(environment)
    _check_sees(device, probe)
    return environment


def _probe(environment: dict[str, str]) -> Finished:
    """In a child, since Paddle aborts when a plugin is missing or broken."""
    command = python_module("npu_serving.backends.paddle.npu_probe")
    return run_child(command, timeout=_PROBE_SECONDS, env=environment)


def _check_sees(device: Device, probe: Finished) -> None:
    if not (answer := re.search(r"^npu cards: (\d+)$", probe.stdout, re.MULTILINE)):
        output = probe.stdout + probe.stderr
        why = known_cause(output) or one_line(error_line(output))
        raise _plugin_error(f"{probe.ending} as it started: {why}")
    if not (cards := int(answer[1])):
        raise _plugin_error(
            "is not installed, or finds no card; install the paddle-custom-npu that matches "
            "your paddlepaddle, or name its folder in CUSTOM_DEVICE_ROOT"
        )
    if device.runtime_id >= cards:
        raise _plugin_error(f"sees {cards} card(s), and {device} is not among them")


def _plugin_error(why: str) -> ServingError:
    return unsupported(f"Paddle's NPU plugin {why}")
