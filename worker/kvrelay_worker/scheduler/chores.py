"""The engine thread's work between steps: commands from the event loop, and state work that a step left for later."""

import threading
from collections import deque
from collections.abc import Callable, Hashable

Chore = Callable[[], object]


class Chores:
    """A queue that keeps each job's chores in order, while jobs take turns. A long restore then holds up no other."""

    def __init__(self) -> None:
        # The job whose turn it is comes first.
        self._by_job: dict[Hashable, deque[Chore]] = {}
        self._changed = threading.Condition()
        self.closed = False

    def add(self, job: Hashable, chore: Chore) -> None:
        """Queues a chore. Any thread may call it."""
        with self._changed:
            self._by_job.setdefault(job, deque()).append(chore)
            self._changed.notify()

    def close(self) -> None:
        """Ends a `take` that waits."""
        with self._changed:
            self.closed = True
            self._changed.notify()

    def take(self, *, wait: bool) -> Chore | None:
        """The next chore of the job whose turn it is, if there is any."""
        with self._changed:
            while wait and not self._by_job and not self.closed:
                self._changed.wait()
            if not self._by_job:
                return None
            job = next(iter(self._by_job))
            chores = self._by_job.pop(job)
            chore = chores.popleft()
            if chores:
                self._by_job[job] = chores
            return chore
