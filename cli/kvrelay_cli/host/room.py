"""Decides which models a host has loaded. It does no I/O and reads no clock.

The caller records what it learns in the models and tenants, calls `step`, and makes each process follow its tenant.
"""

import enum
from dataclasses import dataclass

from kvrelay_cli.host.config import OnDemandConfig

_LEAST_TURN_S, _TURN_LOADS = 10.0, 4
# A model that is in constant use is still idle between two requests. It keeps its room for this long, or for this
# share of its loading time.
_LEAST_LINGER_S, _LINGER_LOADS = 0.5, 0.25
_FIRST_RESTART_S, _MOST_RESTART_S = 1.0, 30.0
# A worker that dies after running for this long is not in a loop of crashes.
_STEADY_S = 60.0


class Need(enum.IntEnum):
    """As Want.Need in host.proto. The greatest of several counts."""

    NONE = 0
    SPARE = 1
    WAITING = 2


class Leaving(enum.StrEnum):
    """Why a worker retires."""

    ROOM = "another model needs its room"
    IDLE = "it is idle"
    ASKED = "an operator asked for that"
    REPLACED = "its files have changed"
    WITHDRAWN = "its file has gone"
    DRAINED = "the host is draining"


class Trouble(enum.Enum):
    """What may be done about a failed load."""

    # Nothing, until something changes.
    REFUSED = enum.auto()
    # It may fit beside fewer models.
    TOO_LARGE = enum.auto()
    # The worker was killed, or lost its port or its file. It gets a second try.
    ACCIDENT = enum.auto()


@dataclass(eq=False)
class Model:
    """An offered model."""

    name: str
    version: object
    # It has no refusal, and its files stand still.
    loadable: bool = True
    withdrawn: bool = False
    # The version that is known to load, and so may replace a running worker.
    proven: object = None
    # What the coordinators want: None if none of them names it.
    need: Need | None = None
    held_weights: frozenset[str] = frozenset()
    # The host's own want, which lasts until the model has loaded or failed.
    own_need: Need = Need.NONE
    # Since when it has been waiting for room.
    queued_s: float | None = None
    failure: str = ""
    exit_code: int = 0
    load_s: float = 0.0
    # After a load that did not fit: the most workers there may be, its own included.
    most_workers: int | None = None
    had_accident: bool = False
    restart_delay_s: float = 0.0
    not_before_s: float = 0.0

    def forgive(self) -> None:
        self.failure, self.exit_code, self.most_workers, self.had_accident = "", 0, None, False
        self.restart_delay_s = self.not_before_s = 0.0


@dataclass(eq=False)
class Tenant:
    """A worker process. It takes up room from its start until it has ended."""

    model: Model
    version: object
    started_s: float
    # How many workers there were with it, when it started.
    crowd: int
    ready_s: float | None = None
    used_s: float = 0.0
    weights: str = ""
    busy: bool = False
    # The worker has said that it takes no more work.
    is_draining: bool = False
    leaving: Leaving | None = None
    stopping: bool = False

    @property
    def is_serving(self) -> bool:
        return self.ready_s is not None and not self.leaving

    @property
    def is_held(self) -> bool:
        return self.weights in self.model.held_weights

    @property
    def should_drain(self) -> bool:
        return bool(self.leaving) and (self.is_draining or not self.is_held)


