"""Text generation on the CPU, beside transformers, onnxruntime-genai and llama.cpp."""

import os

from benchmarks.rounds import RunLength


def measure(run_length: RunLength, threads: int = 1) -> None:
    """A turn is one answer, so `run_length.seconds` plays no part."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    # Imported late: the libraries read those as they load, and the other cases need no torch.
    from benchmarks.generation.case import run

    run(run_length.rounds, threads)
