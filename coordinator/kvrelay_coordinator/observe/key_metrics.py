"""What each key has used, and the calls that were turned away. A key's label is its name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto

from prometheus_client.core import Metric

from kvrelay.errors import OverloadedError
from kvrelay_common.keys import NO_KEY, OPERATOR, UNNAMED, Key
from kvrelay_common.metrics import counter
from kvrelay_common.security import Security
from kvrelay_coordinator.core.cluster.catalog import names_of
from kvrelay_coordinator.observe.record import ENDINGS, Record, UsedTokens


class Refusal(StrEnum):
    """Why a call was turned away."""

    INVALID_API_KEY = auto()
    PERMISSION_DENIED = auto()
    MODEL = auto()
    MAX_RUNNING = auto()
    TOKENS_PER_MINUTE = auto()
    OVERLOADED = auto()


class KeyMetrics:
    """Counts by the key's name, so the counts outlast a reload of the keys."""

    def __init__(self, security: Security) -> None:
        self._security = security
        self._requests: Counter[tuple[str, str]] = Counter()
        self._tokens: Counter[tuple[str, str, str]] = Counter()
        self._refusals: Counter[tuple[str, str]] = Counter()

    def refused(self, key: Key, reason: Refusal) -> None:
        self._refusals[key.name, reason] += 1

    def ended(self, record: Record) -> None:
        self._requests[record.key.name, record.ending] += 1
        if record.total("attempts"):
            for kind, n_tokens in record.used_tokens()._asdict().items():
                self._tokens[record.key.name, record.model, kind] += n_tokens
        if record.outcome == OverloadedError.code:
            self.refused(record.key, Refusal.OVERLOADED)

    def read(self, models: Sequence[str]) -> Iterator[Metric]:
        """Every key's series start at zero, since Prometheus misses the first event of one that does not."""
        security = self._security
        keys = [NO_KEY, *([OPERATOR] if security.node.token or security.mutual else [])]
        keys += [*([UNNAMED] if security.keys else []), *security.named_keys.values()]
        requests = {(key.name, ending): 0 for key in keys for ending in ENDINGS}
        refusals = {(key.name, str(reason)): 0 for key in keys for reason in Refusal}
        usable = [(key.name, model) for key in keys for model in models if key.lists(names_of(model))]
        tokens = {(*pair, kind): 0 for pair in usable for kind in UsedTokens._fields}
        yield counter("kvrelay_key_requests", "Requests that ended.", {**requests, **self._requests}, "key", "outcome")
        yield counter("kvrelay_key_tokens", "Their tokens.", {**tokens, **self._tokens}, "key", "model", "kind")
        yield counter("kvrelay_refusals", "Calls turned away.", {**refusals, **self._refusals}, "key", "reason")
