"""Several models that answer as one, each feeding the next."""

from collections.abc import Sequence
from functools import partial

from npu_serving.core.checks import check_lod, fitted_shape
from npu_serving.core.errors import Cause, ServingError
from npu_serving.core.request import Outcome, Request, Servable
from npu_serving.core.spec import Signature, TensorSpec
from npu_serving.core.tensors import STRING, Tensors, lod_key
from npu_serving.scheduling.traffic import traffic_of

_Links = list[tuple[TensorSpec, TensorSpec]]


class Chain:
    def __init__(self, models: Sequence[Servable]) -> None:
        self.name = "+".join(model.name for model in models)
        self._models = models
        self._traffic = traffic_of(self.name)
        self._signature: Signature | None = None
        self._links: list[_Links] = []

    @property
    def signature(self) -> Signature:
        """Raises ServingError if a model is not loaded, or cannot feed the next."""
        if self._signature is None:
            models = self._models
            self._links = list(map(_link, models, models[1:]))
            self._signature = Signature(models[0].signature.inputs, models[-1].signature.outputs)
        return self._signature

    def submit(self, request: Request) -> None:
        self._traffic.follow(request)
        self._models[0].submit(request.derive(request.inputs, partial(self._next, request, 1)))

    def _next(self, request: Request, step: int, outcome: Outcome) -> None:
        if isinstance(outcome, ServingError) or step == len(self._models):
            request.finish(outcome)
            return
        model = self._models[step]
        try:
            inputs = _hand_on(outcome, self._links[step - 1])
        except ServingError as error:
            message = f"model {model.name!r} cannot take the outputs before it: {error}"
            request.finish(ServingError(error.cause, message))
            return
        model.submit(request.derive(inputs, partial(self._next, request, step + 1)))


def _link(source: Servable, target: Servable) -> _Links:
    """Pairs of output and input: by name where the names meet, the rest in order."""
    outputs, inputs = source.signature.outputs, target.signature.inputs
    known = {name: output for output in outputs for name in (output.name, output.public_name)}
    named = [known.get(spec.public_name) or known.get(spec.name) for spec in inputs]
    spare = iter([output for output in outputs if output not in named])
    links = []
    for spec, match in zip(inputs, named, strict=True):
        output = match or next(spare, None)
        if output is None or (output.dtype == STRING) != (spec.dtype == STRING):
            raise ServingError(
                Cause.BAD_SETUP,
                f"cannot chain {source.name!r} into {target.name!r}: none of its outputs "
                f"{[each.public_name for each in outputs]} can feed {spec.public_name!r}",
            )
        links.append((output, spec))
    return links


def _hand_on(outputs: Tensors, links: _Links) -> Tensors:
    inputs = {}
    for output, spec in links:
        array = outputs[output.name]
        array = array.reshape(fitted_shape(spec, array.shape)).astype(spec.dtype, copy=False)
        inputs[spec.name] = array
        if spec.has_lod:
            offsets = outputs.get(lod_key(output.name))
            if offsets is None:
                raise ServingError(Cause.ENGINE, f"input {spec.public_name!r} needs lod offsets")
            check_lod(spec, offsets, len(array))
            inputs[lod_key(spec.name)] = offsets
    return inputs
