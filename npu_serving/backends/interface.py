"""Defines the interface between the server and an engine, which knows nothing of queues."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from npu_serving.core.batching import Objection, Unbatchable
from npu_serving.core.device import Device
from npu_serving.core.spec import ModelSpec, Signature
from npu_serving.core.tensors import Shapes, Tensors


class Coverage(Protocol):
    """Says which input shapes a compiled model takes. It is pickled from worker to server."""

    @property
    def max_rows(self) -> int:
        """The largest batch that one run takes."""

    @property
    def example(self) -> Shapes:
        """Shapes that it takes, with the fewest rows."""

    def why_not(self, shapes: Shapes, pad_rows: bool) -> str | None:
        """None if it takes these shapes; else a reason that lists the gears.

        `pad_rows` says that rows are known not to affect each other, so a batch may be padded.
        """

    def gear_for(self, shapes: Shapes) -> str:
        """The flag and value that would make it take these shapes."""


class Instance(Protocol):
    """Is one loaded copy of a model on one device, opened, run and closed by one thread.

    It may also have `run_for(inputs, wanted)`, to fetch only some outputs; `run_each(inputs,
    rows)`, to give each request's outputs apart; and `release_memory()`, which is called when idle.
    """

    @property
    def signature(self) -> Signature:
        """The spec's signature; for a bare `.om`, the one that the card reports."""

    @property
    def coverage(self) -> Coverage | None:
        """None if it takes every shape that the signature allows."""

    def run(self, inputs: Tensors) -> Tensors:
        """Every output, by name. The caller has checked the inputs against the signature.

        Inputs may be read-only. In a worker, outputs need only last until the next run.
        Raises ServingError with Cause.ENGINE, CRASH or DEVICE.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class Build:
    """Describes a model that is converted and compiled for one kind of device, but not loaded."""

    open: Callable[[Device], Instance]
    """Loads one instance. Where `isolated`, it is pickled and called in the worker."""
    isolated: bool
    """Whether it can crash, hang or hold the GIL, and so must live in a worker process."""
    why_not_batch: str | None = None
    """None only if the graph proves that no row can depend on another."""
    precision: str = "fp32"
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that the worker needs from its very start, such as LD_LIBRARY_PATH."""
    rebuild: Callable[[], "Build"] | None = None
    """Called once if `open` fails with Cause.UNSUPPORTED: a cached file may be at fault."""
    fingerprint: str | None = None
    """Of what a compiler made. With one, its answers are checked against the CPU's."""
    judged_as: str | None = None
    """The precision that they are checked at, if the device computes with fewer bits."""
    split: Mapping[str, object] | None = None
    """For `/status`, if the end of the graph runs on the host."""
    objection: Objection | None = None
    """The kind of reason that `why_not_batch` is."""
    most_rows_in_server: int | None = None
    """Where not `isolated`: a run of more rows, or of none, goes to a worker all the same."""


class Backend(Protocol):
    """Builds models for one engine. A backend is a module with this one function."""

    def build(self, spec: ModelSpec, device: Device) -> Build:
        """Do the slow work, in a thread of the server, which holds no card.

        Raises ServingError: UNSUPPORTED with the reason that a fallback will report, or
        BAD_SETUP where no other engine could do better.
        """


def with_proof(build: Build, found: Unbatchable | None) -> Build:
    """The build, with what the proof of its rows has found."""
    return replace(build, why_not_batch=found.reason, objection=found.objection) if found else build
