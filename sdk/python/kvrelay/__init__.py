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
    IncompatibleStateError,
    InvalidRequestError,
    KvrelayError,
    ModelNotFoundError,
    OverloadedError,
    RequestTooLargeError,
    UnavailableError,
)
from kvrelay.state_file import inspect_state
from kvrelay.types import (
    Choice,
    Completion,
    Delta,
    LoadedState,
    Model,
    Progress,
    StateInfo,
    Status,
    ToolCall,
    Trace,
    WorkerStatus,
)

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
    "IncompatibleStateError",
    "InvalidRequestError",
    "KvrelayError",
    "LoadedState",
    "LocalCluster",
    "Model",
    "ModelNotFoundError",
    "OverloadedError",
    "Progress",
    "RequestTooLargeError",
    "StateInfo",
    "Status",
    "Stream",
    "ToolCall",
    "Trace",
    "UnavailableError",
    "WorkerStatus",
    "inspect_state",
]
