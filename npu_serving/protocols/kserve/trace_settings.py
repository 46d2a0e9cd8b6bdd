"""Reads and changes the trace settings of the server or of a model, as Triton's extension does."""

from argparse import ArgumentTypeError
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from npu_serving.core.errors import invalid, quoted, unsupported
from npu_serving.core.values import whole
from npu_serving.protocols.kserve.control_plane import Call, ControlPlane
from npu_serving.tracing.options import LARGEST_NUMBER, OFF, TENSORS, TIMESTAMPS
from npu_serving.tracing.tracer import TRACING, Tracer
from npu_serving.transport.call import check_may_manage

_LOWEST = {"rate": 0, "count": -1}


def trace_settings(
    plane: ControlPlane, call: Call, model: str, changes: Mapping[str, Any]
) -> dict[str, list[str]]:
    """Returns the settings as they then stand. A change is a list of texts, or None to clear."""
    if not (tracer := TRACING.tracer):
        raise unsupported("requests are not traced; start with --trace-config mode=opentelemetry")
    if model and not plane.registry.can_serve(model, ""):
        raise invalid(f"Request for unknown model : {quoted(model)}")
    if changes:
        check_may_manage(call)
        if "trace_file" in changes:
            raise unsupported("trace file location can not be updated through network protocol")
        named = [name for name in ("level", *_LOWEST) if f"trace_{name}" in changes]
        tracer.sampler.change(
            model, {name: _read(name, changes[f"trace_{name}"]) for name in named}
        )
    return _document(tracer, model)


def _read(name: str, given: Any) -> object:
    if given is None or given == []:
        return None
    texts = given if type(given) is list else [given]
    if name == "level":
        if texts != [OFF] and not all(each in (TIMESTAMPS, TENSORS) for each in texts):
            raise invalid(
                f"trace_level is OFF alone, or TIMESTAMPS, TENSORS or both, but got {quoted(given)}"
            )
        return tuple(each for each in (TIMESTAMPS, TENSORS) if each in texts)
    try:
        return whole(_LOWEST[name], LARGEST_NUMBER)(",".join(map(str, texts)))
    except ArgumentTypeError as error:
        raise invalid(f"Unable to parse 'trace_{name}': {error}") from None


def _document(tracer: Tracer, model: str) -> dict[str, list[str]]:
    rule, options = tracer.sampler.rule_of(model), tracer.options
    document = {
        "trace_level": list(rule.level or [OFF]),
        "trace_rate": [str(rule.rate)],
        "trace_count": [str(rule.count)],
        "trace_mode": ["opentelemetry"],
        "url": [_without_secrets(options.url)] if options.url else [],
        "resource": [f"{key}={value}" for key, value in options.resource.items()],
        **{name: [str(value)] for name, value in options.batching.items()},
    }
    return {name: values for name, values in document.items() if values}


def _without_secrets(url: str) -> str:
    """Any caller may read the settings, and a password or a query may be the collector's key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
