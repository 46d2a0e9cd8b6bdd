"""Logs a run that failed on a device, with all that is needed to find the cause."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

from npu_serving.core.errors import Cause, Quarantined, ServingError, WrongOnCard
from npu_serving.core.redaction import redacted
from npu_serving.core.request import Caller, Callers, Request

log = logging.getLogger(__name__)


def log_failed_batch(
    model: str, device: str, batch: Sequence[Request], error: ServingError
) -> None:
    """An input that a CPU engine refuses is reported to its caller, and is not logged."""
    # A quarantined input's crashes are in the log already, and an overflow is answered in fp32.
    if isinstance(error, Quarantined | WrongOnCard):
        return
    if error.cause in (Cause.CRASH, Cause.DEVICE) or (
        error.cause is Cause.ENGINE and device != "cpu"
    ):
        shapes = {name: list(values.shape) for name, values in batch[0].inputs.items()}
        if len(batch) > 1:
            for name, shape in shapes.items():
                shape[0] = sum(len(request.inputs[name]) for request in batch)
        log_failed_run(model, device, shapes, [request.caller for request in batch], error)


def log_failed_run(
    model: str,
    device: str,
    shapes: Mapping[str, object],
    callers: Iterable[Caller],
    error: ServingError,
) -> None:
    fields = {
        "model": model,
        "device": device,
        "shapes": shapes,
        "request_ids": list(dict.fromkeys(_request_ids(callers))),
    }
    if whole_text := getattr(error, "detail", ""):  # The message has only its beginning.
        fields["ascend_text"] = whole_text
    # An engine that refuses an input may quote it. A card's own errors come with a code.
    may_quote = error.cause is Cause.ENGINE and not hasattr(error, "detail")
    log.error("a run failed: %s", redacted(error) if may_quote else error, extra={"fields": fields})


def _request_ids(callers: Iterable[Caller]) -> Iterator[str]:
    for caller in callers:
        if isinstance(caller, Callers):
            yield from _request_ids(caller.members)
        elif request_id := getattr(caller, "request_id", None):
            yield request_id
