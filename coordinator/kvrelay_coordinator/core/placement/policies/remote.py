"""`--route remote`"""

from kvrelay_coordinator.core.lifecycle.demand import Demand
from kvrelay_coordinator.core.lifecycle.plan import RouteReason
from kvrelay_coordinator.core.placement.policy import Candidate, Policy


class Remote(Policy):
    """Hands off whenever it can, however short the prompt."""

    hands_off_short = True
    handoff_reason = RouteReason.ROUTE_REMOTE

    def rank(self, candidate: Candidate, demand: Demand) -> tuple[float, ...]:
        return not candidate.hands_off, *super().rank(candidate, demand)
