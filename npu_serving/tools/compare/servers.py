"""Uses a running server as one side, over KServe's HTTP or any of Paddle Serving's protocols."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, urlsplit

import numpy as np

from npu_serving.client import Client, HttpClient, to_arrays
from npu_serving.core.datatypes import dtype_named, from_raw
from npu_serving.core.errors import Cause, ServingError, bad_setup, one_line
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import Tensors, lod_key
from npu_serving.tools.bench.kserve import JSON_LENGTH, binary_body
from npu_serving.tools.compare.sides import Side

_TIMEOUT_SECONDS = 200
_FORMS = (
    "http://HOST:PORT/v2/models/NAME, or for Paddle Serving brpc://, grpc:// or http://HOST:PORT"
)


def open_server(url: str, signature: Signature, stack: ExitStack) -> Side:
    address = _split(url)
    if address.path.startswith("/v2/"):
        return KServeSide(url, signature)
    if address.scheme not in ("brpc", "grpc", "http", "https") or address.path.strip("/"):
        raise bad_setup(f"cannot use {url}; give {_FORMS}")
    return _PaddleServingSide(address, signature, stack)


def _split(url: str) -> SplitResult:
    try:
        address = urlsplit(url)
        if address.hostname and (address.port or address.scheme.startswith("http")):
            return address
    except ValueError:
        pass
    raise bad_setup(f"{url} is no address; give {_FORMS}")


class KServeSide:
    precision = None

    def __init__(self, url: str, like: Signature | None = None) -> None:
        self.label, self._address = url, _split(url)
        if not (self._address.scheme in ("http", "https") and "/v2/models/" in self._address.path):
            raise bad_setup(
                f"cannot read a model's tensors from {url}; give {_FORMS.partition(',')[0]}"
            )
        try:
            described = json.loads(self._ask("GET", "")[0])
            own = Signature(*(tuple(map(_spec, described[side])) for side in ("inputs", "outputs")))
        except (ValueError, KeyError, TypeError):
            raise bad_setup(f"{url} did not answer with a model's metadata") from None
        self.signature = like or own
        known = {spec.name for spec in (*own.inputs, *own.outputs)}
        self._called = {
            spec.name: spec.name if spec.name in known else spec.public_name
            for spec in (*self.signature.inputs, *self.signature.outputs)
        }
        self._called |= {lod_key(name): lod_key(each) for name, each in self._called.items()}

    def run(self, inputs: Tensors) -> Tensors:
        request = binary_body({self._called[name]: values for name, values in inputs.items()})
        body, length = self._ask("POST", "/infer", *request)
        names, outputs = {called: name for name, called in self._called.items()}, {}
        for each in json.loads(body[:length])["outputs"]:
            spec, start = _spec(each), length
            if "data" in each:
                values = np.array(each["data"], spec.dtype).reshape(each["shape"])
            else:
                length += each["parameters"]["binary_data_size"]
                values = from_raw(spec.name, spec.dtype, tuple(each["shape"]), body[start:length])
            outputs[names.get(spec.name, spec.name)] = values
        return outputs

    def _ask(
        self, method: str, tail: str, body: bytes | None = None, head: int = 0
    ) -> tuple[bytes, int]:
        """The reply, and the length of its JSON."""
        address = self._address
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        try:
            with closing(kind(address.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                headers = {JSON_LENGTH: str(head)} if head else {}
                connection.request(method, address.path.rstrip("/") + tail, body, headers)
                reply = connection.getresponse()
                data = reply.read()
        except (OSError, HTTPException) as error:
            raise bad_setup(f"cannot reach {self.label}: {one_line(error)}") from None
        if reply.status != 200:
            said = one_line(data.decode(errors="replace"))
            raise ServingError(Cause.ENGINE, f"{self.label} answered {reply.status}: {said}")
        return data, int(reply.getheader(JSON_LENGTH) or len(data))


def _spec(described: dict[str, Any]) -> TensorSpec:
    if (dtype := dtype_named(described["datatype"])) is None:
        raise KeyError(described["datatype"])
    return TensorSpec(described["name"], dtype, tuple(described["shape"]))


class _PaddleServingSide:
    precision = None

    def __init__(self, address: SplitResult, signature: Signature, stack: ExitStack) -> None:
        self.label, self._signature = address.geturl(), signature
        client: Any = Client() if address.scheme == "brpc" else HttpClient()
        self._client = stack.enter_context(client)
        if address.scheme == "grpc":
            client.set_use_grpc_client(True)
        client.set_timeout_ms(_TIMEOUT_SECONDS * 1000)
        scheme = "https://" if address.scheme == "https" else ""
        client.connect([scheme + address.netloc])

    def run(self, inputs: Tensors) -> Tensors:
        """The stock server goes by the graph's names for inputs, and by aliases for outputs."""
        reply = self._client.predict(dict(inputs), batch=True)
        arrays = reply if isinstance(reply, dict) else to_arrays(reply)
        names = {spec.public_name: spec.name for spec in self._signature.outputs}
        return {names.get(name, name): values for name, values in arrays.items()}
