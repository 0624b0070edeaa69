"""The kvrelay SDK. It needs only grpcio and protobuf."""

from kvrelay._requests import ChatOptions, GenerateOptions
from kvrelay.async_client import AsyncClient, AsyncStream
from kvrelay.client import Client, Stream
from kvrelay.cluster import LocalCluster
from kvrelay.errors import (
    AttemptsExhaustedError,
    CancelledError,
    ClusterStartError,
    ContextLengthError,
    DeadlineExceededError,
    InvalidRequestError,
    KvrelayError,
    ModelNotFoundError,
    OverloadedError,
    RequestTooLargeError,
    UnavailableError,
)
from kvrelay.types import Choice, Completion, Delta, Model, Progress, Status, ToolCall, Trace, WorkerStatus

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AttemptsExhaustedError",
    "CancelledError",
    "ChatOptions",
    "Choice",
    "Client",
    "ClusterStartError",
    "Completion",
    "ContextLengthError",
    "DeadlineExceededError",
    "Delta",
    "GenerateOptions",
    "InvalidRequestError",
    "KvrelayError",
    "LocalCluster",
    "Model",
    "ModelNotFoundError",
    "OverloadedError",
    "Progress",
    "RequestTooLargeError",
    "Status",
    "Stream",
    "ToolCall",
    "Trace",
    "UnavailableError",
    "WorkerStatus",
]
