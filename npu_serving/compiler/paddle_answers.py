"""Gets Paddle's own answers to some inputs from a child, so the caller never imports Paddle."""

import pickle
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from npu_serving.compiler.converters import CHILD_ENVIRONMENT, error_line
from npu_serving.compiler.examples import Example, first_taken
from npu_serving.compiler.paddle_install import require_paddle
from npu_serving.compiler.paddle_predictor import Predictor
from npu_serving.core.children import python_module, run_child
from npu_serving.core.device import CPU
from npu_serving.core.errors import ServingError, one_line, unsupported
from npu_serving.core.spec import ModelSpec
from npu_serving.core.tensors import Tensors

_TIMEOUT_SECONDS = 1800


def paddle_answers(spec: ModelSpec, sets: Iterable[list[Tensors]]) -> list[Example]:
    """As `first_taken`, in fp32 on the CPU."""
    require_paddle(f"checking model {spec.name!r} needs Paddle")
    with tempfile.TemporaryDirectory(prefix="npu_serving-", dir=spec.options.scratch) as folder:
        exchange = Path(folder, "exchange.pickle")
        spec = replace(spec, options=replace(spec.options, scratch=Path(folder)))
        exchange.write_bytes(pickle.dumps((spec, list(sets))))
        command = python_module("npu_serving.compiler.paddle_answers", str(exchange))
        child = run_child(command, timeout=_TIMEOUT_SECONDS, env=CHILD_ENVIRONMENT)
        if child.status:
            ending = f"{child.ending}: {one_line(error_line(child.stderr), 300)}"
            raise unsupported(f"on model {spec.name!r}, Paddle {ending}")
        outcome: list[Example] | ServingError = pickle.loads(exchange.read_bytes())
    if isinstance(outcome, ServingError):
        raise outcome
    return outcome


def _answer(exchange: Path) -> None:
    spec, sets = pickle.loads(exchange.read_bytes())
    try:
        outcome: object = first_taken(sets, Predictor(spec, CPU, optimised=False).run)
    except ServingError as error:
        outcome = error
    exchange.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