class Room:
    """A host's models, and the workers that take up its room."""

    def __init__(self, config: OnDemandConfig) -> None:
        self._config = config
        self.models: dict[str, Model] = {}
        self.tenants: list[Tenant] = []
        self.draining = False
        # No worker could start now, so none is started, and none is given up for another.
        self.paused = False

    def tenants_of(self, model: Model) -> list[Tenant]:
        return [tenant for tenant in self.tenants if tenant.model is model]

    def stale_tenant(self, model: Model) -> Tenant | None:
        """The worker that serves an earlier version of the model."""
        return next(
            (each for each in self.tenants_of(model) if each.is_serving and each.version != model.version), None
        )

    def load(self, model: Model) -> None:
        model.forgive()
        if not self._has_current_tenant(model):
            model.own_need = Need.WAITING

    def unload(self, model: Model) -> None:
        model.own_need = Need.NONE
        for tenant in self.tenants_of(model):
            tenant.leaving = Leaving.ASKED

    def loaded(self, tenant: Tenant, weights: str, now_s: float) -> None:
        model = tenant.model
        tenant.weights, tenant.ready_s, tenant.used_s = weights, now_s, now_s
        model.load_s, model.own_need = now_s - tenant.started_s, Need.NONE
        model.most_workers, model.had_accident = None, False
        for other in self.tenants_of(model):
            if other is not tenant:
                other.leaving = Leaving.REPLACED

    def ended(self, tenant: Tenant, now_s: float, *, trouble: Trouble, reason: str, exit_code: int) -> None:
        """Frees the tenant's room. The arguments after `now_s` matter only if it was still loading."""
        model = tenant.model
        self.tenants.remove(tenant)
        if tenant.leaving:
            return
        if tenant.ready_s is not None:
            delay_s = 0.0 if now_s - tenant.ready_s > _STEADY_S else 2 * model.restart_delay_s
            model.restart_delay_s = min(max(delay_s, _FIRST_RESTART_S), _MOST_RESTART_S)
            model.not_before_s, model.own_need = now_s + model.restart_delay_s, max(model.own_need, Need.SPARE)
        elif tenant.version != model.version or not model.loadable or self.paused:
            pass  # it says nothing about the model as it now is
        elif trouble is Trouble.TOO_LARGE and tenant.crowd > 1:
            model.most_workers = tenant.crowd - 1
        elif trouble is Trouble.ACCIDENT and not model.had_accident:
            model.had_accident, model.not_before_s = True, now_s + _FIRST_RESTART_S
        else:
            self.fail(model, reason, exit_code)

    def fail(self, model: Model, reason: str, exit_code: int = 0) -> None:
        model.failure, model.exit_code, model.own_need = reason, exit_code, Need.NONE

    def step(self, now_s: float) -> None:
        """Adds the tenants that are to start, and marks those that are to leave or stop."""
        for tenant in self.tenants:
            if tenant.busy or tenant.model.need is not None:
                tenant.used_s = now_s
            self._check_tenancy(tenant, now_s)
        queue = self._queue(now_s)
        if not self.paused:
            self._give_room(queue, now_s)
        for tenant in self.tenants:
            is_empty = tenant.ready_s is None or (tenant.is_draining and not tenant.busy)
            tenant.stopping |= bool(tenant.leaving) and is_empty

    def _check_tenancy(self, tenant: Tenant, now_s: float) -> None:
        idle_limit_s = self._config.idle_unload
        if self.draining:
            tenant.leaving = Leaving.DRAINED
        elif tenant.model.withdrawn:
            tenant.leaving = Leaving.WITHDRAWN
        elif tenant.is_serving and idle_limit_s and now_s - tenant.used_s >= idle_limit_s:
            tenant.leaving = Leaving.IDLE

    def _has_current_tenant(self, model: Model) -> bool:
        """Whether a worker is loading the model, or serves it as it now is."""
        staying = [tenant for tenant in self.tenants_of(model) if not tenant.leaving]
        return any(tenant.ready_s is None or tenant.version == model.version for tenant in staying)

    def _claim(self, model: Model) -> Need:
        """How much the model needs a new worker."""
        if self.draining or model.withdrawn or model.failure or self._has_current_tenant(model):
            return Need.NONE
        if self.stale_tenant(model):
            return Need.WAITING if model.proven == model.version else Need.NONE
        return max(model.need or Need.NONE, model.own_need)

    def _queue(self, now_s: float) -> list[Model]:
        """The models that may load now, in the order in which they get room."""
        for model in self.models.values():
            if not self._claim(model):
                model.queued_s = None
            elif model.queued_s is None:
                model.queued_s = now_s
        queued = [model for model in self.models.values() if model.queued_s is not None]
        able = [model for model in queued if model.loadable and model.not_before_s <= now_s]
        return sorted(able, key=lambda model: (-self._claim(model), model.queued_s))

    def _give_room(self, queue: list[Model], now_s: float) -> None:
        n_ahead = 0
        for model in queue:
            limit = min(self._config.most_workers, model.most_workers or self._config.most_workers)
            if not n_ahead and (tenant := self._reprievable(model)):
                tenant.leaving, model.queued_s, model.own_need = None, None, Need.NONE
            elif not n_ahead and len(self.tenants) < limit:
                self.tenants.append(Tenant(model, model.version, started_s=now_s, crowd=len(self.tenants) + 1))
                model.queued_s = None
            else:
                self._make_room(model, limit - n_ahead, now_s)
                n_ahead += 1

    def _reprievable(self, model: Model) -> Tenant | None:
        """Its worker that is retiring for a model which no longer needs the room."""
        retiring = (each for each in self.tenants_of(model) if each.leaving is Leaving.ROOM and not each.stopping)
        return next((each for each in retiring if each.version == model.version), None)

    def _make_room(self, model: Model, limit: int, now_s: float) -> None:
        """Retires workers until fewer than `limit` stay, as far as the model's need allows."""
        if stale := self.stale_tenant(model):
            stale.leaving, model.own_need = Leaving.REPLACED, Need.WAITING
            return
        is_waiting = self._claim(model) is Need.WAITING
        serving = sorted((each for each in self.tenants if each.is_serving), key=lambda each: each.used_s)
        for tenant in serving:
            least_idle_s = self._linger_s(tenant) if is_waiting else max(self._turn_s(tenant), self._linger_s(tenant))
            # A retiring worker's streams may run for long, so an idle model's room is the quicker way.
            n_lasting = sum(not each.leaving or each.busy or each.is_held for each in self.tenants)
            if n_lasting >= limit and now_s - tenant.used_s >= least_idle_s:
                tenant.leaving = Leaving.ROOM
        # First see whether a model that is between two requests turns out to be idle.
        if not is_waiting or now_s - (model.queued_s or 0.0) < max(map(self._linger_s, serving), default=0.0):
            return
        for tenant in sorted(serving, key=lambda each: each.ready_s or 0.0):
            n_staying = sum(not each.leaving for each in self.tenants)
            if n_staying >= limit and now_s - (tenant.ready_s or 0.0) >= self._turn_s(tenant):
                tenant.leaving = Leaving.ROOM

    def _linger_s(self, tenant: Tenant) -> float:
        return max(_LEAST_LINGER_S, _LINGER_LOADS * tenant.model.load_s)

    def _turn_s(self, tenant: Tenant) -> float:
        if self._config.turn is not None:
            return self._config.turn
        return max(_LEAST_TURN_S, _TURN_LOADS * tenant.model.load_s)
