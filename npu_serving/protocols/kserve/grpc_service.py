"""Serves the methods of `inference.GRPCInferenceService`, and gRPC's own health check."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from npu_serving.core.errors import ServingError
from npu_serving.core.offload import has_jobs, offload
from npu_serving.core.pieces import Bytes, as_bytes
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.control_plane import (
    NO_CUDA_MEMORY,
    ControlPlane,
    Document,
    log_settings,
    refuse,
    unsupported,
)
from npu_serving.protocols.kserve.grpc_inference import ModelInferRoute, Streamed, receive
from npu_serving.protocols.kserve.inference import check_short
from npu_serving.protocols.kserve.messages import SERVICE, message, parse, values_of
from npu_serving.protocols.kserve.shared_memory import Regions
from npu_serving.protocols.kserve.trace_settings import trace_settings
from npu_serving.scheduling.ordering import InOrder
from npu_serving.transport.call import check_may_manage
from npu_serving.transport.connection import RpcCall
from npu_serving.transport.routes import Routes

if TYPE_CHECKING:
    from npu_serving.transport.grpc_calls import GrpcStream

_SERVING, _NOT_SERVING = 1, 2
_SETTING_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}
_Handler = Callable[[RpcCall], None]


def add_grpc_service(routes: Routes, plane: ControlPlane) -> None:
    """Adds KServe's gRPC methods to a server's routes."""

    def ready(request: Any) -> Document:
        return {"ready": plane.is_ready()}

    def model_ready(request: Any) -> Document:
        return {"ready": plane.is_model_ready(request.name, request.version)}

    def health(request: Any) -> Document:
        return {"status": _SERVING if plane.is_ready() else _NOT_SERVING}

    def statistics(request: Any) -> Document:
        return plane.statistics(request.name, request.version)

    metadata = plane.server_metadata()
    handlers: dict[str, _Handler] = {
        "ServerLive": _query("Empty", "ServerLiveResponse", lambda _: {"live": True}),
        "ServerReady": _query("Empty", "ReadyResponse", ready),
        "ServerMetadata": _query("Empty", "ServerMetadataResponse", lambda _: metadata),
        "ModelReady": _query("Named", "ReadyResponse", model_ready),
        "ModelMetadata": _takes("Named", partial(_metadata, plane)),
        "ModelConfig": _takes("Named", partial(_config, plane)),
        "ModelStatistics": _query("Named", "ModelStatisticsResponse", statistics),
        "RepositoryIndex": _takes("RepositoryIndexRequest", partial(_index, plane)),
        "SystemSharedMemoryStatus": _takes("Named", partial(_regions, plane.regions)),
        "SystemSharedMemoryRegister": _takes("SystemRegion", partial(_register, plane.regions)),
        "SystemSharedMemoryUnregister": _takes("Named", partial(_unregister, plane.regions)),
        "CudaSharedMemoryStatus": _query("Empty", "Empty", lambda _: {}),
        "CudaSharedMemoryRegister": _refuses(NO_CUDA_MEMORY),
        "CudaSharedMemoryUnregister": _query("Empty", "Empty", lambda _: {}),
        "TraceSetting": _takes("TraceSettings", partial(_trace_settings, plane)),
        "LogSettings": _takes("LogSettings", _log_settings),
        "RepositoryModelLoad": partial(_control, plane, "load"),
        "RepositoryModelUnload": partial(_control, plane, "unload"),
        "ModelInfer": ModelInferRoute(plane),
    }
    routes.rpc |= {f"/{SERVICE}/{name}": handler for name, handler in handlers.items()}
    routes.rpc["/grpc.health.v1.Health/Check"] = _query("Empty", "HealthResponse", health)
    routes.streams[f"/{SERVICE}/ModelStreamInfer"] = partial(_open_stream, plane)


def _open_stream(plane: ControlPlane, stream: "GrpcStream") -> Callable[[Bytes], None]:
    order = InOrder()

    def start(request: Any, is_slow: bool) -> None:
        exchange = Streamed(stream, request, is_slow, order)
        exchange.start(plane, request.model_name, request.model_version)

    def take(body: Bytes) -> None:
        if has_jobs(stream):  # Messages reach their models in order.
            offload(stream, None, lambda _: receive(stream, body, start), partial(refuse, stream))
        else:
            receive(stream, body, start)

    return take


def _metadata(plane: ControlPlane, call: RpcCall, request: Any) -> None:
    def use(served: ServedModel) -> None:
        _reply(call, "ModelMetadataResponse", plane.model_metadata(served, request.version))

    plane.registry.open(request.name, request.version, use, partial(refuse, call))


def _config(plane: ControlPlane, call: RpcCall, request: Any) -> None:
    def use(served: ServedModel) -> None:
        _reply(call, "ModelConfigResponse", {"config": served.config.SerializeToString()})

    plane.registry.open(request.name, request.version, use, partial(refuse, call))


def _index(plane: ControlPlane, call: RpcCall, request: Any) -> None:
    def answer(rows: list[Document]) -> None:
        _reply(call, "RepositoryIndexResponse", {"models": rows})

    plane.when_done(call, plane.index(request.ready), answer)


def _regions(regions: Regions, call: RpcCall, request: Any) -> None:
    by_name = {each["name"]: each for each in regions.as_seen_by(call).status(request.name)}
    _reply(call, "SystemSharedMemoryStatusResponse", {"regions": by_name})


def _register(regions: Regions, call: RpcCall, request: Any) -> None:
    check_may_manage(call)
    regions.register(request.name, request.key, request.offset, request.byte_size)
    call.reply(b"")


def _unregister(regions: Regions, call: RpcCall, request: Any) -> None:
    check_may_manage(call)
    regions.unregister(request.name)
    call.reply(b"")


def _control(plane: ControlPlane, action: str, call: RpcCall) -> None:
    plane.control(action, call, _control_request, partial(call.reply, b""))


def _control_request(body: Bytes) -> tuple[str, dict[str, Any]]:
    given = values_of((request := parse("ControlRequest", body)).parameters)
    files = {name: as_bytes(value) for name, value in given.items() if type(value) is memoryview}
    return request.model_name, given | files


def _log_settings(call: RpcCall, request: Any) -> None:
    now = log_settings(call, values_of(request.settings))
    settings = {name: {_SETTING_FIELDS[type(value)]: value} for name, value in now.items()}
    _reply(call, "LogSettings", {"settings": settings})


def _trace_settings(plane: ControlPlane, call: RpcCall, request: Any) -> None:
    changes = {name: list(each.value) for name, each in request.settings.items()}
    now = trace_settings(plane, call, request.model_name, changes)
    _reply(call, "TraceSettings", {"settings": {name: {"value": now[name]} for name in now}})


def _takes(kind: str, method: Callable[[RpcCall, Any], None]) -> _Handler:
    """Makes a handler that parses a short request of that kind, and passes it to `method`."""

    def handle(call: RpcCall) -> None:
        try:
            check_short(call.body)
            request, call.body = parse(kind, call.body), b""
            method(call, request)
        except ServingError as error:
            refuse(call, error)

    return handle


def _query(takes: str, gives: str, document: Callable[[Any], Document]) -> _Handler:
    """Makes a handler that replies at once, with a message that has the document's fields."""
    return _takes(takes, lambda call, request: _reply(call, gives, document(request)))


def _refuses(why: str) -> _Handler:
    return _takes("Empty", lambda call, request: refuse(call, unsupported(why)))


def _reply(call: RpcCall, kind: str, document: Document) -> None:
    call.reply(message(kind)(**document).SerializeToString())
