"""One stage, with orjson in place of mosec's slower default."""

from typing import Any

import orjson
from mosec import Server, Worker
from onnx_model import OPTIONS, Model, from_bytes

_RAW = OPTIONS["raw"]


class Inference(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._model = Model()

    def deserialize(self, data: bytes) -> Any:
        return from_bytes(data) if _RAW else orjson.loads(data)

    def forward(self, data: Any) -> Any:
        return (
            self._model.run_rows(data) if OPTIONS["rows"] > 1 else self._model.run_rows([data])[0]
        )

    def serialize(self, data: Any) -> bytes:
        return data.tobytes() if _RAW else orjson.dumps({"y": data})


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        Inference, max_batch_size=OPTIONS["rows"], max_wait_time=OPTIONS["wait_ms"]
    )
    server.run()
