"""A host's settings, each declared once: see kvrelay_common.settings."""

from dataclasses import field

import click

from kvrelay_common.etcd_config import EtcdConfig
from kvrelay_common.security import Security
from kvrelay_common.settings import ADDRESS, SECONDS, setting, topic

MOST_MODELS = 64


@topic("Models on demand")
class OnDemandConfig:
    """The settings that `kvrelay up` passes on to its host."""

    models_dir: str | None = setting(
        None,
        "A folder of GGUF files to offer, each under its stem. NAME.toml beside a model holds its own flags.",
        kind=click.Path(exists=True, file_okay=False),
    )
    models_max: int = setting(
        1, f"The most models loaded at once; 0 is {MOST_MODELS}. They share cores and GPUs.", within=(0, MOST_MODELS)
    )
    idle_unload: float | None = setting(
        None, "Unload a model after this long without a request. By default, or with 0, never.", kind=SECONDS
    )
    turn: float | None = setting(
        None,
        "How long a busy model keeps its room while another waits. By default 10, or 4 times its loading time.",
        kind=SECONDS,
    )
    hash_ahead: bool = setting(True, "Hash each model's files when they appear, so that no load has to.")

    @property
    def most_workers(self) -> int:
        return self.models_max or MOST_MODELS


@topic("This host")
class HostConfig(OnDemandConfig):
    listen: str = setting("127.0.0.1:50061", "Where to serve coordinators.", kind=ADDRESS)
    worker_port: int | None = setting(
        None,
        "The first of the --models-max ports on which workers listen. By default, the one after that of --listen.",
        within=(0, 65535),
    )
    advertise: str | None = setting(
        None, "What etcd lists. Other workers send state to its host, at each worker's own port.", kind=ADDRESS
    )
    id: str | None = setting(None, "The host's name, with which its workers' begin. By default, host name and port.")
    metrics: str | None = setting(
        None, "The first worker's /metrics, /health and /ready. The others take the next ports.", kind=ADDRESS
    )
    etcd: EtcdConfig | None = None
    security: Security = field(default_factory=Security)
