"""Serves the routes under `/v2`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import orjson

from npu_serving.core.errors import ServingError, invalid, quoted
from npu_serving.core.json_text import pieces_in
from npu_serving.core.logs import change_log_settings
from npu_serving.core.long_json import Path
from npu_serving.core.offload import offload
from npu_serving.core.pieces import LONG_BYTES, Bytes, from_base64
from npu_serving.formats.triton.schema import as_document
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.control_plane import (
    NO_CUDA_MEMORY,
    NO_TRACES,
    ControlPlane,
    unsupported,
)
from npu_serving.protocols.kserve.http_inference import Generate, GenerateStream, InferRoute
from npu_serving.protocols.kserve.inference import check_short
from npu_serving.protocols.kserve.json_tensors import member, read_object
from npu_serving.transport.call import check_may_manage
from npu_serving.transport.connection import for_caller
from npu_serving.transport.http_call import HttpCall
from npu_serving.transport.routes import Methods, Routes
from npu_serving.transport.statuses import TRITON_STATUS_OF, counted

_MODEL = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/([a-z_/]+))?")
_CONTROL = re.compile(r"/v2/repository(?:/[^/]+)?/models/(.+)/(load|unload)")
_MEMORY = re.compile(
    r"/v2/(system|cuda)sharedmemory(?:/region/([^/]+))?/(status|register|unregister)"
)
_GENERATIONS = {"generate": Generate, "generate_stream": GenerateStream}
_LONGEST_PATH = 2000


class HttpService:
    """Adds KServe's HTTP routes to a server's routes."""

    def __init__(self, control_plane: ControlPlane) -> None:
        self._control_plane = control_plane

    def add_to(self, routes: Routes) -> None:
        control_plane = self._control_plane
        routes.http |= {
            b"/v2": _get(control_plane.server_metadata),
            b"/v2/models/stats": _get(partial(control_plane.statistics, "", "")),
            b"/v2/repository/index": {b"POST": partial(_guarded, self._index)},
            b"/v2/logging": _get(partial(change_log_settings, {})) | _post(_set_logging),
            b"/v2/trace/setting": _refuse(NO_TRACES),
        }
        routes.finders.append(
            lambda path: self._methods_at(path) if len(path) < _LONGEST_PATH else None
        )

    def _methods_at(self, raw: bytes) -> Methods | None:
        path = raw.decode(errors="replace")
        for pattern, methods in (
            (_MODEL, self._model),
            (_CONTROL, self._control),
            (_MEMORY, self._memory),
        ):
            if match := pattern.fullmatch(path):
                return methods(*map(unquote, match.groups("")))
        return None

    def _model(self, name: str, version: str, action: str) -> Methods | None:
        control_plane = self._control_plane
        if action == "infer":
            return {b"POST": InferRoute(control_plane, name, version)}
        if exchange := _GENERATIONS.get(action):
            return {b"POST": lambda call: exchange(call).start(control_plane, name, version)}
        describe = partial(self._describe, name, version)
        actions: dict[str, Methods] = {
            "": {
                b"GET": partial(
                    describe, lambda served: control_plane.model_metadata(served, version)
                )
            },
            "config": {b"GET": partial(describe, lambda served: as_document(served.config))},
            "ready": {b"GET": partial(self._model_ready, name, version)},
            "stats": _get(partial(control_plane.statistics, name, version)),
            "trace/setting": _refuse(NO_TRACES),
        }
        return actions.get(action)

    def _describe(
        self, name: str, version: str, document: Callable[[ServedModel], object], call: HttpCall
    ) -> None:
        def use(served: ServedModel) -> None:
            call.respond(orjson.dumps(document(served)))

        self._control_plane.registry.open(name, version, use, partial(_fail, call))

    def _model_ready(self, name: str, version: str, call: HttpCall) -> None:
        is_ready = self._control_plane.is_model_ready(name, version)
        call.respond(
            orjson.dumps({"name": name, "ready": is_ready}), status=200 if is_ready else 400
        )

    def _index(self, call: HttpCall) -> None:
        control_plane, only_ready = self._control_plane, member(_body(call), "ready", bool)

        async def answer() -> None:
            call.respond(orjson.dumps(await control_plane.index(only_ready)))

        control_plane.when_done(answer(), lambda: None, partial(_fail, call))

    def _control(self, name: str, action: str) -> Methods:
        def start(call: HttpCall) -> None:
            check_may_manage(call)
            body, call.body = call.body, b""
            if len(body) <= LONG_BYTES:
                act(call, _control_parameters(body))
            else:
                read = partial(_control_parameters, body)
                offload(call, read, partial(act, call), partial(_fail, call))

        def act(call: HttpCall, parameters: dict[str, Any]) -> None:
            work = (self._control_plane.load if action == "load" else self._control_plane.unload)(
                name, parameters
            )
            self._control_plane.when_done(work, partial(call.respond, b""), partial(_fail, call))

        return {b"POST": partial(_guarded, start)}

    def _memory(self, kind: str, name: str, action: str) -> Methods:
        regions, is_cuda = self._control_plane.regions, kind == "cuda"

        def change(call: HttpCall) -> None:
            check_may_manage(call)
            if action == "register" and is_cuda:
                raise unsupported(NO_CUDA_MEMORY)
            if action == "register":
                given = _body(call)
                regions.register(
                    name, given.get("key"), given.get("offset", 0), given.get("byte_size")
                )
            elif not is_cuda:
                regions.unregister(name)

        def tell(call: HttpCall) -> object:
            return [] if is_cuda else regions.as_seen_by(call).status(name)

        return {b"GET": _post(tell)[b"POST"]} if action == "status" else _post(change)


def _set_logging(call: HttpCall) -> object:
    if changes := _body(call):
        check_may_manage(call)
    return change_log_settings(changes)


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
    return read_object(body, is_file) if bytes(body[:LONG_BYTES]).strip() else {}


def _get(document: Callable[[], object]) -> Methods:
    return {b"GET": _post(lambda call: document())[b"POST"]}


def _post(handle: Callable[[HttpCall], object]) -> Methods:
    def answer(call: HttpCall) -> None:
        document = handle(call)
        call.respond(b"" if document is None else orjson.dumps(document))

    return {b"POST": partial(_guarded, answer)}


def _refuse(why: str) -> Methods:
    return dict.fromkeys([b"GET", b"POST"], lambda call: _fail(call, unsupported(why)))


def _guarded(handle: Callable[[HttpCall], None], call: HttpCall) -> None:
    try:
        handle(call)
    except ServingError as error:
        _fail(call, error)


def _fail(call: HttpCall, error: Exception) -> None:
    call.fail(counted(for_caller(error)), TRITON_STATUS_OF)
