"""Errors in OpenAI's shape, and in Anthropic's on its routes."""

from typing import Any

from kvrelay.errors import AttemptsExhaustedError, ContextLengthError, InvalidRequestError, KvrelayError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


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


def anthropic_body(error: KvrelayError) -> dict[str, Any]:
    status, message = error.http_status, error.message
    if isinstance(error, ContextLengthError):
        # Claude Code compacts its conversation when it reads these words.
        sizes = f"{error.prompt_tokens} tokens > {error.context_tokens} maximum"
        message = f"prompt is too long: {sizes if error.prompt_tokens and error.context_tokens else message}"
    elif error.field and not message.startswith(error.field):
        message = f"{error.field}: {message}"
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def body_on(path: str, error: KvrelayError) -> dict[str, Any]:
    return anthropic_body(error) if path.startswith("/v1/messages") else body(error)


def headers(error: KvrelayError) -> dict[str, str]:
    if isinstance(error, AttemptsExhaustedError):
        # OpenAI's SDKs repeat a 500 unless told not to, and this request may be what kills the workers.
        return {"x-should-retry": "false"}
    return {"retry-after": "1"} if error.http_status in (429, 503) else {}
