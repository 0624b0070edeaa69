"""What a worker tells the coordinators that watch it."""

import time

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2 as wpb
from kvrelay_common.pages import PAGE_TOKENS, short_key
from kvrelay_worker.config import WorkerConfig
from kvrelay_worker.runtime import Runtime
from kvrelay_worker.scheduler import rotation
from kvrelay_worker.state.cache import PageChanges

_FEATURES = (
    wpb.FEATURE_FULL_SAMPLING,
    wpb.FEATURE_FULL_PROMPTS,
    wpb.FEATURE_PROMPT_LOGPROBS,
    wpb.FEATURE_MOVES,
    wpb.FEATURE_PREFILL_AHEAD,
    wpb.FEATURE_FEED,
)


def describe(
    config: WorkerConfig,
    worker_id: str,
    runtime: Runtime | None,
    coordinator_id: str,
    *,
    draining: bool,
    open_calls: int,
) -> wpb.WatchResponse:
    status = pb.WorkerStatus(
        id=worker_id, address=config.advertise or "", role=config.role, source=config.model, state="loading"
    )
    if runtime is None:
        return wpb.WatchResponse(status=status, alias=config.alias or "")
    engine, scheduler = runtime.engine, runtime.scheduler
    stuck = scheduler.watchdog.is_stuck(time.monotonic())
    status.state = "stuck" if stuck else "draining" if draining else "ready"
    status.model, status.backend = runtime.model_name, ",".join(engine.weights.gpus) or "CPU"
    status.fingerprint.update(engine.fingerprint)
    status.slots, status.slots_busy = engine.slots, len(scheduler.slots.jobs)
    status.cells, status.cells_used = engine.pool_tokens, scheduler.slots.cells_used
    status.resets, status.evaluated_tokens = sum(scheduler.totals.resets.values()), scheduler.totals.evaluated_tokens
    status.cache_bytes, status.disk_cache_bytes = runtime.cache.ram_bytes, runtime.cache.disk_bytes
    status.open_calls = open_calls
    rotation_tokens, no_rotation = rotation.reach(engine)
    foreign = [job for job in scheduler.slots.jobs if job.work.coordinator_id != coordinator_id]
    return wpb.WatchResponse(
        status=status,
        foreign_slots=len(foreign),
        foreign_cells=sum(len(job.tokens) for job in foreign),
        context_tokens=engine.slot_tokens,
        n_vocab=engine.vocabulary.size,
        architecture=engine.weights.architecture,
        pace=scheduler.meter.snapshot().to_proto(),
        pinned=config.pin_role,
        link_bytes_per_s=runtime.links.speeds(),
        caches=runtime.cache.enabled,
        projector=runtime.vision.name if runtime.vision else "",
        kin=runtime.kinship.kin,
        accepts_kin=runtime.kinship.accepted,
        max_prefill_tokens=config.max_prefill or 0,
        rotation_tokens=rotation_tokens,
        no_rotation=no_rotation,
        features=_FEATURES,
    )


def add_page_changes(report: wpb.WatchResponse, changes: PageChanges) -> None:
    for key, page in changes.items():
        if page is None:
            report.pages_removed.append(short_key(key))
        elif short_tokens := page.n_tokens % PAGE_TOKENS:
            report.pages_added.add(key=short_key(key), parent=short_key(page.parent), short_tokens=short_tokens)
        else:
            report.pages_added.add(key=short_key(key))
