"""Serves the routes under `/v2`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import orjson

from npu_serving.core.errors import ServingError, invalid, quoted
from npu_serving.core.json_text import pieces_in, read_json_object
from npu_serving.core.long_json import Path
from npu_serving.core.pieces import LONG_BYTES, Bytes, from_base64
from npu_serving.formats.triton.schema import as_document
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.control_plane import (
    NO_CUDA_MEMORY,
    ControlPlane,
    log_settings,
    refuse,
    unsupported,
)
from npu_serving.protocols.kserve.http_inference import Generate, GenerateStream, InferRoute
from npu_serving.protocols.kserve.inference import check_short
from npu_serving.protocols.kserve.json_tensors import member
from npu_serving.protocols.kserve.trace_settings import trace_settings
from npu_serving.transport.call import check_may_manage
from npu_serving.transport.http_call import HttpCall
from npu_serving.transport.routes import Methods, Routes

_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/([a-z_/]+))?")
_CONTROL = re.compile(r"/v2/repository(?:/[^/]+)?/models/(.+)/(load|unload)")
_MEMORY = re.compile(
    r"/v2/(system|cuda)sharedmemory(?:/region/([^/]+))?/(status|register|unregister)"
)
_GENERATIONS = {"generate": Generate, "generate_stream": GenerateStream}
_LONGEST_PATH = 2000


def add_http_service(routes: Routes, plane: ControlPlane) -> None:
    """Adds KServe's HTTP routes to a server's routes."""
    routes.http |= {
        b"/v2": {b"GET": _as_json(lambda call: plane.server_metadata())},
        b"/v2/models/stats": {b"GET": _as_json(lambda call: plane.statistics("", ""))},
        b"/v2/repository/index": {b"POST": partial(_guarded, partial(_index, plane))},
        b"/v2/logging": {
            b"GET": _as_json(lambda call: log_settings(call, {})),
            b"POST": _as_json(lambda call: log_settings(call, _body(call))),
        },
        b"/v2/trace/setting": _trace_settings(plane, ""),
    }
    routes.finders.append(partial(_methods_at, plane))


def _methods_at(plane: ControlPlane, raw: bytes) -> Methods | None:
    if len(raw) >= _LONGEST_PATH:
        return None
    path = raw.decode(errors="replace")
    for pattern, methods in ((_MODEL, _model), (_CONTROL, _control), (_MEMORY, _memory)):
        if match := pattern.fullmatch(path):
            return methods(plane, *map(unquote, match.groups("")))
    return None


def _model(plane: ControlPlane, name: str, version: str, action: str) -> Methods | None:
    if action == "infer":
        return {b"POST": InferRoute(plane, name, version)}
    if exchange := _GENERATIONS.get(action):
        return {b"POST": lambda call: exchange(call).start(plane, name, version)}

    def describe(document: Callable[[ServedModel], object], call: HttpCall) -> None:
        def use(served: ServedModel) -> None:
            call.respond(orjson.dumps(document(served)))

        plane.registry.open(name, version, use, partial(refuse, call))

    def answer_ready(call: HttpCall) -> None:
        is_ready = plane.is_model_ready(name, version)
        body = orjson.dumps({"name": name, "ready": is_ready})
        call.respond(body, status=200 if is_ready else 400)

    actions: dict[str, Methods] = {
        "": {b"GET": partial(describe, lambda served: plane.model_metadata(served, version))},
        "config": {b"GET": partial(describe, lambda served: as_document(served.config))},
        "ready": {b"GET": answer_ready},
        "stats": {b"GET": _as_json(lambda call: plane.statistics(name, version))},
        "trace/setting": _trace_settings(plane, name),
    }
    return actions.get(action)


def _index(plane: ControlPlane, call: HttpCall) -> None:
    only_ready = member(_body(call), "ready", bool)
    plane.when_done(call, plane.index(only_ready), lambda rows: call.respond(orjson.dumps(rows)))


def _control(plane: ControlPlane, name: str, action: str) -> Methods:
    def read(body: Bytes) -> tuple[str, dict[str, Any]]:
        return name, _control_parameters(body)

    return {b"POST": lambda call: plane.control(action, call, read, partial(call.respond, b""))}


def _memory(plane: ControlPlane, kind: str, name: str, action: str) -> Methods:
    regions, is_cuda = plane.regions, kind == "cuda"

    def change(call: HttpCall) -> None:
        check_may_manage(call)
        if action == "register" and is_cuda:
            raise unsupported(NO_CUDA_MEMORY)
        if action == "register":
            given = _body(call)
            regions.register(name, given.get("key"), given.get("offset", 0), given.get("byte_size"))
        elif not is_cuda:
            regions.unregister(name)

    def status(call: HttpCall) -> object:
        return [] if is_cuda else regions.as_seen_by(call).status(name)

    return {b"GET": _as_json(status)} if action == "status" else {b"POST": _as_json(change)}


def _trace_settings(plane: ControlPlane, model: str) -> Methods:
    def document(call: HttpCall, changes: dict[str, Any]) -> object:
        now = trace_settings(plane, call, model, changes)
        return {name: texts if name == "trace_level" else texts[-1] for name, texts in now.items()}

    return {
        b"GET": _as_json(lambda call: document(call, {})),
        b"POST": _as_json(lambda call: document(call, _body(call))),
    }


def _control_parameters(body: Bytes) -> dict[str, Any]:
    document = _document(body, lambda path: len(path) == 2 and path[1].startswith("file:"))
    parameters: dict[str, Any] = member(document, "parameters", dict)
    for key, value in parameters.items():
        if key.startswith("file:"):
            try:
                parameters[key] = from_base64("".join(text.split()) for text in pieces_in(value))
            except (AttributeError, ValueError):
                raise invalid(f"parameter {quoted(key)} is not base64") from None
    return parameters


def _body(call: HttpCall) -> dict[str, Any]:
    check_short(call.body)
    return _document(call.body, lambda path: False)


def _document(body: Bytes, is_file: Callable[[Path], bool]) -> dict[str, Any]:
    return read_json_object(body, is_file) if bytes(body[:LONG_BYTES]).strip() else {}


def _as_json(handle: Callable[[HttpCall], object]) -> Callable[[HttpCall], None]:
    """Makes a handler that responds with what `handle` returns, as JSON."""

    def answer(call: HttpCall) -> None:
        document = handle(call)
        call.respond(b"" if document is None else orjson.dumps(document))

    return partial(_guarded, answer)


def _guarded(handle: Callable[[HttpCall], None], call: HttpCall) -> None:
    try:
        handle(call)
    except ServingError as error:
        refuse(call, error)
