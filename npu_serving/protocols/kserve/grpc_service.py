"""Serves the methods of `inference.GRPCInferenceService`, and gRPC's own health check."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from npu_serving.core.errors import ServingError
from npu_serving.core.logs import change_log_settings
from npu_serving.core.offload import has_jobs, offload
from npu_serving.core.pieces import LONG_BYTES, Bytes, as_bytes
from npu_serving.models.served_model import ServedModel
from npu_serving.protocols.kserve.control_plane import (
    NO_CUDA_MEMORY,
    NO_TRACES,
    ControlPlane,
    Document,
    unsupported,
)
from npu_serving.protocols.kserve.grpc_inference import ModelInferRoute, Streamed, receive
from npu_serving.protocols.kserve.inference import check_short
from npu_serving.protocols.kserve.messages import SERVICE, message, parse, values_of
from npu_serving.scheduling.ordering import InOrder
from npu_serving.transport.call import check_may_manage
from npu_serving.transport.connection import RpcCall, for_caller
from npu_serving.transport.routes import Routes
from npu_serving.transport.statuses import TRITON_STATUS_OF, counted

if TYPE_CHECKING:
    from npu_serving.transport.grpc_calls import GrpcStream

_SERVING, _NOT_SERVING = 1, 2
_SETTING_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}
_Method = Callable[[RpcCall, Any], None]


class GrpcService:
    """Adds KServe's gRPC methods to a server's routes."""

    def __init__(self, control_plane: ControlPlane) -> None:
        self._control_plane = control_plane

    def add_to(self, routes: Routes) -> None:
        for name, (takes, method) in self._methods().items():
            routes.rpc[f"/{SERVICE}/{name}"] = partial(_handle, takes, method)
        for name, act in (
            ("Load", self._control_plane.load),
            ("Unload", self._control_plane.unload),
        ):
            routes.rpc[f"/{SERVICE}/RepositoryModel{name}"] = partial(self._control, act)
        routes.rpc[f"/{SERVICE}/ModelInfer"] = ModelInferRoute(self._control_plane)
        routes.streams[f"/{SERVICE}/ModelStreamInfer"] = self._open_stream
        routes.rpc["/grpc.health.v1.Health/Check"] = partial(_handle, "Empty", self._health)

    def _methods(self) -> dict[str, tuple[str, _Method]]:
        control_plane = self._control_plane

        def tell(reply: str, document: Callable[[Any], Document]) -> _Method:
            return lambda call, request: _reply(call, reply, document(request))

        return {
            "ServerLive": ("Empty", tell("ServerLiveResponse", lambda _: {"live": True})),
            "ServerReady": (
                "Empty",
                tell("ReadyResponse", lambda _: {"ready": control_plane.is_ready()}),
            ),
            "ServerMetadata": (
                "Empty",
                tell("ServerMetadataResponse", lambda _: control_plane.server_metadata()),
            ),
            "ModelReady": ("Named", tell("ReadyResponse", self._model_ready)),
            "ModelMetadata": ("Named", self._metadata),
            "ModelConfig": ("Named", self._config),
            "ModelStatistics": ("Named", tell("ModelStatisticsResponse", self._statistics)),
            "RepositoryIndex": ("RepositoryIndexRequest", self._index),
            "SystemSharedMemoryStatus": ("Named", self._regions),
            "SystemSharedMemoryRegister": ("SystemSharedMemoryRegisterRequest", self._register),
            "SystemSharedMemoryUnregister": ("Named", self._unregister),
            "CudaSharedMemoryStatus": ("Empty", tell("Empty", lambda _: {})),
            "CudaSharedMemoryRegister": ("Empty", partial(_refuse, NO_CUDA_MEMORY)),
            "CudaSharedMemoryUnregister": ("Empty", tell("Empty", lambda _: {})),
            "TraceSetting": ("Empty", partial(_refuse, NO_TRACES)),
            "LogSettings": ("LogSettings", _log_settings),
        }

    def _open_stream(self, stream: "GrpcStream") -> Callable[[Bytes], None]:
        order = InOrder()

        def start(request: Any, is_slow: bool) -> None:
            Streamed(stream, request, is_slow, order).start(
                self._control_plane, request.model_name, request.model_version
            )

        def take(body: Bytes) -> None:
            if has_jobs(stream):  # Messages reach their models in order.
                offload(
                    stream, None, lambda _: receive(stream, body, start), partial(_fail, stream)
                )
            else:
                receive(stream, body, start)

        return take

    def _health(self, call: RpcCall, request: Any) -> None:
        _reply(
            call,
            "HealthResponse",
            {"status": _SERVING if self._control_plane.is_ready() else _NOT_SERVING},
        )

    def _model_ready(self, request: Any) -> Document:
        return {"ready": self._control_plane.is_model_ready(request.name, request.version)}

    def _metadata(self, call: RpcCall, request: Any) -> None:
        def use(served: ServedModel) -> None:
            _reply(
                call,
                "ModelMetadataResponse",
                self._control_plane.model_metadata(served, request.version),
            )

        self._control_plane.registry.open(request.name, request.version, use, partial(_fail, call))

    def _config(self, call: RpcCall, request: Any) -> None:
        def use(served: ServedModel) -> None:
            _reply(call, "ModelConfigResponse", {"config": served.config.SerializeToString()})

        self._control_plane.registry.open(request.name, request.version, use, partial(_fail, call))

    def _statistics(self, request: Any) -> Document:
        return self._control_plane.statistics(request.name, request.version)

    def _index(self, call: RpcCall, request: Any) -> None:
        async def answer() -> None:
            rows = await self._control_plane.index(request.ready)
            _reply(call, "RepositoryIndexResponse", {"models": rows})

        self._control_plane.when_done(answer(), lambda: None, partial(_fail, call))

    def _control(self, act: Callable[..., Any], call: RpcCall) -> None:
        def start(named: tuple[str, dict[str, Any]]) -> None:
            self._control_plane.when_done(
                act(*named), partial(call.reply, b""), partial(_fail, call)
            )

        try:
            check_may_manage(call)
            body, call.body = call.body, b""
            if len(body) <= LONG_BYTES:
                start(_control_request(body))
            else:
                offload(call, partial(_control_request, body), start, partial(_fail, call))
        except ServingError as error:
            _fail(call, error)

    def _regions(self, call: RpcCall, request: Any) -> None:
        listed = self._control_plane.regions.as_seen_by(call).status(request.name)
        regions = {each["name"]: each for each in listed}
        _reply(call, "SystemSharedMemoryStatusResponse", {"regions": regions})

    def _register(self, call: RpcCall, request: Any) -> None:
        check_may_manage(call)
        self._control_plane.regions.register(
            request.name, request.key, request.offset, request.byte_size
        )
        call.reply(b"")

    def _unregister(self, call: RpcCall, request: Any) -> None:
        check_may_manage(call)
        self._control_plane.regions.unregister(request.name)
        call.reply(b"")


def _control_request(body: Bytes) -> tuple[str, dict[str, Any]]:
    given = values_of((request := parse("ControlRequest", body)).parameters)
    files = {name: as_bytes(value) for name, value in given.items() if type(value) is memoryview}
    return request.model_name, given | files


def _log_settings(call: RpcCall, request: Any) -> None:
    if changes := values_of(request.settings):
        check_may_manage(call)
    now = change_log_settings(changes)
    settings = {name: {_SETTING_FIELDS[type(value)]: value} for name, value in now.items()}
    _reply(call, "LogSettings", {"settings": settings})


def _refuse(why: str, call: RpcCall, request: Any) -> None:
    raise unsupported(why)


def _handle(takes: str, method: _Method, call: RpcCall) -> None:
    try:
        check_short(call.body)
        request, call.body = parse(takes, call.body), b""
        method(call, request)
    except ServingError as error:
        _fail(call, error)


def _reply(call: RpcCall, kind: str, document: Document) -> None:
    call.reply(message(kind)(**document).SerializeToString())


def _fail(call: RpcCall, error: Exception) -> None:
    call.fail(counted(for_caller(error)), TRITON_STATUS_OF)
