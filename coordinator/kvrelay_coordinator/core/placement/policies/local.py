"""`--route local`"""

from kvrelay_coordinator.core.placement.policy import Policy


class Local(Policy):
    """Never hands off: the decode worker evaluates every prompt."""

    hands_off = False
