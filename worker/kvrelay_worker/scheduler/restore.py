"""The one way by which state enters a slot, whether it comes from a peer or from a cache.

Pages come in order, then the checkpoint, then the logits. Nothing is recorded in the job before `seal`.
"""

from typing import NamedTuple

import numpy as np

from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.cuts import Cuts
from kvrelay_common.faults import Fault, Reason
from kvrelay_common.pages import Chain, child_key, page_start
from kvrelay_worker.engine.packer import Packer
from kvrelay_worker.errors import EngineError
from kvrelay_worker.scheduler.jobs import Job, Load
from kvrelay_worker.state.sections import CHECKPOINT, LOGITS, PAGE, Header, Section, digest_of


class Inspected(NamedTuple):
    """A section, and what a pass over its bytes found."""

    section: Section
    digest: bytes
    # What is wrong with its values, if its digest is right.
    fault: Fault | None


def inspect(packer: Packer, section: Section) -> Inspected:
    """Does the part of a restore's checks that reads every byte. It needs no engine, so any thread may call it."""
    header, digest, fault = section.header, digest_of(section.data), None
    try:
        is_state = digest == header.digest and header.kind != LOGITS
        if is_state and not packer.is_finite(section.data, checkpoint=header.kind == CHECKPOINT):
            fault = Fault(Reason.NON_FINITE_STATE, f"{header} holds NaN or infinity")
    except EngineError as error:
        fault = Fault(Reason.RESTORE_FAILED, f"{header}: {error}")
    return Inspected(section, digest, fault)


def _cuts_of(header: Header, chain: Chain) -> Cuts:
    """The cuts of a page's own tokens, since a cached page may run on past those that we share with it."""
    if header.tail == chain.tail(header.n_tokens).tobytes():
        return chain.cuts
    return Cuts(np.concatenate([chain.tokens[: page_start(header.n_tokens)], np.frombuffer(header.tail, np.int32)]))


def check_length(job: Job, header: Header) -> None:
    """Raises a Fault unless this model's state has the header's length. A receiver asks before it sets memory aside."""
    packer = job.packer
    if header.kind == LOGITS:
        if header.length != (expected := 4 * packer.engine.vocabulary.size):
            raise Fault(Reason.BAD_LOGITS, f"the logits have {header.length} bytes, not {expected}")
    elif header.kind == PAGE:
        if header.length != (expected := packer.page_bytes(_cuts_of(header, job.chain), header.n_tokens)):
            raise Fault(Reason.BAD_FRAME, f"{header} has {header.length} bytes, not {expected}")
    elif header.kind != CHECKPOINT or not packer.needs_checkpoint:
        raise Fault(Reason.BAD_FRAME, f"this model has no sections of kind {header.kind}")
    elif header.length > (limit := packer.max_checkpoint_bytes(header.n_tokens)):
        raise Fault(Reason.BAD_FRAME, f"{header} has {header.length} bytes, above the limit of {limit}")


def restore(job: Job, load: Load, inspected: Inspected, *, received: bool) -> None:
    """Puts a section into the slot, or raises a Fault unless it is the sound next part of the expected state."""
    section, digest, fault = inspected
    header, packer = section.header, job.packer
    check_length(job, header)
    if digest != header.digest or len(section.data) != header.length:
        raise Fault(Reason.BAD_CHECKSUM, f"{header} does not match its digest")
    start, end = page_start(header.n_tokens), header.n_tokens
    keep = min(end, load.n_tokens) if header.kind == PAGE else end
    # Keys are chained from the fingerprint, so state of any other model or prompt fails here.
    key = (
        child_key(job.chain.key(start), np.frombuffer(header.tail, np.int32)) if start < keep <= load.n_tokens else b""
    )
    if key != header.key or not header.tail.startswith(job.chain.tail(keep).tobytes()):
        raise Fault(Reason.BAD_FRAME, f"{header} is not part of the expected prompt")
    if fault:
        raise fault

    try:
        if header.kind == PAGE:
            if start != load.paged_tokens:
                raise Fault(Reason.BAD_FRAME, f"{header} does not follow token {load.paged_tokens}")
            packer.import_page(job.slot, section.data, _cuts_of(header, job.chain), end, keep)
            load.paged_tokens, load.last_page_key = keep, key
        elif header.kind == CHECKPOINT and end < load.n_tokens:
            pass  # an earlier checkpoint, which travels along for the cache
        elif load.paged_tokens != load.n_tokens or end != load.n_tokens or load.logits:
            raise Fault(Reason.BAD_FRAME, f"{header} is out of order")
        elif header.kind == CHECKPOINT:
            packer.import_checkpoint(job.slot, section.data)
            load.checkpoint = section
        elif not np.isfinite(section.data.view("<f4")).all():
            raise Fault(Reason.NON_FINITE_LOGITS, "the trailing logits are not finite")
        else:
            load.logits = section
    except EngineError as error:
        raise Fault(Reason.RESTORE_FAILED, f"{header}: {error}") from None
    if received:
        load.received_digests.append(digest)
        load.received_bytes += len(section.data)


def seal(job: Job, load: Load, *, ends_prompt: bool) -> wpb.StateSummary:
    """Checks that the state is whole, records it in the job, and says what was observed."""
    if load.paged_tokens != load.n_tokens or (job.packer.needs_checkpoint and not load.checkpoint):
        raise Fault(Reason.TRUNCATED, f"the state ends early, with {load.paged_tokens} of {load.n_tokens} tokens paged")
    if not load.logits and (load.n_tokens == len(job.tokens) or ends_prompt):
        raise Fault(Reason.BAD_LOGITS, "the trailing logits are missing")
    try:
        job.packer.seal(job.slot, job.chain.cuts, load.n_tokens, load.checkpoint.data if load.checkpoint else None)
    except EngineError as error:
        raise Fault(Reason.RESTORE_FAILED, str(error)) from None
    job.n_tokens, job.next_pos = load.paged_tokens, job.chain.cuts.position(load.paged_tokens)
    return wpb.StateSummary(
        fingerprint=job.work.fingerprint,
        n_tokens=job.n_tokens,
        next_pos=job.next_pos,
        last_page_key=load.last_page_key,
        digests=load.received_digests,
        state_bytes=load.received_bytes,
    )
