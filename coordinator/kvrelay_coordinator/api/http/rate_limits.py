"""A key's limits as OpenAI's x-ratelimit headers."""

import math
from collections.abc import Mapping

from kvrelay_coordinator.requests.teams.quotas import Standing

HEADERS = [f"x-ratelimit-{part}-{what}" for what in ("requests", "tokens") for part in ("limit", "remaining", "reset")]


def _duration(seconds: float) -> str:
    """As Go writes one, which is what OpenAI sends: 0s, 120ms, 8.64s, 6m0s."""
    minutes, ms = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{ms / 1000:g}s"
    return f"{ms}ms" if 0 < ms < 1000 else f"{ms / 1000:g}s"


def headers(standings: Mapping[str, Standing]) -> dict[str, str]:
    told = {}
    for what, standing in standings.items():
        told[f"x-ratelimit-limit-{what}"] = str(standing.limit)
        told[f"x-ratelimit-remaining-{what}"] = str(standing.remaining)
        told[f"x-ratelimit-reset-{what}"] = _duration(standing.reset_s)
    return told
