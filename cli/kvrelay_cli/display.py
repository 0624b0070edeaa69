"""Text for people at a terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from kvrelay import HostStatus, Model, Progress, Stream, Trace


def size(count: float) -> str:
    """Bytes, in the unit that suits them."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def figure(value: float) -> str:
    """A measured number, to about three digits."""
    return (
        f"{value:,.0f}"
        if abs(value) >= 100 or float(value).is_integer()
        else f"{value:.{1 if abs(value) >= 10 else 3}f}"
    )


def printable(text: str) -> str:
    """Replaces control characters, so that a model or a peer cannot steer the terminal."""
    return "".join(
        "\ufffd" if (c < " " or "\x7f" <= c < "\xa0") and c not in "\n\t" else c for c in text.replace("\r", "")
    )


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligns rows in columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def figures(title: str, columns: Mapping[str, Mapping[str, float]]) -> str:
    """A table with a row for each figure, and a column for each server. A server may lack some figures."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(figure(each[name]) if name in each else "-" for each in columns.values())] for name in names]
    return table([[title, *columns], *rows]) + "\n"


def _model_row(model: Model) -> list[object]:
    status = "failed" if model.failure and model.status == "unloaded" else model.status or "-"
    status += f" {model.load_progress:.0%}" if status == "loading" else ""
    pool = f"{model.cells_used / model.cells:.0%}" if model.cells else "-"
    offered = [size(model.size_bytes), len(model.hosts)] if model.hosts else ["-", "-"]
    return [model.name, status, model.workers, model.running, model.queued, pool, *offered, ", ".join(model.aliases)]


def models(listed: Sequence[Model]) -> str:
    """A table of models, and below it why any of them could not be loaded."""
    heading = ["MODEL", "STATUS", "WORKERS", "RUNNING", "QUEUED", "POOL", "SIZE", "HOSTS", "ALIASES"]
    failures = [printable(f"{model.name} could not be loaded: {model.failure}") for model in listed if model.failure]
    return "\n".join([table([heading, *map(_model_row, listed)]), *failures])


def _host_row(host: HostStatus) -> list[object]:
    held = [each.name if each.state == "loaded" else f"{each.name} ({each.state})" for each in host.models]
    return [host.id, host.address, host.state, host.models_max, host.detail or ", ".join(held) or "-"]


def hosts(listed: Sequence[HostStatus]) -> str:
    return table([["HOST", "ADDRESS", "STATE", "MAX", "MODELS"], *map(_host_row, listed)])


class ProgressBar:
    """Shows a request's progress on a terminal's standard error, until its first token."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._closed = not sys.stderr.isatty()

    def __call__(self, progress: Progress) -> None:
        if self._closed:
            return
        if self._bar is None:
            self._bar = tqdm(leave=False)
        self._bar.set_description(progress.phase, refresh=False)
        if progress.phase == "loading":
            self._bar.total, self._bar.n, self._bar.unit = 100, round(100 * progress.load_progress), "%"
        else:
            self._bar.total, self._bar.n, self._bar.unit = progress.total_tokens, progress.done_tokens, " tokens"
        self._bar.refresh()

    def close(self) -> None:
        self._closed = True
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def show_answer(stream: Stream, bar: ProgressBar) -> None:
    """Prints the text as it comes. Reasoning goes to standard error, so that a pipe gets only the answer."""
    try:
        for delta in stream:
            bar.close()
            for text, output in ((delta.reasoning, sys.stderr), (delta.text, sys.stdout)):
                print(printable(text) if output.isatty() else text, end="", file=output, flush=True)
    finally:
        bar.close()
    print()


def trace_report(trace: Trace, n_tokens: int) -> str:
    """How a request was served, as a table."""
    rows: list[tuple[str, str]] = [("route", f"{trace.route} ({trace.route_reason}), {trace.attempts} attempt(s)")]
    rows.append(("prompt", f"{trace.prompt_tokens} tokens, {trace.cached_tokens} of them cached"))
    if trace.route == "remote":
        rows.append((trace.prefill_worker, f"evaluated {trace.prefill_evaluated} prompt tokens"))
    rows.append((trace.decode_worker, f"evaluated {trace.decode_evaluated} prompt tokens and wrote {n_tokens} tokens"))
    if receipt := trace.receipt:
        rows.append(("state moved", f"{size(trace.state_bytes)}, as {size(trace.wire_bytes)} on the wire"))
        rows.append(
            ("receipt", f"{receipt.sections} sections, {receipt.n_tokens} tokens, next position {receipt.next_pos}")
        )
        rows.append(("", f"digest {receipt.digest}, last page {receipt.last_page_key}"))
        rows.append(("", "agrees with the request and the sender's manifest"))
    if trace.moves:
        rows.append(("moved", f"{trace.moves} time(s) while it ran, with its state"))
    rows += [("fallback", f"{item.reason} on {item.worker}: {item.detail}") for item in trace.fallbacks]
    phases = f"tokenize {trace.tokenize_ms:.0f}, queue {trace.queue_ms:.0f}, prefill {trace.prefill_ms:.0f}"
    rows.append(
        ("first token", f"{trace.first_token_ms:.0f} ms ({phases}, transfer after prefill {trace.transfer_ms:.0f})")
    )
    speed = f", {(n_tokens - 1) / trace.decode_ms * 1000:.1f} tokens/s" if n_tokens > 1 and trace.decode_ms else ""
    rows.append(("decode", f"{trace.decode_ms:.0f} ms{speed}"))
    return table(rows)
