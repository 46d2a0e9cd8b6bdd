"""From what the user gave, and what the server tells, to requests that are ready to send."""

from dataclasses import replace

import orjson

from npu_serving.core.errors import ServingError, bad_setup, one_line, quoted
from npu_serving.core.spec import Signature
from npu_serving.tools.bench import kserve, openai, paddle
from npu_serving.tools.bench.inputs import InputOptions, client_config, examples, json_body
from npu_serving.tools.bench.target import NoAnswer, Target
from npu_serving.tools.bench.workload import BenchWorkload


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
