"""Encodes requests as each protocol's bytes, and decodes its replies as arrays."""

import json
from types import SimpleNamespace

import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest

from npu_serving.protocols.pipeline import messages as pipeline
from tests.soak.request_types import Refusal
from tests.support.server import INFERENCE, from_json
from tests.support.wire import Response, encoded

_HEAD_LENGTH = "Inference-Header-Content-Length"


class PaddleJson:
    @staticmethod
    def encode(request):
        """The path, headers and body."""
        return INFERENCE, {}, json.dumps({"tensor": [_paddle_tensor(request)]}).encode()

    @staticmethod
    def answer(headers, body):
        [y] = from_json(json.loads(body)).values()
        return y


class PaddleProto:
    @staticmethod
    def encode(request):
        return INFERENCE, {"Content-Type": "application/proto"}, encoded(_paddle_tensor(request))

    @staticmethod
    def answer(headers, body):
        [y] = Response.FromString(body).outputs[0].tensor
        return np.reshape(y.float_data, y.shape)


class KserveJson:
    @staticmethod
    def encode(request):
        return _infer(request), {}, _kserve_head(request, {"data": request.tensor[2].tolist()})

    @staticmethod
    def answer(headers, body):
        [y] = json.loads(body)["outputs"]
        return np.reshape(y["data"], y["shape"])


class KserveBinary:
    @staticmethod
    def encode(request):
        raw = request.tensor[2].tobytes()
        size = {"parameters": {"binary_data_size": len(raw)}}
        head = _kserve_head(request, size, parameters={"binary_data_output": True})
        return _infer(request), {_HEAD_LENGTH: len(head)}, head + raw

    @staticmethod
    def answer(headers, body):
        length = int(headers[_HEAD_LENGTH])
        [y] = json.loads(body[:length])["outputs"]
        return np.frombuffer(body[length:], np.float32).reshape(y["shape"])


class KserveProto:
    @staticmethod
    def body(request):
        name, shape, values = request.tensor
        return ModelInferRequest(
            model_name=request.model,
            id=str(request.serial),
            inputs=[{"name": name, "datatype": "FP32", "shape": shape}],
            raw_input_contents=[values.tobytes()],
        ).SerializeToString()

    @staticmethod
    def answer(response):
        [y], [raw] = response.outputs, response.raw_output_contents
        return np.frombuffer(raw, np.float32).reshape(y.shape)


class OpenAi:
    @staticmethod
    def encode(prompt):
        return _generation("/v1/completions", prompt, prompt=" ".join(prompt.words))

    @staticmethod
    def answer(headers, body):
        is_streamed = "event-stream" in headers["Content-Type"]
        texts = [each.strip() for each in body.split(b"data: ")[1:]] if is_streamed else [body]
        events = [json.loads(text) for text in texts if text != b"[DONE]"]
        if error := events[-1].get("error"):
            return Refusal("an event", error["message"])
        choices = [event["choices"][0] for event in events]
        ends = [at for at, each in enumerate(choices) if each["finish_reason"]]
        assert ends == [len(choices) - 1], f"it must end once, but its choices are {choices}"
        return "".join(map(_text_of, choices))


class OpenAiChat(OpenAi):
    @staticmethod
    def encode(prompt):
        messages = [{"role": "user", "content": " ".join(prompt.words)}]
        return _generation("/v1/chat/completions", prompt, messages=messages)


class PipelineJson:
    @staticmethod
    def encode(request):
        return "/test/prediction", {}, json.dumps(_pipeline_request(request)).encode()

    @staticmethod
    def answer(headers, body):
        return _pipeline_answer(SimpleNamespace(**json.loads(body)))


class PipelineProto:
    @staticmethod
    def body(request):
        return pipeline.Request(**_pipeline_request(request)).SerializeToString()

    @staticmethod
    def answer(body):
        return _pipeline_answer(pipeline.Response.FromString(body))


def _generation(path, asked, **given):
    options = {"max_tokens": asked.count, "temperature": 0, "ignore_eos": True}
    document = {"model": asked.model, "stream": asked.is_streamed, **options, **given}
    return path, {}, json.dumps(document).encode()


def _text_of(choice):
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""


def _pipeline_request(request):
    name, shape, values = request.tensor
    return {"key": [name, "shape"], "value": [json.dumps(values.tolist()), json.dumps(shape)]}


def _pipeline_answer(reply):
    if reply.err_no:
        return Refusal(reply.err_no, reply.err_msg)
    [y] = reply.value
    return np.array(json.loads(y))


def _paddle_tensor(request):
    name, shape, values = request.tensor
    return {"alias_name": name, "elem_type": 1, "shape": shape, "float_data": values.tolist()}


def _infer(request):
    return f"/v2/models/{request.model}/infer"


def _kserve_head(request, content, **more):
    name, shape, _ = request.tensor
    tensor = {"name": name, "datatype": "FP32", "shape": shape, **content}
    return json.dumps({"inputs": [tensor], **more}).encode()
