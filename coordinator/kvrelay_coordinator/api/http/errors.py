"""Errors in OpenAI's shape, and in Anthropic's or llama-server's on their routes."""

import math
from typing import Any

from kvrelay.errors import (
    AttemptsExhaustedError,
    ContextLengthError,
    InvalidRequestError,
    KvrelayError,
    ModelLoadError,
    RateLimitError,
)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_LLAMA_TYPES = {401: "authentication_error", 403: "permission_error", 503: "unavailable_error"}
# The routes without /v1 that are not only llama-server's.
_OWN_PATHS = ("/tokenize", "/detokenize", "/ready", "/metrics", "/live/state")


class NoSuchRouteError(InvalidRequestError):
    code = "not_found"
    http_status = 404


class WrongMethodError(InvalidRequestError):
    code = "method_not_allowed"
    http_status = 405


def body(error: KvrelayError) -> dict[str, Any]:
    status = error.http_status
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    detail: dict[str, Any] = {"message": error.message, "type": kind, "param": error.field or None, "code": error.code}
    if isinstance(error, ContextLengthError) and error.context_tokens:
        detail |= {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context_tokens}
    return {"error": detail}


def llama_body(error: KvrelayError) -> dict[str, Any]:
    """OpenAI's shape, with the types and the words that llama-server's clients look for."""
    told = body(error)
    if isinstance(error, ContextLengthError):
        message = f"the request exceeds the available context size: {error.message}"
        told["error"] |= {"type": "exceed_context_size_error", "message": message}
    elif kind := _LLAMA_TYPES.get(error.http_status):
        told["error"]["type"] = kind
    return told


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
    """An error in the shape of the API that `path` belongs to."""
    if path.startswith("/v1/messages"):
        return anthropic_body(error)
    return body(error) if path.startswith("/v1/") or path in _OWN_PATHS else llama_body(error)


def headers(error: KvrelayError) -> dict[str, str]:
    if isinstance(error, AttemptsExhaustedError):
        # OpenAI's SDKs repeat a 500 unless told not to, and this request may be what kills the workers.
        return {"x-should-retry": "false"}
    if isinstance(error, ModelLoadError):
        return {"x-should-retry": "false"}
    if isinstance(error, RateLimitError):
        wait_s = error.retry_after_s
        more = {"retry-after-ms": str(math.ceil(wait_s * 1000))} if wait_s else {"x-should-retry": "false"}
        return {"retry-after": str(max(math.ceil(wait_s), 1)), **more}
    return {"retry-after": "1"} if error.http_status in (429, 503) else {}
