"""Has the stock client's `utils` and `metric`, which benchmark scripts use."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def benchmark_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmark")
    parser.add_argument("--thread", type=int, default=10, help="clients that call at once")
    parser.add_argument("--model", default="", help="the client's config")
    parser.add_argument("--endpoint", default="127.0.0.1:9292", help="the server")
    parser.add_argument("--request", default="rpc", help="the protocol")
    parser.add_argument("--batch_size", type=int, default=1, help="rows in a request")
    return parser.parse_args()


def show_latency(latency_list: Sequence[float]) -> None:
    figures = {"mean": np.mean(latency_list), "median": np.median(latency_list)}
    figures |= {f"{share}_percent": np.percentile(latency_list, share) for share in (80, 90, 99)}
    lines = (f"{name}: {value}ms" for name, value in figures.items())
    print("latency:", *lines, sep="\n", file=sys.stderr)


class MultiThreadRunner:
    """Runs a function in several processes at once. Each returns lists, which are joined."""

    def run(self, thread_func: Callable[..., Any], thread_num: int, global_resource: Any) -> Any:
        # Stock scripts have no `__main__` guard, so they cannot be spawned.
        with ProcessPoolExecutor(
            thread_num, multiprocessing.get_context("fork"), _no_proxy
        ) as pool:
            calls = [pool.submit(thread_func, at + 1, global_resource) for at in range(thread_num)]
        joined, *others = (call.result() for call in calls)
        for lists in others:
            for whole, part in zip(joined, lists, strict=True):
                whole.extend(part)
        return joined


def _no_proxy() -> None:
    """A benchmark should time the server alone."""
    os.environ.update(http_proxy="", https_proxy="")


def auc(actual: ArrayLike, posterior: ArrayLike) -> float:
    """The chance that a positive example scores above a negative one. A tie counts as half."""
    is_positive, scores = _paired(actual, posterior)
    positive, negative = scores[is_positive], np.sort(scores[~is_positive])
    if not (positive.size and negative.size):
        raise ValueError("the AUC needs at least one positive and one negative label")
    below, up_to = (np.searchsorted(negative, positive, side) for side in ("left", "right"))
    return float(np.mean(below + up_to) / (2 * negative.size))


def acc(prob: ArrayLike, label: ArrayLike, threshold: float) -> float:
    """The share of examples whose probability is on their label's side of the threshold."""
    is_positive, scores = _paired(label, prob)
    return float(np.mean((scores > threshold) == is_positive))


def _paired(labels: ArrayLike, scores: ArrayLike) -> tuple[Any, Any]:
    if np.size(labels) != np.size(scores):
        raise ValueError(f"got {np.size(labels)} labels for {np.size(scores)} scores")
    return np.ravel(labels) == 1, np.ravel(scores)
