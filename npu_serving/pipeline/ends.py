"""Defines a pipeline's first and last op, which turn messages into dicts and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npu_serving.core.tensors import lod_key
from npu_serving.pipeline.channel import ChannelData, holds_arrays
from npu_serving.pipeline.op import Op
from npu_serving.protocols.pipeline.codec import PipelineReply, Query
from npu_serving.protocols.pipeline.codes import ChannelDataErrcode
from npu_serving.protocols.pipeline.tensors import read_tensor
from npu_serving.protocols.pipeline.text_arrays import array_text

REQUEST_NAME = "@DAGExecutor"


class RequestOp(Op):
    """Turns the request's message into the dict that the first ops get."""

    def __init__(self) -> None:
        super().__init__(REQUEST_NAME)
        self.init_op()

    def unpack_request_package(self, request: Any) -> Any:
        """Gives (dict, log id, product code or None, text)."""
        return _unpack(request), request.logid, None, ""

    def proto_tensor_2_numpy(self, tensor: Any) -> tuple[Any, Any]:
        return read_tensor(tensor), np.array(tensor.lod, np.int32) if tensor.lod else None


class ResponseOp(Op):
    """Turns the last op's dict, or an error, into the response's message."""

    def __init__(self, input_ops: Op | Sequence[Op]) -> None:
        super().__init__(REQUEST_NAME, input_ops)
        self.init_op()

    def set_pack_format(self, isTensor: bool = False) -> None:
        """As in Paddle Serving, this changes nothing."""

    def pack_response_package(self, channeldata: ChannelData) -> Any:
        """Gives a Response."""
        if channeldata.prod_error_code is not None:
            message = channeldata.prod_error_info or ""
            reply = PipelineReply([], [], channeldata.prod_error_code, message)
        elif channeldata.error_code:
            reply = PipelineReply([], [], channeldata.error_code, channeldata.error_info or "")
        else:
            reply = pack(channeldata.parse())
        return reply.as_message()


def unpack_query(query: Query) -> dict[str, Any]:
    return _unpack(query.as_message()) if query.others else _paired(query.keys, query.values)


def _paired(keys: list[str], values: list[str | bytes]) -> dict[str, Any]:
    if len(values) < len(keys):
        raise ValueError(f"the request has {len(keys)} keys, but {len(values)} values")
    texts = [value.decode() if type(value) is bytes else value for value in values]
    return dict(zip(keys, texts, strict=False))


def _unpack(request: Any) -> dict[str, Any]:
    data = _paired(request.key[:], request.value[:])
    for tensor in request.tensors:
        data[tensor.name] = read_tensor(tensor)
        if tensor.lod:
            data[lod_key(tensor.name)] = np.array(tensor.lod, np.int32)
    return data


def pack(data: dict[str, Any]) -> PipelineReply:
    """Strings as they are, or else arrays as their `repr`; never a mix."""
    reply = PipelineReply([], [])
    is_text = all(isinstance(value, str) for value in data.values()) or not holds_arrays(data)
    for key, value in data.items():
        if is_text and not isinstance(value, str):
            message = (
                f"the last op's {key!r} is a {type(value).__name__}; "
                "its values must be all strings or all arrays"
            )
            return reply._replace(err_no=ChannelDataErrcode.TYPE_ERROR.value, err_msg=message)
        reply.keys.append(_plain(key))
        reply.values.append(_plain(value) if is_text else array_text(value))
    return reply


def _plain(text: str) -> str:
    """Raises here, in the worker, for what the server could not encode."""
    return text if type(text) is str and text.isascii() else str.encode(text).decode()
