"""Passes the flags of `npu-serving run` to the script's pipeline and its models."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from npu_serving.pipeline.plan import ModelRef
from npu_serving.settings.config_file import parse_settings
from npu_serving.settings.flags import Settings
from npu_serving.settings.resolve import apply_settings

log = logging.getLogger(__name__)

_OWN_KERNELS = "the CPU engines choose their own kernels"
IGNORED_KEYS = {
    "workdir": "no configuration files are generated",
    "use_calib": "int8 is not calibrated on live requests",
    "use_mkldnn": _OWN_KERNELS,
    "mkldnn_cache_capacity": _OWN_KERNELS,
    "mkldnn_op_list": _OWN_KERNELS,
    "mkldnn_bf16_op_list": _OWN_KERNELS,
    "channel_size": "worker_num bounds the requests between ops",
    "channel_recv_frist_arrive": "ops always take requests as they arrive",
    "grpc_gateway_port": "there is no gateway; see http_port",
}


@dataclass
class Launch:
    flags: dict[str, Any] = field(default_factory=dict)
    """Those of `serve`. They win over the script's own settings."""
    early_models: list[ModelRef] = field(default_factory=list)
    """Those that the script asked for before it started to serve."""


CURRENT = Launch()


def model_settings(
    own: Mapping[str, Any], source: str, defaults: Mapping[str, Any] | None = None
) -> Settings:
    """`own` is spelt as in a `--config` file; `defaults` has been read already."""
    given = {**(defaults or {}), **parse_settings(own, source), **CURRENT.flags}
    given.pop("trace_file", None)
    given["model"] = [path.absolute() for path in given["model"]]
    if given.get("npu_ids"):
        given.pop("gpu_ids", None)
    return apply_settings(given)


def warn_of_ignored(source: str, given: Mapping[str, Any]) -> None:
    reasons = [
        f"{key} ({IGNORED_KEYS.get(key.rpartition('.')[2], 'it is not used')})"
        for key, value in given.items()
        if value
    ]
    if reasons:
        log.warning("%s: these settings have no effect here: %s", source, "; ".join(reasons))
