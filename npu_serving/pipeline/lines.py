"""The name by which the ops' model calls still know their channel."""

from npu_serving.runtime.channel import Channel

Line = Channel
