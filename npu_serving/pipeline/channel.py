"""Defines an op's result and failure as users' code sees them."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from npu_serving.protocols.pipeline.codes import ChannelDataErrcode, PipelineError


class ProductErrCode(Enum):
    """Is the base class for a product's own error numbers."""


class CustomException(Exception):
    """Fails the request with a given code, when an op raises it."""

    def __init__(self, exceptionCode: Enum, errorMsg: str, isSendToUser: bool = False) -> None:
        super().__init__(errorMsg)
        self.code = exceptionCode
        self.is_for_caller = isSendToUser


class ChannelDataType(Enum):
    """Names what a `ChannelData` holds."""

    DICT = 0
    CHANNEL_NPDATA = 1
    ERROR = 2


@dataclass
class ChannelData:
    """Holds an op's result or its error."""

    id: int
    log_id: int
    data: dict[str, Any] = field(default_factory=dict)
    error_code: int = 0
    error_info: str | None = None
    prod_error_code: int | None = None
    prod_error_info: str | None = None

    @classmethod
    def of_error(cls, data_id: int, log_id: int, error: PipelineError) -> "ChannelData":
        if error.code is ChannelDataErrcode.PRODUCT_ERROR:
            return cls(data_id, log_id, {}, error.code.value, "", error.err_no, error.message)
        return cls(data_id, log_id, {}, error.err_no, error.message)

    @property
    def datatype(self) -> int:
        if self.error_code:
            return ChannelDataType.ERROR.value
        kind = ChannelDataType.CHANNEL_NPDATA if holds_arrays(self.data) else ChannelDataType.DICT
        return kind.value

    def parse(self) -> dict[str, Any]:
        return self.data

    npdata = dictdata = property(parse)


def holds_arrays(data: dict[str, Any]) -> bool:
    """A list of strings counts as one."""
    return all(
        isinstance(value, np.ndarray)
        or (isinstance(value, list) and all(isinstance(item, str) for item in value[:1]))
        for value in data.values()
    )
