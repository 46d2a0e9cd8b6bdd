"""Questions as each protocol's bytes, and its replies as arrays."""

import json
from types import SimpleNamespace

import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest

from npu_serving.protocols.pipeline import messages as pipeline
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
    @staticmethod
    def request(prompt):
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
    def request(prompt):
        messages = [{"role": "user", "content": " ".join(prompt.words)}]
        return _generation("/v1/chat/completions", prompt, messages=messages)


class PipelineJson:
    @staticmethod
    def request(question):
        return "/test/prediction", {}, json.dumps(_pipeline_request(question)).encode()

    @staticmethod
    def answer(headers, body):
        return _pipeline_answer(SimpleNamespace(**json.loads(body)))


class PipelineProto:
    @staticmethod
    def body(question):
        return pipeline.Request(**_pipeline_request(question)).SerializeToString()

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


def _pipeline_request(question):
    name, shape, values = question.tensor
    return {"key": [name, "shape"], "value": [json.dumps(values.tolist()), json.dumps(shape)]}


def _pipeline_answer(reply):
    if reply.err_no:
        return Refusal(reply.err_no, reply.err_msg)
    [y] = reply.value
    return np.array(json.loads(y))


def _paddle_tensor(question):
    name, shape, values = question.tensor
    return {"alias_name": name, "elem_type": 1, "shape": shape, "float_data": values.tolist()}


def _infer(question):
    return f"/v2/models/{question.model}/infer"


def _kserve_head(question, content, **more):
    name, shape, _ = question.tensor
    tensor = {"name": name, "datatype": "FP32", "shape": shape, **content}
    return json.dumps({"inputs": [tensor], **more}).encode()
