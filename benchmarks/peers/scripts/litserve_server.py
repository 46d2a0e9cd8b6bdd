"""One worker behind one API server, joined by LitServe's quicker queue."""

from typing import Annotated, Any

import litserve
from fastapi import Body, Response
from onnx_model import OPTIONS, Model, from_bytes


class JsonApi(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self._model = Model()

    def predict(self, x: Any) -> Any:
        return self._model.run_rows(x) if OPTIONS["rows"] > 1 else self._model.run_rows([x])[0]

    def encode_response(self, output: Any):  # LitServe would check replies against a return type.
        return {"y": output}


class RawApi(JsonApi):
    def decode_request(self, request: Annotated[bytes, Body()]) -> Any:
        return from_bytes(request)

    def encode_response(self, output: Any):
        return Response(output.tobytes())


if __name__ == "__main__":
    api = (RawApi if OPTIONS["raw"] else JsonApi)(OPTIONS["rows"], OPTIONS["wait_ms"] / 1000)
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True, timeout=False)
    server.run(
        "127.0.0.1",
        OPTIONS["port"],
        log_level="error",
        generate_client_file=False,
        access_log=False,
    )
