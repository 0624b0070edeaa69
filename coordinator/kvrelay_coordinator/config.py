"""A coordinator's settings, each declared once: see kvrelay_common.settings."""

from dataclasses import dataclass, field

import click

from kvrelay.errors import ConfigurationError
from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.limits import MIN_RECENT_TOKENS
from kvrelay_common.security import Security
from kvrelay_common.settings import ADDRESS, ADDRESSES, SECONDS, Parsed, items_of, setting, topic
from kvrelay_coordinator.core.placement.policies import POLICIES


def _window(text: str) -> int:
    if 0 != (size := int(text)) < MIN_RECENT_TOKENS:
        raise ValueError(f"it must be 0 or at least {MIN_RECENT_TOKENS}")
    return size


@topic("Serving")
class ListenConfig:
    grpc: str = setting("127.0.0.1:50051", "Where to serve gRPC.", kind=ADDRESS)
    operator_grpc: str | None = setting(None, "Where to serve gRPC to callers with a node's certificate.", kind=ADDRESS)
    cors_origins: tuple[str, ...] = setting(
        (),
        "Origins whose web pages may call the HTTP API, such as https://chat.example.com, or * for all. By default "
        "only the coordinator's own page and desktop apps may; with localhost, only that page.",
        kind=Parsed("origin,...", items_of),
    )


@topic("Requests")
class RequestConfig:
    strict_models: bool = setting(
        False,
        "Refuse a request for a name that no model has. Otherwise a cluster of one model answers to any name, except "
        "those of other models that it has served.",
    )
    default_model: str | None = setting(
        None,
        "The model of a request that names none. Without --strict-models it also answers to any name that the cluster "
        "does not know, and never has.",
    )
    n_predict: int = setting(
        -1,
        "The max_tokens of a request that gives none. -1 is no limit.",
        "-n",
        within=(-1, 2**31 - 1),
    )
    seed: int = setting(-1, "The seed of a request that gives none. -1 is random.", "-s", within=(-1, 2**63 - 1))
    prefill_assistant: bool = setting(False, "A chat that ends with the assistant's message goes on from it.")
    window: int = setting(
        0, "The rotating window of a request that names none, in tokens. 0 is off.", kind=Parsed("n", _window)
    )
    keep: int = setting(4, "Leading tokens that a window keeps.", within=(0, None))
    image_hosts: tuple[str, ...] = setting(
        (),
        "Hosts from which requests' images may be fetched, such as cdn.example.com,*.example.org:8443.",
        kind=Parsed("host,...", items_of),
    )


@topic("Scheduling")
class PlacementConfig:
    route: str = setting("auto", "Hand off when it pays, whenever possible, or never.", kind=click.Choice(POLICIES))
    max_gap_ms: int = setting(250, "The longest that other requests' prompts may pause a stream.", within=(1, None))
    max_hold_ms: int = setting(
        1000,
        "The longest that a token is held back, to keep gaps even while its worker evaluates a prompt. 0 is off.",
        within=(0, None),
    )
    max_queue: int = setting(256, "Choices that may wait for a slot.", within=(0, None))
    worker_wait: float = setting(30.0, "How long a request waits while no worker is up.", kind=SECONDS)
    load_wait: float = setting(
        3600.0, "How long a request waits for its model to be loaded, by a host or on lenders.", kind=SECONDS
    )
    worker_timeout: float = setting(4.0, "Seconds of silence after which a worker counts as frozen.", within=(1, 3600))
    max_failures: int = setting(
        5, "Workers that a request may lose in a row, with no new token, before it is stopped.", within=(1, None)
    )


@dataclass(frozen=True, kw_only=True)
class FrontConfig(ListenConfig, RequestConfig, PlacementConfig):
    """How requests are taken and placed: the settings that `kvrelay up` passes on to its coordinator."""


@topic("Serving")
class CoordinatorConfig(FrontConfig):
    """All that one coordinator is told."""

    workers: tuple[str, ...] = setting(
        (), "Addresses, or DNS names that each stand for all their addresses. They may start later.", kind=ADDRESSES
    )
    expect_models: tuple[str, ...] = setting(
        (),
        "Models that may have no worker for now. Their requests wait and count in their metrics, so that an autoscaler "
        "can start one.",
        kind=Parsed("name,...", items_of),
    )
    http: str | None = setting(
        None, "Where to serve the HTTP APIs, /metrics and the live page. By default, nowhere.", kind=ADDRESS
    )
    shutdown_grace: float = setting(
        2.0, "Seconds that running requests get to finish after SIGTERM. New ones are refused at once.", kind=SECONDS
    )
    announce_when_ready: bool = setting(False, "Tell a supervisor the addresses once all workers are up.", hidden=True)
    etcd: EtcdConfig | None = None
    security: Security = field(default_factory=Security)

    def check(self) -> None:
        """Raises ConfigurationError if the coordinator would be open to more people than its operator meant."""
        for address in filter(None, (self.grpc, self.http)):
            self.security.check_front(address)
        if self.operator_grpc and not self.security.mutual:
            raise ConfigurationError("--operator-grpc needs mutual TLS: give --tls-dir")
