"""Holds the retry rule: which requests of a failed run are run again, and how."""

from npu_serving.core.errors import Cause, ServingError, casts_suspicion
from npu_serving.core.request import Attempt, Request


class RunApart(ServingError):
    """Answers a group that failed. Its maker submits each member with this `attempt`."""

    def __init__(self, error: ServingError, attempt: Attempt) -> None:
        super().__init__(error.cause, error.message)
        self.attempt = attempt


def next_attempt(
    request: Request, error: ServingError, was_shared: bool, may_run_twice: bool
) -> Attempt | None:
    """How a request of a failed run runs again. None if the error is its answer.

    | The run ended in | Shared with others | Alone                                       |
    |------------------|--------------------|---------------------------------------------|
    | a card's failure | again, as they are | again                                       |
    | a crash or hang  | apart, as suspects | as a suspect if `may_run_twice`, else fails |
    | any other error  | apart              | fails                                       |

    A suspect has a worker to itself, so a second crash is its own doing, and it fails. One bad
    input therefore costs at most two workers. A user's code may have side effects, so without
    `may_run_twice` it runs twice only where it cannot be told which request was to blame.
    """
    if error.cause is Cause.DEVICE:
        return Attempt.FIRST
    if request.attempt in (Attempt.ONLY, Attempt.SUSPECT):
        return None
    if casts_suspicion(error):
        return Attempt.SUSPECT if was_shared or may_run_twice else None
    return Attempt.APART if was_shared else None
