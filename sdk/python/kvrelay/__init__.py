"""The kvrelay SDK. It needs only grpcio and protobuf."""

from kvrelay._credentials import CredentialOptions
from kvrelay._requests import ChatOptions, GenerateOptions
from kvrelay.async_client import AsyncClient, AsyncStream
from kvrelay.client import Client, Stream
from kvrelay.cluster import LocalCluster
from kvrelay.errors import (
    AttemptsExhaustedError,
    AuthenticationError,
    CancelledError,
    ClusterStartError,
    ConfigurationError,
    ContextLengthError,
    DeadlineExceededError,
    IncompatibleStateError,
    InvalidRequestError,
    KvrelayError,
    ModelNotFoundError,
    OverloadedError,
    PermissionDeniedError,
    RequestTooLargeError,
    UnavailableError,
)
from kvrelay.state_file import inspect_state
from kvrelay.types import (
    Choice,
    Completion,
    Delta,
    Link,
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
    "AuthenticationError",
    "CancelledError",
    "ChatOptions",
    "Choice",
    "Client",
    "ClusterStartError",
    "Completion",
    "ConfigurationError",
    "ContextLengthError",
    "CredentialOptions",
    "DeadlineExceededError",
    "Delta",
    "GenerateOptions",
    "IncompatibleStateError",
    "InvalidRequestError",
    "KvrelayError",
    "Link",
    "LoadedState",
    "LocalCluster",
    "Model",
    "ModelNotFoundError",
    "OverloadedError",
    "PermissionDeniedError",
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
