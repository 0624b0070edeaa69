"""The arithmetic of a limit of tokens per minute."""

from dataclasses import dataclass


@dataclass
class Bucket:
    """Holds the tokens that were used lately, and leaks a minute's worth in a minute.

    The limit comes with each call, since it may change. The bucket can be over it, as running answers are never cut.
    """

    used_tokens: float = 0.0
    settled_s: float = 0.0

    def settle(self, limit: int, n_tokens: int, now_s: float) -> None:
        """Adds tokens that were used evenly since the last call, and takes out what has leaked meanwhile."""
        self.add(n_tokens - limit * (now_s - self.settled_s) / 60)
        self.settled_s = now_s

    def add(self, n_tokens: float) -> None:
        self.used_tokens = max(self.used_tokens + n_tokens, 0.0)

    def wait_s(self, limit: int, n_tokens: int) -> float:
        """How long it is until there is room for so many tokens."""
        return max(self.used_tokens + n_tokens - limit, 0.0) * 60 / limit
