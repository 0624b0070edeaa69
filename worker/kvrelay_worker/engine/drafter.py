"""A draft model or an MTP head, whose sequences follow the target's token for token.

It numbers its own positions, one for each token, and reads a filler in place of an image's cells. Tokens that the
target has taken wait in a backlog until a draft or an export needs them, so a stream that does not draft costs little.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvrelay_common.pace import EFFICIENT_CHUNK
from kvrelay_common.pages import START, Position
from kvrelay_worker.engine.context import Blob, Context, Logits, Rows, Run
from kvrelay_worker.engine.engine import Engine

_FILLER = 0


@dataclass
class _Follower:
    next_pos: Position = START
    backlog: list[int] = field(default_factory=list)
    # For a head: the target's hidden row of the token before the backlog, and then of each token in it.
    rows: list[Rows] = field(default_factory=list)
    # Tokens that a draft has evaluated, and that the target is just about to take.
    ahead: int = 0


class Drafter:
    """Proposes the next tokens of each slot that it follows."""

    def __init__(self, target: Engine, own: Engine | Context, digest: str, *, head: bool) -> None:
        """`own` is a bare context for a head that reads the target's cells, and so has none of its own."""
        self._target, self._head, self.digest = target, head, digest
        self.engine = own if isinstance(own, Engine) else None
        self.context = own.context if isinstance(own, Engine) else own
        self.row_bytes = 4 * self.context.hidden_width * head
        self._n_vocab = min(target.vocabulary.size, (self.engine or target).vocabulary.size)
        self._followers: dict[int, _Follower] = {}
        if head:
            target.context.give_hidden()

    def begin(self, slot: int) -> None:
        """Starts to follow a slot, which must be empty."""
        self._followers[slot] = _Follower(rows=[np.zeros(self.context.hidden_width, np.float32)] * self._head)

    def follows(self, slot: int) -> bool:
        return slot in self._followers

    def clear(self, slot: int) -> bool:
        self._followers.pop(slot, None)
        return self.engine is None or self.engine.clear(slot)

    def note(self, runs: Sequence[Run]) -> None:
        """Adds the runs that the target has just evaluated to their slots' backlogs."""
        end = 0
        for run in runs:
            start, end = end, end + len(run.tokens)
            if follower := self._followers.get(run.sequence):
                known = [token if 0 <= token < self._n_vocab else _FILLER for token in run.tokens[follower.ahead :]]
                follower.backlog += known
                if self._head:
                    rows = list(self._target.context.hidden_rows(start, end))
                    follower.rows = rows if follower.ahead else follower.rows + rows
                follower.ahead = 0
                if len(follower.backlog) >= EFFICIENT_CHUNK and not run.drafted:
                    self.catch_up(run.sequence)

    def take_back(self, slot: int, count: int) -> None:
        """Forgets the last `count` tokens: drafts that the target has dropped."""
        if follower := self._followers.get(slot):
            del follower.backlog[-count:], follower.rows[-count:]

    def _take_backlog(self, slot: int, count: int, *then: int) -> Run:
        follower = self._followers[slot]
        tokens = [*follower.backlog[:count], *then]
        hidden = np.stack(follower.rows[: len(tokens)]) if self._head else None
        run = Run(slot, tokens, follower.next_pos, bool(then), hidden=hidden)
        del follower.backlog[:count], follower.rows[:count]
        follower.next_pos = Position(follower.next_pos + len(tokens))
        return run

    def catch_up(self, slot: int) -> None:
        while count := len(self._followers[slot].backlog):
            run = self._take_backlog(slot, min(count, (self.engine or self._target).batch_tokens))
            if self.engine:
                self.engine.evaluate([run])

    def first_logits(self, last: Mapping[int, tuple[int, Position]]) -> tuple[list[Run], list[Logits | None]]:
        """Evaluates, by slot, the token that the target is about to take at that position."""
        waiting = sum(len(self._followers[slot].backlog) + 1 for slot in last)
        runs = []
        for slot, (token, position) in last.items():
            if self.engine is None or waiting > self.engine.batch_tokens:
                self.catch_up(slot)
            follower = self._followers[slot]
            run = self._take_backlog(slot, len(follower.backlog), token if token < self._n_vocab else _FILLER)
            runs.append(run if self.engine else run._replace(position=position))
            follower.ahead = 1
        return runs, self.context.evaluate(runs)

    def propose(self, last: Mapping[int, tuple[int, Position]], counts: Mapping[int, int]) -> dict[int, list[int]]:
        """The likeliest tokens after each slot's `last`. The target must evaluate that token next."""
        drafts: dict[int, list[int]] = {slot: [] for slot in last}
        runs, rows = self.first_logits(last)
        longer, engine = [slot for slot in last if counts[slot] > 1], self.engine
        marks = {slot: engine.export_checkpoint(slot) for slot in longer} if engine and engine.needs_checkpoint else {}
        while runs:
            following, end = [], 0
            for run, row in zip(runs, rows, strict=True):
                assert row is not None
                end += len(run.tokens)
                (draft := drafts[run.sequence]).append(int(row[: self._n_vocab].argmax()))
                if len(draft) < counts[run.sequence]:
                    # A head without cells drafts every token from one position.
                    position = Position(run.position + (len(run.tokens) if engine else 0))
                    hidden = self.context.hidden_rows(end - 1, end) if self._head else None
                    following.append(Run(run.sequence, draft[-1:], position, True, hidden=hidden))
            if runs := following:
                rows = self.context.evaluate(runs)
        if engine:
            for slot in longer:
                engine.truncate(slot, self._followers[slot].next_pos, marks.get(slot))
        return drafts

    def forget(self, slot: int, keep: int, recent: int) -> None:
        """Drops all but so many of the first and of the last tokens."""
        if self.engine and (follower := self._followers.get(slot)):
            self.catch_up(slot)
            moved = self.engine.forget(slot, Position(keep), Position(follower.next_pos - recent))
            follower.next_pos = Position(follower.next_pos - moved)

    def export_row(self, slot: int) -> Blob:
        """The hidden row of the last token, which is in neither context's state. A draft model has none."""
        return self._followers[slot].rows[-1].astype("<f4").view(np.uint8) if self._head else np.empty(0, np.uint8)

    def restored(self, slot: int, n_tokens: int, row: Blob) -> None:
        self._followers[slot] = _Follower(Position(n_tokens), rows=[np.frombuffer(row.tobytes(), "<f4")] * self._head)
