"""Defines `PipelineServer` and `WebService`, with which a script serves its ops."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from npu_serving.core.errors import bad_setup
from npu_serving.core.logs import log_to_stderr
from npu_serving.core.yaml_file import read_mapping
from npu_serving.pipeline import launch
from npu_serving.pipeline.ends import RequestOp, ResponseOp
from npu_serving.pipeline.executor.routes import add_pipeline_service
from npu_serving.pipeline.executor.start import serve_pipeline
from npu_serving.pipeline.model_service import ModelService
from npu_serving.pipeline.op import Op
from npu_serving.pipeline.plan import PipelinePlan
from npu_serving.pipeline.planning import plan_pipeline
from npu_serving.server.server import ServerOptions
from npu_serving.settings.resolve import apply_log_settings, as_settings


class PipelineServer:
    """Serves a graph of ops under a config."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name
        self._response_op: ResponseOp | None = None
        self._prepared: tuple[PipelinePlan, ServerOptions] | None = None

    def set_response_op(self, response_op: ResponseOp) -> None:
        if not isinstance(response_op, ResponseOp) or len(response_op.get_input_ops()) != 1:
            raise bad_setup("set_response_op() takes a ResponseOp with one input op")
        self._response_op = response_op

    def prepare_server(
        self, yml_file: str | Path | None = None, yml_dict: Mapping[str, Any] | None = None
    ) -> None:
        if self._response_op is None:
            raise bad_setup("call set_response_op() before prepare_server()")
        if (yml_file is None) == (yml_dict is None):
            raise bad_setup("a pipeline's config is either yml_file or yml_dict")
        log_to_stderr()
        apply_log_settings(as_settings(launch.CURRENT.flags))
        document = yml_dict or {} if yml_file is None else read_mapping(Path(yml_file))
        source = str(yml_file or "yml_dict")
        self._prepared = plan_pipeline(self._name, self._response_op, document, source)

    def run_server(self) -> None:
        """Returns after SIGTERM or SIGINT, once the accepted requests are answered."""
        if self._prepared is None:
            raise bad_setup("a pipeline needs its config before it can run")
        serve_pipeline(*self._prepared, partial(add_pipeline_service, self._name))


class WebService(ModelService):
    """Serves a graph of ops, or in its older form one model."""

    def __init__(self, name: str = "default_service") -> None:
        super().__init__(name)
        self._server = PipelineServer(name)

    def get_pipeline_response(self, read_op: RequestOp) -> Op | None:
        """Build the ops on `read_op`, and give the last."""
        return None

    def prepare_pipeline_config(
        self, yml_file: str | Path | None = None, yml_dict: Mapping[str, Any] | None = None
    ) -> None:
        last = self.get_pipeline_response(RequestOp())
        if not isinstance(last, Op):
            message = f"expected get_pipeline_response() to return the last Op, but got {last!r}"
            raise bad_setup(message)
        self._server.set_response_op(ResponseOp(last))
        self._server.prepare_server(yml_file, yml_dict)

    def run_service(self) -> None:
        self._server.run_server()
