"""Has the stock `Analyst`, which reads the times in a pipeline's profile."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from npu_serving.core.errors import bad_setup
from npu_serving.core.text import read_text
from npu_serving.core.yaml_file import read_mapping

_PROFILE = re.compile(r"PROFILE\tpid:(\d+)\t(.*)")
_STAMP = re.compile(r"(\S+?)(?:#([^#\s]+))?_([01]):(\d+)")
"""The step, its thread, 0 for its start or 1 for its end, and microseconds."""
_STOCK_STEPS = {"preprocess": "prep", "process": "midp", "postprocess": "postp"}
_OPS_THREAD = re.compile(r"\[(.+)\|\d+\]")


class Analyst:
    """Reads the trace that `dag.use_profile` writes, or a file with stock `PROFILE` lines."""

    def __init__(self, profile_file: str | Path) -> None:
        self._file = Path(profile_file)

    def get_trace(self) -> list[dict[str, Any]]:
        """The events, in Chrome's trace format."""
        text = read_text(self._file)
        events = list(_from_trace(text) if text.startswith("[\n{") else _from_lines(text))
        if not events:
            raise bad_setup(
                f"{self._file} has no times; set dag.use_profile, and give the pipeline.trace.json "
                "that the server then writes"
            )
        return events

    def save_trace(self, trace_file: str | Path) -> None:
        Path(trace_file).write_text(json.dumps(self.get_trace(), indent=2))

    def get_op_analyst(self) -> "OpAnalyst":
        starts: dict[tuple[str, str], int] = {}
        taken: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for event in self.get_trace():
            if op := _OPS_THREAD.fullmatch(str(event["tid"])):
                key, time = (event["name"], event["tid"]), int(event["ts"])
                if event["ph"] == "B":
                    starts[key] = time
                elif key in starts:
                    taken[op[1]][event["name"]].append((time - starts.pop(key)) / 1000)
        return OpAnalyst({op: {k: fmean(ms) for k, ms in taken[op].items()} for op in taken})

    def print_profile(self) -> None:
        print(f"OP: {self.get_op_analyst()}")


def _from_lines(text: str) -> Iterator[dict[str, Any]]:
    for pid, stamps in _PROFILE.findall(text):
        for name, thread, edge, time in _STAMP.findall(stamps):
            yield {"name": name, "tid": thread or 0, "pid": pid, "ts": time, "ph": "BE"[int(edge)]}


def _from_trace(text: str) -> Iterator[dict[str, Any]]:
    for span in (each for each in json.loads(text) if each["ph"] == "X"):
        op, _, phase = span["name"].rpartition(" ")
        common = {"name": _STOCK_STEPS[phase], "tid": f"[{op}|{span['tid']}]", "pid": span["pid"]}
        yield common | {"ts": span["ts"], "ph": "B"}
        yield common | {"ts": span["ts"] + span["dur"], "ph": "E"}


class OpAnalyst:
    """Holds the mean milliseconds of each op's steps: prep, midp and postp."""

    def __init__(self, times: dict[str, dict[str, float]]) -> None:
        self._times = times

    def __str__(self) -> str:
        return json.dumps(self._times, indent=2)

    def times(self, op_name: str | None = None) -> Any:
        return self._times if op_name is None else self._times[op_name]

    def qps(self, op_name: str | None = None) -> Any:
        if op_name is None:
            return {op: self.qps(op) for op in self._times}
        return {step: 1000 / ms for step, ms in self._times[op_name].items() if ms}

    def concurrency_analysis(self, op_config_yaml: str | Path) -> dict[str, float]:
        """Each op's concurrency that keeps the slowest card busy, from `op: {step: cards}`."""
        slowest = max(
            self._times[op][step] / len(str(cards).split(","))
            for op, steps in read_mapping(Path(op_config_yaml)).items()
            for step, cards in steps.items()
        )
        return {op: round(sum(steps.values()) / slowest, 3) for op, steps in self._times.items()}
