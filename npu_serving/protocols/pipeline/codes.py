"""Defines the values of a reply's `err_no`, as Paddle Serving 0.9.0 names and numbers them."""

from enum import Enum

from npu_serving.core.errors import Cause, ServingError


class ChannelDataErrcode(Enum):
    OK = 0
    PRODUCT_ERROR = 50
    NOT_IMPLEMENTED = 3000
    CLOSED_ERROR = 3001
    NO_SERVICE = 3002
    INIT_ERROR = 3003
    CONF_ERROR = 4000
    INPUT_PARAMS_ERROR = 5000
    TIMEOUT = 6000
    TYPE_ERROR = 7000
    RPC_PACKAGE_ERROR = 8000
    CLIENT_ERROR = 9000
    UNKNOW = 10000


_CAUSE_OF = {
    ChannelDataErrcode.PRODUCT_ERROR: Cause.INVALID_INPUT,
    ChannelDataErrcode.NO_SERVICE: Cause.NOT_FOUND,
    ChannelDataErrcode.INPUT_PARAMS_ERROR: Cause.INVALID_INPUT,
    ChannelDataErrcode.TIMEOUT: Cause.DEADLINE,
}


class PipelineError(ServingError):
    """Is a failure that a reply carries in `err_no`, while the transport reports success."""

    def __init__(self, code: ChannelDataErrcode, message: str, number: int | None = None) -> None:
        """`number` is the user's own, where it is not the code's."""
        super().__init__(_CAUSE_OF.get(code, Cause.ENGINE), message)
        self.args = (code, message, number)
        self.code = code
        self.err_no: int = code.value if number is None else number
