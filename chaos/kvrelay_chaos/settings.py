"""What one run is asked to do. The flags of `kvrelay chaos` have the same names."""

from dataclasses import dataclass

# On tiny models rounding moves a logit by at most 0.0024, and a wrong state by at least 0.069.
TINY_TOLERANCE = 0.005


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of one run."""

    seed: int = 0
    # The faults go on until all three are reached.
    duration: float = 60.0
    requests: int = 1
    faults: int = 1
    # Without a model, the run writes a tiny one of this family.
    model: str | None = None
    family: str = "llama"
    exact: bool = False
    # A worker's --speculate, "draft" for a model that drafts for itself, or "off". By default, ngram unless exact.
    speculate: str | None = None
    # A tiny model gets a tiny projector by itself.
    mmproj: str | None = None
    # Names from faults.KINDS. Empty means all.
    only: tuple[str, ...] = ()
    prefill: int = 2
    decode: int = 2
    clients: int = 8
    threads: int = 1
    same_weights: bool = False
    worker_timeout: float = 2.0
    # The longest wait for any one thing that a sound cluster does by itself.
    patience: float = 120.0
    # A name from sabotage.DEFENCES.
    sabotage: str | None = None
    # Each host has room for one model, and all offer one model more than they have room for.
    hosts: int = 0
    # They hold the first decode worker's layers.
    lenders: int = 0
    # Mutual TLS, a cluster token, named keys and lists of workers, in files that faults change.
    reloads: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether the workers run with --exact. Real weights need it, as no tolerance tells rounding from a fault."""
        return self.exact or self.model is not None

    @property
    def tolerance(self) -> float:
        return 0.0 if self.is_exact else TINY_TOLERANCE
