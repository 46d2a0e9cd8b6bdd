"""Builds the requests to send, from the user's own inputs or from made-up ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import orjson

from npu_serving.compiler.examples import made_up, read_arrays, read_examples
from npu_serving.core.errors import ServingError, bad_setup, one_line, quoted
from npu_serving.core.samples import likely_shapes
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import STRING, Shape, Shapes, Tensors, lod_key
from npu_serving.core.text import read_text
from npu_serving.formats.prototxt import CLIENT_CONFIG, SERVER_CONFIG, read_config
from npu_serving.tools.bench import kserve, openai, paddle
from npu_serving.tools.bench.target import BenchWorkload, NoAnswer, Target

_MADE_UP_REQUESTS = 3
_SEQUENCE_LENGTH = 32
_MOST_REQUESTS = 4096
_MOST_VALUES = 1 << 27


@dataclass(frozen=True)
class InputOptions:
    """Holds the flags that say what to send."""

    inputs: Path | None = None
    shapes: Shapes = field(default_factory=dict)
    client_config: Path | None = None
    body: str | None = None
    prompt: str | None = None
    max_tokens: int = 64


def client_config(path: Path) -> Signature:
    """A client or server folder, or the prototxt in it."""
    if not path.is_dir():
        return read_config(path)
    has_servers = (path / SERVER_CONFIG).exists()
    return read_config(path / (SERVER_CONFIG if has_servers else CLIENT_CONFIG))


def json_body(given: str) -> bytes:
    """`given` is the JSON itself, or its file."""
    is_inline = given.lstrip().startswith("{")
    text = given if is_inline else read_text(Path(given).expanduser())
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError as error:
        source = "--body" if is_inline else given
        raise bad_setup(f"{source} is not JSON: {one_line(error, 200)}") from None
    return text.encode()


def examples(
    given: InputOptions, signature: Signature | None
) -> tuple[Signature, Sequence[Tensors]]:
    """Each is one request, by the names that clients use. With no signature, one is guessed."""
    if given.inputs:
        signature = signature or _signature_of_file(given.inputs)
        found = read_examples(given.inputs, signature)[:_MOST_REQUESTS]
    else:
        floats = [TensorSpec(name, np.dtype(np.float32), at) for name, at in given.shapes.items()]
        signature = signature or Signature(tuple(floats), ())
        shapes = _shapes(signature, given.shapes)
        found = [made_up(signature, shapes, seed) for seed in range(_MADE_UP_REQUESTS)]
    names = {spec.name: spec.public_name for spec in signature.inputs}
    names |= {lod_key(name): lod_key(public) for name, public in names.items()}
    return signature, [{names[name]: each[name] for name in each} for each in found]


def _signature_of_file(path: Path) -> Signature:
    arrays = read_arrays(path)
    inputs = [
        TensorSpec(name, values.dtype, None, has_lod=lod_key(name) in arrays)
        for name, values in arrays.items()
        if not name.endswith(".lod")
    ]
    if not inputs:
        raise bad_setup(f"{path} holds no arrays; save one for each input, by its name")
    as_sent = [replace(each, dtype=STRING) if each.dtype.kind in "SU" else each for each in inputs]
    return Signature(tuple(as_sent), ())


def _shapes(signature: Signature, given: Shapes) -> Shapes:
    names = [spec.public_name for spec in signature.inputs]
    if unknown := [name for name in given if name not in names]:
        raise bad_setup(f"--shape names {quoted(unknown[0])}, but the inputs are {names}")
    inputs = [
        replace(each, shape=given.get(each.public_name) or _own_shape(each))
        for each in signature.inputs
    ]
    shapes = next(likely_shapes(Signature(tuple(inputs), ())))
    if (count := sum(map(math.prod, shapes.values()))) > _MOST_VALUES:
        raise bad_setup(f"a request would hold {count:,} values; give a smaller --shape")
    return shapes


def _own_shape(spec: TensorSpec) -> Shape | None:
    """A sequence runs along the first axis, which a client config leaves out."""
    if not spec.has_lod:
        return spec.shape
    item = spec.declared_shape if spec.shape is None else spec.shape[1:]
    return (_SEQUENCE_LENGTH, *(max(size, 1) for size in item))


def prepare(target: Target, given: InputOptions) -> tuple[Target, BenchWorkload]:
    """The target gains its model's name. One request is tried, so that a mistake shows at once."""
    body = None if given.body is None else json_body(given.body)
    if target.family == "kserve" or (target.family == "openai" and body is None):
        target = _with_model(target)
    workload = _of_given(target, given) if body is None else _of_json(target, [body])
    try:
        workload.check(target.send(workload.calls[0]))
    except NoAnswer:
        raise
    except ServingError as error:
        message = f"the first request to {target.address} failed: {one_line(error)}"
        is_made_up = body is None and not given.inputs and target.family != "openai"
        advice = "; its inputs were made up, so try --shape or --inputs" if is_made_up else ""
        raise ServingError(error.cause, message.rstrip(".") + advice) from None
    return target, workload


def _of_json(target: Target, bodies: list[bytes]) -> BenchWorkload:
    if target.family == "kserve":
        return BenchWorkload([kserve.raw_call(target, body) for body in bodies])
    if target.family == "paddle":
        return paddle.model_workload_of_json(target, bodies)
    if target.family == "pipeline":
        return paddle.pipeline_workload(target, bodies)
    return openai.workload(target, bodies)


def _of_given(target: Target, given: InputOptions) -> BenchWorkload:
    if target.family == "openai":
        return _of_json(target, openai.bodies(target, given.prompt, given.max_tokens))
    signature, inputs = examples(given, _signature(target, given))
    if target.family == "kserve":
        return BenchWorkload([kserve.tensor_call(target, each) for each in inputs])
    if target.family == "paddle":
        return paddle.model_workload(target, signature, inputs)
    return _of_json(target, [orjson.dumps(paddle.pipeline_body(each)) for each in inputs])


def _signature(target: Target, given: InputOptions) -> Signature | None:
    if given.client_config:
        return client_config(given.client_config)
    if target.family == "pipeline":
        return None
    if target.family == "kserve":
        return kserve.signature(target)
    try:  # Our server describes its models on any port; the stock one does not.
        return kserve.signature(_with_model(target))
    except ServingError as error:
        if given.inputs or given.shapes:
            return None
        if isinstance(error, NoAnswer):
            raise
        message = f"cannot learn the inputs ({error}); or give --client_config or --inputs"
        raise ServingError(error.cause, message) from None


def _with_model(target: Target) -> Target:
    if target.model:
        return target
    try:
        names = (openai.models if target.family == "openai" else kserve.ready_models)(target)
    except NoAnswer:
        raise
    except ServingError as error:
        raise bad_setup(
            f"{target.address} does not list its models ({error}); check --protocol, "
            "or name one with --model"
        ) from None
    if not names:
        raise bad_setup(f"{target.address} has no model ready; wait, or name one with --model")
    if len(names) > 1:
        raise bad_setup(f"{target.address} has {quoted(names, 200)}; name one with --model")
    return replace(target, model=names[0])
