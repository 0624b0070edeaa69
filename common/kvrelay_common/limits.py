"""Bounds that both sides of a call rely on."""

MAX_MESSAGE_BYTES = 32 << 20
MAX_FRAME_BYTES = 1 << 20
HEARTBEAT_S = 0.5
# For a link that has not been measured: gigabit Ethernet.
ASSUMED_LINK_BYTES_PER_S = 110e6
# Of one worker's cached pages, a coordinator knows this many.
MAX_INDEXED_PAGES = 65536
# The repeat penalty looks this far back.
REPEAT_WINDOW_TOKENS = 64
# A rotating window has room for at least so many tokens beside those that it keeps.
MIN_RECENT_TOKENS = 16
# The length of an answer that has no limit.
ENDLESS_TOKENS = (1 << 31) - 1
# A slot is granted only with room for this much of its answer, or a full pool would preempt it at once.
_HEADROOM_TOKENS = 64


def cells_to_admit(n_tokens: int, tokens_to_come: int, slot_tokens: int) -> int:
    return min(n_tokens + min(tokens_to_come, _HEADROOM_TOKENS), slot_tokens)
