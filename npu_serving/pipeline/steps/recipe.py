"""From the `pipeline` key of a `--config` file to ops, and a server for them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from npu_serving.core.errors import Cause, ServingError, one_line, quoted
from npu_serving.core.spec import EngineOptions
from npu_serving.core.yaml_file import did_you_mean
from npu_serving.devices.cpu import usable_cores
from npu_serving.formats import read_model
from npu_serving.pipeline import launch
from npu_serving.pipeline.config import ConfigReader
from npu_serving.pipeline.ends import RequestOp, ResponseOp
from npu_serving.pipeline.op import Op
from npu_serving.pipeline.planning import plan_pipeline
from npu_serving.pipeline.running.front import add_pipeline_service
from npu_serving.pipeline.running.start import serve_pipeline
from npu_serving.pipeline.steps.kinds import KINDS
from npu_serving.pipeline.steps.op import Part, StepsOp
from npu_serving.settings.flags import Settings
from npu_serving.settings.logs import apply_log_settings
from npu_serving.settings.resolve import as_settings


@dataclass
class _Recipe:
    name: str = "pipeline"
    steps: list[Any] = field(default_factory=list)
    concurrency: int = field(default_factory=lambda: min(usable_cores(), 8))
    batch_size: int = 16


def serve_recipe(document: object, flags: Mapping[str, Any], file: Path) -> None:
    reader = ConfigReader(str(file))
    if not isinstance(document, dict) or "model" in flags:
        raise reader.wrong(
            "pipeline", "expected `name` and `steps`, with the models among the steps"
        )
    recipe = reader.read(_Recipe, document, "pipeline.")
    if not recipe.steps:
        raise reader.wrong("pipeline.steps", "expected a list of steps")
    launch.CURRENT.flags = {"port": Settings.port, **flags}
    apply_log_settings(as_settings(flags))
    last: Op = RequestOp()
    ops: dict[str, Any] = {}
    for part in _parts(reader, recipe.steps):
        name = Path(part.folder).stem if part.folder else recipe.name
        last = StepsOp(f"{name}_{len(ops)}" if name in ops else name, last, part)
        ops[last.name] = {
            "concurrency": recipe.concurrency,
            "batch_size": recipe.batch_size,
            "local_service_conf": {"model_config": part.folder, "fetch_list": part.fetch},
        }
    in_flight = min(recipe.concurrency * recipe.batch_size * len(ops), 65535)
    config = {"worker_num": in_flight, "dag": {"is_thread_op": False}, "op": ops}
    plan, options = plan_pipeline(recipe.name, ResponseOp(last), config, str(file))
    serve_pipeline(plan, options, partial(add_pipeline_service, recipe.name))


def _parts(reader: ConfigReader, steps: list[Any]) -> list[Part]:
    parts = [Part()]
    makers: dict[str, Callable[..., Any]] = {**KINDS, "model": _model}
    for number, entry in enumerate(steps, 1):
        is_pair = isinstance(entry, dict) and len(entry) == 1
        [(kind, arguments)] = entry.items() if is_pair else [(str(entry), None)]
        if kind not in makers:
            hint = did_you_mean(kind, makers) or f"; there are {', '.join(makers)}"
            raise reader.wrong(f"step {number}", f"unknown step {quoted(kind)}{hint}")
        try:
            made = _call(makers[kind], arguments)
        except (TypeError, ValueError, ImportError, ServingError) as error:
            raise reader.wrong(f"step {number} ({kind})", one_line(error)) from None
        if kind == "model":
            parts[-1].folder, parts[-1].fetch = made
            parts.append(Part())
        else:
            parts[-1].before.append((kind, made))
    after = parts.pop().before if len(parts) > 1 else []
    parts[-1].after = after
    return parts


def _call(make: Callable[..., Any], arguments: object) -> Any:
    """A plain value is the first setting."""
    if not isinstance(arguments, dict):
        return make() if arguments is None else make(arguments)
    known = list(inspect.signature(make).parameters)
    for name in (name for name in arguments if name not in known):
        hint = did_you_mean(name, known) or f"; there are {known}"
        raise ValueError(f"unknown setting {quoted(name)}{hint}")
    return make(**arguments)


def _model(folder: str, fetch: str | None = None) -> tuple[str, str | None]:
    signature = read_model(Path(folder), None, EngineOptions()).signature
    outputs = [spec.public_name for spec in signature.outputs] if signature else []
    if fetch and outputs and fetch not in outputs:
        raise ServingError(Cause.BAD_SETUP, f"the model gives {outputs}, not {fetch!r}")
    return folder, fetch or next(iter(outputs), None)
