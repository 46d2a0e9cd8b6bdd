"""Makes our clients fail as the stock ones do: a failed call is logged, and returns None."""

import logging
from typing import Any

from npu_serving import client

log = logging.getLogger(__name__)


class _NoneOnFailure:
    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().predict(*arguments, **keywords)  # type: ignore[misc]
        except client.ServingError as error:
            log.error("predict failed: %s", error)
            return None


class Client(_NoneOnFailure, client.Client):
    pass


class HttpClient(_NoneOnFailure, client.HttpClient):
    pass
