"""Counts the tokens that each caller and each request has been served, so that the least served can go next.

Shares form a tree for each model and priority: a tier, its callers, and their requests. A share exists only while it
has a job that waits or runs. A newcomer starts level with the others, so that time away earns no credit.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvrelay_coordinator.core.lifecycle.demand import Demand


@dataclass(eq=False, slots=True)
class Share:
    """A tier, a caller or a request."""

    name: Hashable
    # The number of its first request, which breaks ties.
    number: int
    # It never falls, which lanes rely on.
    served_tokens: float = 0.0
    # Its jobs that wait, and those that hold a slot.
    n_waiting: int = 0
    n_running: int = 0
    members: dict[Hashable, "Share"] = field(default_factory=dict)
    # What each member would have been served if all had had the same. It is where a newcomer starts.
    level_tokens: float = 0.0

    @property
    def rank(self) -> tuple[float, int]:
        return self.served_tokens, self.number

    def member(self, name: Hashable, number: int) -> "Share":
        """Finds or makes a member that is about to wait. If it has not been waiting, it is brought up to the level."""
        if (member := self.members.get(name)) is None:
            member = self.members[name] = Share(name, number)
        if not member.n_waiting:
            member.served_tokens = max(member.served_tokens, self.level_tokens)
        return member


class TierName(NamedTuple):
    priority: int
    model: str


class Account(NamedTuple):
    """The three shares that one job counts against."""

    tier: Share
    caller: Share
    request: Share

    def charge(self, n_tokens: int) -> None:
        tier, caller, request = self
        request.served_tokens += n_tokens
        caller.served_tokens += n_tokens
        caller.level_tokens += n_tokens / (len(caller.members) or 1)
        tier.level_tokens += n_tokens / (len(tier.members) or 1)

    def set_level(self) -> None:
        """Notes that it is the least served of those that wait, so that nobody who comes later starts below it."""
        tier, caller, request = self
        tier.level_tokens = max(tier.level_tokens, caller.served_tokens)
        caller.level_tokens = max(caller.level_tokens, request.served_tokens)


class Shares:
    """All the tiers. Each job is counted once with `open`, and then with `count` until nothing is left of it."""

    def __init__(self) -> None:
        self.tiers: dict[TierName, Share] = {}

    def open(self, demand: Demand, request_number: int) -> Account:
        """Counts a job as waiting."""
        name = TierName(demand.priority, demand.binding.model)
        if (tier := self.tiers.get(name)) is None:
            tier = self.tiers[name] = Share(name, request_number)
        caller = tier.member(demand.caller, request_number)
        account = Account(tier, caller, caller.member(request_number, request_number))
        self.count(account, waiting=1)
        return account

    def count(self, account: Account, *, waiting: int = 0, running: int = 0) -> None:
        """Adds to the account's numbers of jobs, and drops those of its shares that have none left."""
        tier, caller, _ = account
        owners: tuple[dict[Any, Share], ...] = self.tiers, tier.members, caller.members
        for share, owner in zip(account, owners, strict=True):
            share.n_waiting += waiting
            share.n_running += running
            if not share.n_waiting and not share.n_running:
                del owner[share.name]
