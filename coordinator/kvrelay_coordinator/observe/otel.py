"""Decides from the standard OTEL_ variables whether to send spans. If not, nothing of OpenTelemetry is imported."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvrelay_coordinator.observe.spans import Spans

log = logging.getLogger(__name__)


def _setting(*names: str) -> str:
    return next((value for name in names if (value := os.environ.get(f"OTEL_{name}", "").strip().lower())), "")


def start_spans() -> "Spans | None":
    """Platforms set these variables for every process, so one that cannot be obeyed is a warning and no error."""
    has_endpoint = _setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    exporters = _setting("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporters == "none" or _setting("SDK_DISABLED") == "true":
        return None
    protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") or "grpc"
    if "otlp" not in exporters.replace(",", " ").split() or protocol not in ("grpc", "http/protobuf"):
        log.warning("sending no spans: only otlp by grpc or http/protobuf is known, not %s by %s", exporters, protocol)
        return None
    try:
        from kvrelay_coordinator.observe.spans import Spans

        spans = Spans(over_http=protocol != "grpc")
    except ImportError:
        log.warning("sending no spans: OTEL_ variables are set, but the extra is missing: pip install '.[otel]'")
    except (ValueError, OSError) as error:
        log.warning("sending no spans: an OTEL_ variable is wrong: %s", error)
    else:
        log.info("sending spans by OTLP, over %s", protocol)
        return spans
    return None
