"""One request as a row of the live page, and of `kvrelay requests`."""

import itertools
from collections.abc import Mapping
from typing import Any

from kvrelay.v1 import operator_pb2 as opb
from kvrelay_common.faults import Reason
from kvrelay_coordinator.core.lifecycle.tracing import MAX_FALLBACKS
from kvrelay_coordinator.observe.record import Record

Json = dict[str, Any]

_MAX_LANES = 4


def public_detail(reason: str, detail: str) -> str:
    """A fallback's detail as operators may see it. A grammar's error may quote the request, so it is left out."""
    return "" if reason == Reason.GRAMMAR_FAILED else detail


def request_info(record: Record, now_s: float) -> opb.RequestInfo:
    return opb.RequestInfo(
        id=record.request_id,
        client_request_id=record.client_request_id,
        key=record.key.name,
        model=record.model,
        api=record.api,
        phase=record.phase,
        priority=record.priority,
        prompt_tokens=record.used_tokens().prompt,
        generated_tokens=record.generated_tokens,
        age_s=now_s - record.started_s,
        workers=record.workers,
    )


def describe_request(record: Record, summary: Mapping[str, str | float], now_s: float) -> Json:
    """The summary, with the workers, fallbacks and lanes. A lane lists phases as name, worker, start and end."""

    def offset_ms(at_s: float) -> float:
        return round((at_s - record.started_s) * 1000, 2)

    fallbacks = (
        {
            "reason": fallback.reason,
            "worker": fallback.worker,
            "detail": public_detail(fallback.reason, fallback.detail),
            "choice": index,
            "at_ms": offset_ms(at_s),
        }
        for index, tracer in record.tracers.items()
        for fallback, at_s in zip(tracer.trace.fallbacks, tracer.fallbacks_s, strict=True)
    )
    return {
        "id": record.request_id,
        "started": record.started_unix_s,
        **summary,
        "workers": record.workers,
        "fallback_details": list(itertools.islice(fallbacks, MAX_FALLBACKS)),
        "lanes": [
            [(span.phase, span.worker, offset_ms(span.start_s), offset_ms(span.end_s)) for span in spans]
            for spans in record.lanes(now_s, _MAX_LANES).values()
        ],
    }
