"""`--route auto`"""

from kvrelay_coordinator.core.placement.policy import Policy


class Auto(Policy):
    """Takes whichever workers are soonest. A role that is not pinned is only a preference."""

    crosses_roles = True
    rebalances = True
