"""Sends an encrypted model's key as the stock client does, and gets the real port back."""

import base64
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection

import orjson

from npu_serving.client.address import Address
from npu_serving.client.transports.interface import TlsFiles
from npu_serving.core.errors import Cause, ServingError, bad_setup, quoted


def unlock(
    address: Address,
    key: bytes | None,
    seconds: float,
    headers: dict[str, str],
    tls_files: TlsFiles,
) -> Address:
    request = orjson.dumps({"key": base64.b64encode(key).decode()} if key else {})
    connect = (
        partial(HTTPSConnection, context=tls_files.context()) if address.tls else HTTPConnection
    )
    try:
        with closing(connect(address.host, address.port, timeout=seconds)) as connection:
            connection.request("POST", "/", request, headers)
            reply = connection.getresponse().read()
    except (OSError, HTTPException) as error:
        raise ServingError(Cause.UNAVAILABLE, f"cannot reach {address} ({error})") from None
    try:
        return address._replace(port=int(orjson.loads(reply)["endpoint_list"][0]))
    except (ValueError, LookupError, TypeError):
        raise bad_setup(
            f"{address} did not take the key, and answered {quoted(reply, 200)}; "
            "check the file given to use_key(), and that the model is encrypted"
        ) from None
