"""Errors in OpenAI's shape."""

from typing import Any

from kvrelay.errors import AttemptsExhaustedError, InvalidRequestError, KvrelayError


class NoSuchRouteError(InvalidRequestError):
    code = "not_found"
    http_status = 404


class WrongMethodError(InvalidRequestError):
    code = "method_not_allowed"
    http_status = 405


def body(error: KvrelayError) -> dict[str, Any]:
    status = error.http_status
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": error.field or None, "code": error.code}}


def headers(error: KvrelayError) -> dict[str, str]:
    if isinstance(error, AttemptsExhaustedError):
        # OpenAI's SDKs repeat a 500 unless told not to, and this request may be what kills the workers.
        return {"x-should-retry": "false"}
    return {"retry-after": "1"} if error.http_status in (429, 503) else {}
