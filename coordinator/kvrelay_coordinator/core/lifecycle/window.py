"""A request's rotating window: its settings, and which tokens a window is built from."""

from typing import NamedTuple

import numpy as np

from kvrelay.errors import InvalidRequestError
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.cuts import Cuts, Tokens
from kvrelay_common.limits import MIN_RECENT_TOKENS
from kvrelay_coordinator.core.cluster.catalog import Binding


class Window(NamedTuple):
    """A context of `size` tokens, of which the first `keep` never rotate out."""

    size: int
    keep: int

    def check(self) -> None:
        if self.size < MIN_RECENT_TOKENS:
            raise InvalidRequestError(
                f"window must be 0 (off) or at least {MIN_RECENT_TOKENS}, not {self.size}", field="window"
            )
        most = self.size - MIN_RECENT_TOKENS
        if not 0 <= self.keep <= most:
            raise InvalidRequestError(
                f"keep must be from 0 to {most}, to leave {MIN_RECENT_TOKENS} tokens of a window of {self.size}, "
                f"not {self.keep}",
                field="keep",
            )

    def fit(self, tokens: Tokens) -> Tokens:
        """The kept tokens and the most recent ones. A tile of an image that either cut would split is dropped."""
        if len(tokens) <= self.size:
            return tokens
        cuts = Cuts(tokens)
        keep = cuts.floor(self.keep)
        return np.concatenate([tokens[:keep], tokens[cuts.ceil(len(tokens) - (self.size - keep)) :]])


def window_of(asked: pb.Window, default: Window, binding: Binding) -> Window | None:
    """The checked window of a request, or None if it has none."""
    size = asked.size if asked.HasField("size") else min(default.size, binding.context_tokens)
    if not size:
        if asked.keep:
            raise InvalidRequestError("keep needs a window", field="keep")
        return None
    window = Window(size, asked.keep if asked.HasField("keep") else max(min(default.keep, size - MIN_RECENT_TOKENS), 0))
    window.check()
    if binding.no_rotation:
        raise InvalidRequestError(f"{binding.model} takes no window: {binding.no_rotation}", field="window")
    if size > binding.context_tokens:
        message = f"window must be at most the context length, {binding.context_tokens}"
        raise InvalidRequestError(message, field="window")
    return window
