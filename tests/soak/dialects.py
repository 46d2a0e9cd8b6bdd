"""Questions as each protocol's bytes, and its replies as arrays."""

import json

import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest

from tests.soak.questions import Refusal
from tests.support.server import INFERENCE, from_json
from tests.support.wire import Response, encoded

_HEAD_LENGTH = "Inference-Header-Content-Length"


class PaddleJson:
    @staticmethod
    def request(question):
        """The path, headers and body."""
        return INFERENCE, {}, json.dumps({"tensor": [_paddle_tensor(question)]}).encode()

    @staticmethod
    def answer(headers, body):
        [y] = from_json(json.loads(body)).values()
        return y


class PaddleProto:
    @staticmethod
    def request(question):
        return INFERENCE, {"Content-Type": "application/proto"}, encoded(_paddle_tensor(question))

    @staticmethod
    def answer(headers, body):
        [y] = Response.FromString(body).outputs[0].tensor
        return np.reshape(y.float_data, y.shape)


class KserveJson:
    @staticmethod
    def request(question):
        return _infer(question), {}, _kserve_head(question, {"data": question.tensor[2].tolist()})

    @staticmethod
    def answer(headers, body):
        [y] = json.loads(body)["outputs"]
        return np.reshape(y["data"], y["shape"])


class KserveBinary:
    @staticmethod
    def request(question):
        raw = question.tensor[2].tobytes()
        size = {"parameters": {"binary_data_size": len(raw)}}
        head = _kserve_head(question, size, parameters={"binary_data_output": True})
        return _infer(question), {_HEAD_LENGTH: len(head)}, head + raw

    @staticmethod
    def answer(headers, body):
        length = int(headers[_HEAD_LENGTH])
        [y] = json.loads(body[:length])["outputs"]
        return np.frombuffer(body[length:], np.float32).reshape(y["shape"])


class KserveProto:
    @staticmethod
    def body(question):
        name, shape, values = question.tensor
        return ModelInferRequest(
            model_name=question.model,
            id=str(question.serial),
            inputs=[{"name": name, "datatype": "FP32", "shape": shape}],
            raw_input_contents=[values.tobytes()],
        ).SerializeToString()

    @staticmethod
    def answer(response):
        [y], [raw] = response.outputs, response.raw_output_contents
        return np.frombuffer(raw, np.float32).reshape(y.shape)


class OpenAi:
    """Prompts for an even number of tokens are streamed."""

    @staticmethod
    def request(prompt):
        document = {
            "model": prompt.model,
            "prompt": " ".join(prompt.words),
            "max_tokens": prompt.count,
            "temperature": 0,
            "ignore_eos": True,
            "stream": prompt.count % 2 == 0,
        }
        return "/v1/completions", {}, json.dumps(document).encode()

    @staticmethod
    def answer(headers, body):
        is_streamed = "event-stream" in headers["Content-Type"]
        texts = [each.strip() for each in body.split(b"data: ")[1:]] if is_streamed else [body]
        events = [json.loads(text) for text in texts if text != b"[DONE]"]
        if error := events[-1].get("error"):
            return Refusal("an event", error["message"])
        return "".join(event["choices"][0]["text"] for event in events)


def _paddle_tensor(question):
    name, shape, values = question.tensor
    return {"alias_name": name, "elem_type": 1, "shape": shape, "float_data": values.tolist()}


def _infer(question):
    return f"/v2/models/{question.model}/infer"


def _kserve_head(question, content, **more):
    name, shape, _ = question.tensor
    tensor = {"name": name, "datatype": "FP32", "shape": shape, **content}
    return json.dumps({"inputs": [tensor], **more}).encode()
