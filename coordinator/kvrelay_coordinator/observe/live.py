"""The cluster and its requests, as the live page shows them to one caller."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.keys import Caller
from kvrelay_coordinator.core.cluster.workers import Claim, WorkerView
from kvrelay_coordinator.core.placement.queue import Queue
from kvrelay_coordinator.observe.observer import MAX_REQUESTS, Observer
from kvrelay_coordinator.observe.rows import Json, describe_request

_WORKER_FIELDS = (
    *("id", "address", "role", "state", "model", "backend", "slots", "slots_busy", "cells", "cells_used"),
    *("cache_bytes", "disk_cache_bytes", "resets"),
)
_LINK_FIELDS = ("sender", "receiver", "address", "state", "bytes_per_s", "detail")
_LENDER_FIELDS = ("address", "state", "detail", "plain", "round_trip_s")
_PACE_TOKENS = 512
_EVERY_FIELD: dict[str, Any] = {"always_print_fields_with_no_presence": True, "preserving_proto_field_name": True}


def _describe_model(model: pb.Model) -> Json:
    return MessageToDict(model, **_EVERY_FIELD) | {"size_bytes": model.size_bytes}  # a number, not proto's string


def _describe_worker(status: pb.WorkerStatus, view: WorkerView, unstarted: set[Claim]) -> Json:
    prefill_s, step_s = view.pace.prefill_s(0, _PACE_TOKENS), view.pace.step_s
    return {name: getattr(status, name) for name in _WORKER_FIELDS} | {
        "slots_prefilling": sum(bool(claim.unread) or not claim.decodes for claim in view.claims),
        "slots_receiving": sum(not claim.unread for claim in view.claims & unstarted),
        "prefill_tokens_per_s": prefill_s and _PACE_TOKENS / prefill_s,
        "decode_tokens_per_s": step_s and 1 / step_s,
        "lenders": [
            {name: getattr(lender, name) for name in _LENDER_FIELDS} | {"devices": list(lender.devices)}
            for lender in status.lenders
        ],
    }


def describe(
    status: pb.GetStatusResponse, views: Sequence[WorkerView], queue: Queue, observer: Observer, caller: Caller
) -> Json:
    """The page's data. `status` and `views` are what the caller may see."""
    now_s, metrics = time.monotonic(), observer.metrics
    # The oldest are the ones at work; the rest wait behind them.
    running = itertools.islice(observer.running_for(caller), MAX_REQUESTS)
    unstarted = {placement.decode_claim for placement in queue.prefilling}
    return {
        "uptime_s": now_s - observer.started_s,
        "models": sorted({worker.model for worker in status.workers if worker.model} | {m.name for m in status.models}),
        "model_list": [_describe_model(model) for model in status.models],
        "hosts": [MessageToDict(host, **_EVERY_FIELD) for host in status.hosts],
        "queued": status.queued,
        "running": status.running,
        "totals": {**metrics.totals, "generated_tokens": metrics.generated_tokens, "handoffs": status.handoffs},
        "fallbacks": dict(status.fallbacks),
        "workers": [_describe_worker(*worker, unstarted) for worker in zip(status.workers, views, strict=True)],
        "links": [{name: getattr(link, name) for name in _LINK_FIELDS} for link in status.links],
        "mismatches": [
            {"sender": one.prefill_worker, "receiver": one.decode_worker, "differences": list(one.differences)}
            for one in status.mismatches
        ],
        "requests": [
            *observer.recent_for(caller),
            *(describe_request(one, one.summary(now_s), now_s) for one in running),
        ],
    }
