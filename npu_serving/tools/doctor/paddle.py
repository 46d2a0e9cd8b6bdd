"""The check of Paddle. It never fails the host, since other kinds of model run without it."""

from npu_serving.compiler import paddle_install
from npu_serving.compiler.converters import NO_PLUGINS
from npu_serving.core.errors import ServingError
from npu_serving.devices.causes import own_words
from npu_serving.devices.probe import ask
from npu_serving.tools.doctor.check import DoctorCheck

_PROBE, _PROBE_SECONDS = "npu_serving.tools.doctor.paddle_probe", 120


def check_paddle() -> DoctorCheck:
    if not paddle_install.has_paddle():
        detail = "it is not installed, so no new Paddle model can be served"
        return DoctorCheck("Paddle", "warn", detail, paddle_install.INSTALL_ADVICE)
    if len(paddle_install.paddle_builds()) > 1:
        detail = "paddlepaddle and paddlepaddle-gpu have overwritten each other's files"
        return DoctorCheck("Paddle", "warn", detail, paddle_install.gpu_build_advice())
    try:
        version = ask(
            "its import", _PROBE, timeout=_PROBE_SECONDS, env=NO_PLUGINS, explain=own_words
        )
    except ServingError as error:
        detail, _, fix = error.message.partition("; ")
        return DoctorCheck("Paddle", "warn", detail, fix or "install Paddle again")
    return DoctorCheck("Paddle", "ok", version)
