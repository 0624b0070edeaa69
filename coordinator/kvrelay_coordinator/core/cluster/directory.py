"""All the workers, arranged so that placement need not look at each of them."""

import bisect
from collections.abc import Iterable, Sequence

from kvrelay_common.pages import PAGE_TOKENS
from kvrelay_coordinator.core.cluster.index import Holders
from kvrelay_coordinator.core.cluster.prompt import Keys
from kvrelay_coordinator.core.cluster.workers import Profile, WorkerView

# Workers with one profile, ready or not. It is never empty, so its first worker can stand for it.
Group = list[WorkerView]


class Directory:
    """Finds workers by their address, by their profile, and by the pages that they have cached."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.views: list[WorkerView] = []
        # Grows whenever the groups or the size classes may have changed.
        self.revision = 0
        self._holders: Holders = {}
        self._by_address: dict[str, WorkerView] = {}
        self._groups: list[Group] = []
        self._limits: list[int] = []
        self._arranged_revision = 0
        for address in addresses:
            self.add(address)

    def add(self, address: str) -> WorkerView:
        self.show(view := WorkerView(address, self._holders, self._revise))
        return view

    def show(self, view: WorkerView) -> None:
        self.views.append(view)
        self._by_address[view.address] = view
        self._revise()

    def hide(self, view: WorkerView) -> None:
        """Removes the worker. A request may still remember its address."""
        view.lost()
        if self._by_address.pop(view.address, None):
            self.views.remove(view)
        for other in self.views:
            other.link_backoffs.pop(view.address, None)
        self._revise()

    def find(self, addresses: Iterable[str]) -> list[WorkerView]:
        """The workers at these addresses, less those that have left."""
        return [self._by_address[address] for address in addresses if address in self._by_address]

    def holders(self, keys: Keys) -> tuple[int, set[str]]:
        """The longest prefix of whole pages that any worker has cached, in tokens, and the addresses that have it."""
        for n_pages in range(keys.whole_pages, 0, -1):
            if addresses := self._holders.get(keys.boundaries[n_pages]):
                return n_pages * PAGE_TOKENS, addresses
        return 0, set()

    def groups(self) -> list[Group]:
        self._arrange()
        return self._groups

    def size_class(self, n_tokens: int) -> int:
        """A number that two lengths share if no worker's context length or prefill cap lies between them."""
        self._arrange()
        return bisect.bisect_left(self._limits, n_tokens)

    def _revise(self) -> None:
        self.revision += 1

    def _arrange(self) -> None:
        if self._arranged_revision == self.revision:
            return
        groups: dict[Profile, Group] = {}
        for view in self.views:
            groups.setdefault(view.profile, []).append(view)
        self._groups = list(groups.values())
        self._limits = sorted({view.context_tokens for view in self.views} | {p.max_prefill_tokens for p in groups})
        self._arranged_revision = self.revision
