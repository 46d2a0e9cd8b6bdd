"""The model as every peer runs it. These scripts run in the peers' environments, not in ours."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

OPTIONS = json.loads(os.environ["BENCH_TERMS"])
INPUTS = OPTIONS["inputs"]
"""Each one's type, and the shape of a row."""


class Model:
    def __init__(self) -> None:
        # Here, so that a peer's front process does not pay for it.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = OPTIONS["threads"]
        options.log_severity_level = 3
        providers = ["CPUExecutionProvider"]
        self._session = onnxruntime.InferenceSession(OPTIONS["graph"], options, providers)
        self._fetch = [self._session.get_outputs()[0].name]

    def run(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        return self._session.run(self._fetch, batch)[0]

    def run_rows(self, rows: Sequence[Mapping[str, Any]]) -> list[Any]:
        """An array for each row if the job is raw, and otherwise a list."""
        answers = self.run(
            {
                name: np.array([row[name] for row in rows], kind)
                for name, (kind, _) in INPUTS.items()
            }
        )
        return list(answers) if OPTIONS["raw"] else answers.tolist()


def from_bytes(data: bytes) -> dict[str, np.ndarray]:
    """One row of each input, end to end."""
    row, offset = {}, 0
    for name, (kind, shape) in INPUTS.items():
        row[name] = np.frombuffer(data, kind, math.prod(shape), offset).reshape(shape)
        offset += row[name].nbytes
    return row
