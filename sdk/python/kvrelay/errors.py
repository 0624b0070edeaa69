"""Every error of kvrelay, with its gRPC and HTTP status. Servers raise these, and the SDK raises them again."""

from collections.abc import Iterable
from typing import Any, ClassVar

import grpc

from kvrelay.v1 import inference_pb2 as pb

_DETAIL_KEY = "kvrelay-error-bin"
# gRPC drops a call whose metadata outgrows 8 KiB, and the message travels there twice, once percent-encoded.
_MAX_MESSAGE_BYTES = 1200


class KvrelayError(Exception):
    """The base of all errors. `field` names the part of the request at fault, where there is one."""

    code: ClassVar[str] = "internal"
    grpc_status: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL
    http_status: ClassVar[int] = 500

    def __init__(self, message: str, *, field: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.field = field


class InvalidRequestError(KvrelayError):
    """The request is wrong, and would fail again."""

    code = "invalid_request"
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT
    http_status = 400


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for an answer.

    `prompt_tokens` is how many were needed, or a lower bound, and `context_tokens` how many fit. Zero is unknown.
    """

    code = "context_length_exceeded"

    def __init__(self, message: str, *, field: str = "", prompt_tokens: int = 0, context_tokens: int = 0) -> None:
        super().__init__(message, field=field)
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens


class RequestTooLargeError(InvalidRequestError):
    """The request has more bytes than a server accepts."""

    code = "request_too_large"
    http_status = 413


class IncompatibleStateError(InvalidRequestError):
    """A state file is intact, but no worker of this cluster can use it."""

    code = "incompatible_state"


class AuthenticationError(KvrelayError):
    """The API key, or the cluster token, is missing or wrong."""

    code = "invalid_api_key"
    grpc_status = grpc.StatusCode.UNAUTHENTICATED
    http_status = 401


class PermissionDeniedError(KvrelayError):
    """An operator's call was made without the cluster's credential."""

    code = "permission_denied"
    grpc_status = grpc.StatusCode.PERMISSION_DENIED
    http_status = 403


class ModelNotFoundError(KvrelayError):
    """No worker serves the model named."""

    code = "model_not_found"
    grpc_status = grpc.StatusCode.NOT_FOUND
    http_status = 404


class OverloadedError(KvrelayError):
    """The coordinator's queue is full. Try again shortly."""

    code = "overloaded"
    grpc_status = grpc.StatusCode.RESOURCE_EXHAUSTED
    http_status = 429


class RateLimitError(OverloadedError):
    """The API key is at one of its limits.

    `retry_after_s` is how long to wait. It is zero for a request that is too large for the key at any time.
    """

    code = "rate_limit_exceeded"

    def __init__(self, message: str, *, field: str = "", retry_after_s: float = 0.0) -> None:
        super().__init__(message, field=field)
        self.retry_after_s = retry_after_s


class UnavailableError(KvrelayError):
    """No coordinator answers, or no worker could take the request in time."""

    code = "unavailable"
    grpc_status = grpc.StatusCode.UNAVAILABLE
    http_status = 503


class TransferInterruptedError(UnavailableError):
    """A worker gave up saving or loading state, through no fault of the request. The SDK tries again by itself."""

    code = "transfer_interrupted"


class ModelLoadError(UnavailableError):
    """A host could not load the model. It is not tried again until its files change, or an operator asks."""

    code = "model_load_failed"


class AttemptsExhaustedError(KvrelayError):
    """Attempt after attempt failed. The request itself may be the cause, so think before sending it again."""

    code = "attempts_exhausted"
    grpc_status = grpc.StatusCode.ABORTED


class DeadlineExceededError(KvrelayError):
    """The caller's time limit passed."""

    code = "deadline_exceeded"
    grpc_status = grpc.StatusCode.DEADLINE_EXCEEDED
    http_status = 504


class CancelledError(KvrelayError):
    """The call was cancelled."""

    code = "cancelled"
    grpc_status = grpc.StatusCode.CANCELLED
    http_status = 499


class ClusterStartError(KvrelayError):
    """A LocalCluster did not come up."""

    code = "cluster_start"


class ConfigurationError(KvrelayError):
    """A key, a certificate or another setting cannot be used."""

    code = "configuration"


_GENERAL = (
    AuthenticationError,
    PermissionDeniedError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
    AttemptsExhaustedError,
    DeadlineExceededError,
    CancelledError,
)
_BY_STATUS = {kind.grpc_status: kind for kind in _GENERAL}
_SPECIFIC = (IncompatibleStateError, ModelLoadError, RequestTooLargeError, TransferInterruptedError)
_BY_CODE = {kind.code: kind for kind in (*_GENERAL, *_SPECIFIC)}


def to_rpc_status(error: KvrelayError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """The code, details and trailing metadata with which a server ends a call."""
    message = error.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    detail = pb.Error(code=error.code, message=message, field=error.field[:200])
    if isinstance(error, ContextLengthError):
        detail.prompt_tokens, detail.context_tokens = error.prompt_tokens, error.context_tokens
    if isinstance(error, RateLimitError):
        detail.retry_after_s = error.retry_after_s
    return error.grpc_status, message, ((_DETAIL_KEY, detail.SerializeToString()),)


def _detail(error: grpc.RpcError) -> pb.Error | None:
    metadata: Iterable[Any] = error.trailing_metadata() or ()
    return next((pb.Error.FromString(value) for key, value in metadata if key == _DETAIL_KEY), None)


def is_transport_error(error: grpc.RpcError) -> bool:
    """Whether the connection failed, as opposed to a server refusing the call."""
    # A server that is stopping cancels its calls, and a proxy may reset a stream.
    reset = error.code() is grpc.StatusCode.INTERNAL and "RST_STREAM" in (error.details() or "")
    broken = reset or error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    return broken and _detail(error) is None


def from_rpc_error(error: grpc.RpcError) -> KvrelayError:
    """The typed error for a failed call, whether a kvrelay server or gRPC itself ended it."""
    if detail := _detail(error):
        if detail.code == ContextLengthError.code:
            sizes = {"prompt_tokens": detail.prompt_tokens, "context_tokens": detail.context_tokens}
            return ContextLengthError(detail.message, field=detail.field, **sizes)
        if detail.code == RateLimitError.code:
            return RateLimitError(detail.message, field=detail.field, retry_after_s=detail.retry_after_s)
        return _BY_CODE.get(detail.code, KvrelayError)(detail.message, field=detail.field)
    details = error.details() or error.code().name
    # gRPC reports an oversized message with the status that also means a full queue.
    if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return RequestTooLargeError(details)
    return _BY_STATUS.get(error.code(), KvrelayError)(details)
