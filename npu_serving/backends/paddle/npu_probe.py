"""Prints, in a child, how many cards Paddle's NPU plugin sees: none, if there is no plugin."""

import os

from npu_serving.compiler.paddle_predictor import import_paddle

if __name__ == "__main__":
    cards = import_paddle().device.get_available_custom_device() or ()
    print(f"\nnpu cards: {sum(name.split(':')[0] == 'npu' for name in cards)}", flush=True)
    os._exit(0)  # A plugin's exit handlers are one more place to hang.
