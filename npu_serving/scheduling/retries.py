"""Which requests of a failed batch deserve another run."""

from collections.abc import Sequence

from npu_serving.core.errors import Cause, ServingError, casts_suspicion
from npu_serving.core.request import ALONE, Request


def prepare_retry(batch: Sequence[Request], error: ServingError) -> bool:
    """Mark the requests for their next run; False if the error is their answer.

    | The run ended in | Several requests   | One request                          |
    |------------------|--------------------|--------------------------------------|
    | a card's failure | again, as they are | again                                |
    | a crash or hang  | apart, as suspects | again as a suspect; a suspect fails  |
    | any other error  | apart              | it fails                             |

    A suspect has a worker to itself, so a second crash is its own doing. One bad input
    therefore costs at most two workers.
    """
    if error.cause is Cause.DEVICE:
        return True
    crashed = casts_suspicion(error)
    if len(batch) == 1 and (batch[0].suspect or not crashed or not batch[0].may_retry):
        return False
    for request in batch:
        request.layout = ALONE
        request.suspect = crashed
    return True
