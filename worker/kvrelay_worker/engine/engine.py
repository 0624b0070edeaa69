"""The model as the scheduler sees it: numbered slots whose state can be advanced, exported, imported and cleared.

One thread makes all calls. Slots share one context, or with `exact` have one each.
"""

import math
from collections.abc import Sequence

import numpy as np

from kvrelay_common.pages import PAGE_TOKENS, Position, fingerprint_digest, text_position
from kvrelay_worker.engine import remote, scan
from kvrelay_worker.engine.context import Blob, Context, Logits, Run
from kvrelay_worker.engine.families import Dense, Whole, family_of, has_own_memory
from kvrelay_worker.engine.layout import EngineOptions, fingerprint_of, lay_out
from kvrelay_worker.engine.pickers import sampling_threads
from kvrelay_worker.engine.shifting import shifts_cleanly
from kvrelay_worker.engine.weights import Weights
from kvrelay_worker.errors import EngineError, ModelError

_CANARY_TOKENS = 4
# How much longer llama.cpp takes to copy a tiny piece of state than to count it.
_COPY_TO_COUNT_RATIO = 60
# What a run of K and V of one layer costs on its way from a lender, beside the round trip.
_LENT_LAYER_S = 150e-6


class Engine:
    """A model and its contexts, addressed by slot."""

    # The only one, unless the engine is exact.
    context: Context

    def __init__(
        self, weights: Weights, weights_digest: str, options: EngineOptions, head_of: "Engine | None" = None
    ) -> None:
        """With `head_of`, this engine runs the MTP head that drafts for that one."""
        if weights.is_encoder:
            raise ModelError(f"{weights.architecture} models cannot generate text: they embed or rerank")
        self.options = options
        self.weights, self.vocabulary = weights, weights.vocabulary
        self.sampling_threads = sampling_threads(options.threads, weights.vocabulary_size, on_gpu=bool(weights.gpus))
        self.slots, self.exact = options.slots, options.exact
        layout, family = lay_out(weights, options), family_of(weights, head=head_of is not None)
        self.pool_tokens = layout.context_tokens * layout.contexts
        self.slot_tokens = min(layout.context_tokens, options.most_slot_tokens or layout.context_tokens)
        self.batch_tokens = min(layout.shape.batch_tokens, layout.shape.cells)
        if weights.has_tensor("position_embd.weight"):  # llama.cpp aborts on a position that it has no row for
            self.slot_tokens = min(self.slot_tokens, weights.trained_tokens)
            self.batch_tokens = min(self.batch_tokens, weights.trained_tokens)
        # The longest chunk that may have a row of logits for each token.
        self.scored_tokens = min(layout.shape.outputs, self.batch_tokens)
        self._slots_per_context = options.slots // layout.contexts
        # First, while there is memory for its trial.
        self.shifts = not (options.exact or head_of or has_own_memory(weights)) and shifts_cleanly(
            weights, layout.shape
        )
        target = head_of.context if head_of else None
        self._memories = [family(Context(weights, layout.shape, target)) for _ in range(layout.contexts)]
        self.context = self._memories[0].context
        self.needs_checkpoint = family.needs_checkpoint
        self.fingerprint = fingerprint_of(weights, weights_digest, options, family.name)
        self.fingerprint_digest = fingerprint_digest(self.fingerprint)
        self._measure_state()

    def add_to_fingerprint(self, part: str, value: str) -> None:
        self.fingerprint[part] = value
        self.fingerprint_digest = fingerprint_digest(self.fingerprint)

    def close(self) -> None:
        for memory in self._memories:
            memory.context.close()

    def _locate(self, slot: int) -> tuple[Dense, int]:
        index, sequence = divmod(slot, self._slots_per_context)
        return self._memories[index], sequence

    def _measure_state(self) -> None:
        """Learns the sizes of this model's state, so that a peer's claim of any other size is refused unread."""
        self._run_canary(0)
        memory, sequence = self._locate(0)
        one, two = (len(memory.export_page(sequence, 0, end)) for end in (1, 2))
        self._page_token_bytes, self._page_base_bytes = two - one, 2 * one - two
        self._cell_bytes = scan.cell_bytes_of(memory.export_page(sequence, 0, 2))
        self._canary_checkpoint_bytes = len(memory.export_checkpoint(sequence))
        memory.context.wipe(zero=False)
        # Whether each checkpoint holds the state of all the tokens before it, so that sending several seldom pays.
        self.checkpoints_grow = isinstance(memory, Whole) and not self.weights.is_recurrent
        if self.checkpoints_grow:
            self._state_sizes = self._measure_growth(PAGE_TOKENS)  # compressed caches grow in steps
        elif self.weights.is_hybrid and self.weights.window_tokens:  # only the window's part of it grows
            token_bytes, rest_bytes = self._measure_growth(1)
            self._state_sizes = self._page_token_bytes, rest_bytes + token_bytes * self.weights.window_tokens
        else:
            window = max(self.weights.window_tokens // _CANARY_TOKENS, 1)
            self._state_sizes = self._page_token_bytes, self._canary_checkpoint_bytes * window * self.needs_checkpoint

    def _measure_growth(self, span: int) -> tuple[int, int]:
        """What a token adds to a checkpoint, and the rest of its size, measured at `span` tokens and twice that."""
        memory, sequence = self._locate(0)
        sizes, span = [], min(span, self.batch_tokens, memory.context.shape.cells // 2)
        for start in (0, span):
            memory.context.evaluate([Run(sequence, [0] * span, text_position(start), False)])
            sizes.append(memory.checkpoint_bytes(sequence))
        memory.context.wipe(zero=False)
        return (sizes[1] - sizes[0]) // span, max(2 * sizes[0] - sizes[1], 0)

    def _run_canary(self, slot: int) -> None:
        tokens = [index % self.vocabulary.size for index in range(_CANARY_TOKENS)]
        memory, sequence = self._locate(slot)
        (row,) = memory.context.evaluate([Run(sequence, tokens, text_position(0), True)])
        if row is None or not np.isfinite(row).all():
            raise EngineError("a short test prompt gives non-finite logits: the weights or the back end are faulty")

    def page_bytes(self, n_tokens: int) -> int:
        return self._page_base_bytes + n_tokens * self._page_token_bytes

    def state_sizes(self) -> tuple[int, int]:
        """The bytes that each token adds to a handoff, and roughly those that its checkpoint has besides."""
        return self._state_sizes

    def max_checkpoint_bytes(self, n_tokens: int) -> int:
        """A bound on a checkpoint's size. It grows no faster than its sequence, and a recurrent one not at all."""
        if self.weights.window_tokens and self._page_token_bytes:
            n_tokens = min(n_tokens, self.weights.window_tokens)
        elif self.weights.is_recurrent or self._page_token_bytes:
            n_tokens = 0
        return self._canary_checkpoint_bytes * (n_tokens // _CANARY_TOKENS + 2)

    def is_finite(self, blob: Blob, *, checkpoint: bool) -> bool:
        weights = self.weights
        if not checkpoint:
            return scan.is_finite(blob, self._cell_bytes, attention=True, recurrent=False)
        if not (self._page_token_bytes or weights.is_recurrent):
            return True  # a layout of the model's own
        recurrent = weights.is_recurrent or weights.is_hybrid
        return scan.is_finite(blob, self._cell_bytes, attention=bool(weights.window_tokens), recurrent=recurrent)

    def evaluate(self, runs: Sequence[Run]) -> list[Logits | None]:
        """As Context.evaluate, where each run's `sequence` is a slot, and no slot comes twice."""
        if len(self._memories) == 1:
            return self._memories[0].context.evaluate(runs)
        return [self._memories[run.sequence].context.evaluate([run._replace(sequence=0)])[0] for run in runs]

    def export_page(self, slot: int, start: int, end: int, out: Blob | None = None) -> Blob:
        """The attention state of the positions from `start` up to `end`, in `out` or in a new array."""
        memory, sequence = self._locate(slot)
        return memory.export_page(sequence, start, end, out)

    def slow_export_s(self, slot: int, start: int, end: int) -> float:
        """Roughly what scattered cells would add to the time of `export_page`.

        Without flash attention V is transposed, and llama.cpp copies each run of cells of each of its rows apart.
        On lenders each run costs a round trip, and without flash attention each row of it does.
        """
        memory, sequence = self._locate(slot)
        lent = [remote.lent[name] for name in self.weights.gpus if name in remote.lent]
        if lent and self.options.kv_offload and self._page_token_bytes:
            if not self.options.flash_attention:
                return math.inf
            run_s = sum(device.round_trip_s() for device in lent) + self.weights.layers * _LENT_LAYER_S
            return max(memory.page_runs(sequence, start, end) - 1, 0) * run_s
        if self.options.flash_attention:
            return 0.0
        return _COPY_TO_COUNT_RATIO * memory.count_page_s(sequence, start, end)

    def import_page(self, slot: int, blob: Blob, start: int, end: int, keep: int) -> None:
        memory, sequence = self._locate(slot)
        memory.import_page(sequence, blob, start, end, keep)

    def checkpoint_bytes(self, slot: int) -> int:
        memory, sequence = self._locate(slot)
        return memory.checkpoint_bytes(sequence)

    def export_checkpoint(self, slot: int, out: Blob | None = None) -> Blob:
        memory, sequence = self._locate(slot)
        return memory.export_checkpoint(sequence, out)

    def import_checkpoint(self, slot: int, blob: Blob) -> None:
        weights = self.weights
        only_recurrent = weights.is_recurrent or (
            weights.is_hybrid and self._page_token_bytes and not weights.window_tokens
        )
        if only_recurrent and scan.recurrent_cells(blob) != 1:
            raise EngineError("a checkpoint must hold exactly one recurrent state")
        memory, sequence = self._locate(slot)
        memory.import_checkpoint(sequence, blob)

    def forget(self, slot: int, start: Position, end: Position) -> int:
        """Drops the cells at those positions, which are not the last. Returns how far the later ones moved back."""
        memory, sequence = self._locate(slot)
        if not memory.context.remove(sequence, start, end):
            raise EngineError(f"llama.cpp cannot drop positions {start} to {end - 1}")
        if not self.shifts:
            return 0
        memory.context.shift(sequence, end, start - end)
        return end - start

    def truncate(self, slot: int, position: Position, checkpoint: Blob | None = None) -> None:
        """Goes back to `position`. Where the family needs one, with the checkpoint that was taken there."""
        memory, sequence = self._locate(slot)
        if checkpoint is not None:  # first: the other order is silently wrong on hybrids
            memory.import_checkpoint(sequence, checkpoint)
        if not memory.context.remove(sequence, position, -1):
            raise EngineError(f"llama.cpp cannot go back to position {position}")

    def holds_cells(self, slot: int, n_tokens: int) -> bool:
        """Whether the slot has exactly that many cells. This shows a gap in the middle, as its positions do not."""
        memory, sequence = self._locate(slot)
        return memory.attention_bytes(sequence) == self.page_bytes(n_tokens)

    def next_pos(self, slot: int) -> Position:
        memory, sequence = self._locate(slot)
        return Position(memory.context.positions(sequence).stop)

    def repack(self, slot: int) -> None:
        """With `exact`: lays a sliding window out as a restore would, since the order of cells affects rounding."""
        if self.exact and self.weights.window_tokens:
            memory, sequence = self._locate(slot)
            blob = memory.context.read(sequence)
            memory.context.wipe(zero=False)
            memory.context.write(sequence, blob)

    def clear(self, slot: int) -> bool:
        """Empties the slot, and returns whether it is now provably empty."""
        memory, sequence = self._locate(slot)
        if self.exact:
            memory.context.wipe(zero=False)  # this also rewinds the search for free cells
        else:
            memory.context.remove(sequence)
        return memory.is_empty(sequence)

    def context_slots(self, slot: int) -> range:
        """The slots that `scrub` and `rebuild` of this one empty."""
        first = slot - slot % self._slots_per_context
        return range(first, first + self._slots_per_context)

    def scrub(self, slot: int) -> None:
        """Zeroes the slot's whole context and shows that it computes again."""
        context = self._locate(slot)[0].context
        context.wipe(zero=True)
        self._run_canary(slot)
        context.wipe(zero=False)

    def rebuild(self, slot: int) -> None:
        self._locate(slot)[0].context.rebuild()
        self.scrub(slot)
