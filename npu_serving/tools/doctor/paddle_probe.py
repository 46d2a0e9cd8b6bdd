"""Imports Paddle in a child, since the import may abort."""

from npu_serving.compiler.paddle_predictor import import_paddle
from npu_serving.devices.probe import answer

if __name__ == "__main__":
    answer(lambda: import_paddle().__version__)
