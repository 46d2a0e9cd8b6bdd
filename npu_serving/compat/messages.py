"""Gives the protobuf messages under the names that the stock `proto` modules have."""

from npu_serving.formats.prototxt import config_messages
from npu_serving.protocols.paddle.messages import EXACT

globals().update(config_messages() | EXACT)
