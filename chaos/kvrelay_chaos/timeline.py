"""Draws a history as SVG: faults, requests and memory over one time axis."""

from collections.abc import Iterable, Mapping
from html import escape

from kvrelay_chaos.history import Fault, Healed, Incident, Memory, Record, Request
from kvrelay_common.faults import Reason

_LEFT, _RIGHT, _TOP, _ROW, _CHART = 110, 120, 70, 18, 150
_PIXELS_PER_S, _MIN_WIDTH, _MAX_WIDTH = 20, 900, 6000
_INK, _FAINT = "#222", "#ddd"
_REQUESTS = {
    "handed off": "#9cc3e4",
    "local": "#b8dcb0",
    "fell back": "#f0b050",
    "cancelled": "#c8c8c8",
    "excused": "#8a6d3b",
    "failed": "#7b1fa2",
    "wrong": "#d32f2f",
}
_LANES = {"process": "#e8a09a", "network": "#c5b3e6", "state": "#2a8c82", "host": "#f2d16b", "reload": "#a5d6e8"}
_LINES = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f")
_SHOWN_SILENCE_S = 0.25


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = _INK, size: int = 11) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}" font-size="{size}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str = "") -> str:
    shape = f'x="{x:.1f}" y="{y:.1f}" width="{max(width, 1):.1f}" height="{height}" fill="{colour}"'
    return f"<rect {shape}><title>{escape(tip)}</title></rect>" if tip else f"<rect {shape}/>"


def _category(request: Request, verdicts: Mapping[str, str]) -> str:
    if request.name in verdicts:
        return verdicts[request.name]
    if request.outcome != "answered":
        return "cancelled" if request.outcome == "cancelled" else "excused"
    # The worker with other weights has no partner, and says so with every answer.
    if any(set(answer.fallbacks) - {Reason.FINGERPRINT_MISMATCH} for answer in request.answers):
        return "fell back"
    return "handed off" if request.answers[0].route == "remote" else "local"


class _Canvas:
    def __init__(self, end_s: float, clients: int) -> None:
        self.end_s = max(end_s, 1.0)
        self.span = min(max(self.end_s * _PIXELS_PER_S, _MIN_WIDTH), _MAX_WIDTH)
        labels = [*_LANES, "", *(f"client {client}" for client in range(clients)), "probes"]
        self.rows = {label: _TOP + index * _ROW for index, label in enumerate(labels)}
        self.bottom = _TOP + (len(labels) + 1) * _ROW + _CHART
        self.parts = [_text(_LEFT - 8, y + 12, label, "end") for label, y in self.rows.items() if label]
        step_s = next((step for step in (1, 5, 10, 30, 60, 600) if step * self.span / self.end_s >= 60), 3600)
        for second in range(0, int(self.end_s) + 1, step_s):
            self.rule(second, _FAINT)
            self.parts.append(_text(self.x(second), self.bottom + 16, f"{second} s", "middle"))

    def x(self, at_s: float) -> float:
        return _LEFT + at_s / self.end_s * self.span

    def rule(self, at_s: float, colour: str, label: str = "", tip: str = "") -> None:
        self.parts.append(_box(self.x(at_s), _TOP - 4, 1, self.bottom - _TOP + 4, colour, tip))
        if label:
            self.parts.append(_text(self.x(at_s), _TOP - 8, label, "middle", colour))

    def fault(self, fault: Fault) -> None:
        x, y, width = self.x(fault.start_s), self.rows[fault.lane], self.x(fault.end_s) - self.x(fault.start_s)
        self.parts.append(_box(x, y + 1, max(width, 2), _ROW - 3, _LANES[fault.lane], f"{fault.kind}: {fault.target}"))
        if (room := int(width / 5)) >= 4:
            self.parts.append(_text(x + 2, y + 12, fault.kind.replace("coordinator", "co")[:room], size=9))

    def request(self, request: Request, category: str) -> None:
        y = self.rows["probes" if request.kind == "probe" else f"client {request.client}"]
        fallbacks = " ".join(sorted({reason for answer in request.answers for reason in answer.fallbacks}))
        x, tip = self.x(request.start_s), f"{request.name} {request.kind} {category} {fallbacks}"
        self.parts.append(_box(x, y + 1, self.x(request.end_s) - x - 0.5, _ROW - 3, _REQUESTS[category], tip))
        for start_s, end_s in (silence for answer in request.answers for silence in answer.silences):
            if end_s - start_s >= _SHOWN_SILENCE_S:
                self.parts.append(_box(self.x(start_s), y + 7, self.x(end_s) - self.x(start_s), 2, _INK))

    def memory(self, samples: list[Memory]) -> None:
        peak = max((sample.rss_bytes for sample in samples), default=1)
        self.parts.append(_text(_LEFT - 8, self.bottom - _CHART + 4, f"RSS {peak >> 20} MiB", "end"))
        self.parts.append(_text(_LEFT - 8, self.bottom, "0", "end"))
        lives: dict[tuple[str, int], list[str]] = {}
        for sample in samples:
            point = f"{self.x(sample.at_s):.1f},{self.bottom - sample.rss_bytes / peak * _CHART:.1f}"
            lives.setdefault((sample.node, sample.pid), []).append(point)
        nodes = sorted({node for node, _ in lives})
        step = min(14, (_CHART + 20) / max(len(nodes), 1))
        for index, node in enumerate(nodes):
            colour = _LINES[index % len(_LINES)]
            self.parts.append(
                _text(_LEFT + self.span + 10, self.bottom - _CHART + 8 + step * index, node, colour=colour)
            )
            for points in (points for (owner, _), points in lives.items() if owner == node):
                self.parts.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}"/>')

    def heading(self, title: str) -> None:
        self.parts.append(_text(_LEFT, 20, title, size=14))
        for index, (label, colour) in enumerate([*_REQUESTS.items(), ("stream paused", _INK)]):
            x, (y, height) = _LEFT + index * 100, (36, 2) if colour == _INK else (31, 12)
            self.parts += [_box(x, y, 12, height, colour), _text(x + 16, 41, label)]


def draw(records: Iterable[Record], verdicts: Mapping[str, str], title: str, end_s: float, clients: int) -> str:
    canvas, samples = _Canvas(end_s, clients), []
    for record in records:
        match record:
            case Request():
                canvas.request(record, _category(record, verdicts))
            case Fault(landed=True):
                canvas.fault(record)
            case Memory():
                samples.append(record)
            case Healed():
                canvas.rule(record.at_s, _INK, "healed")
            case Incident():
                canvas.rule(record.at_s, _REQUESTS["wrong"], record.kind, record.detail)
    canvas.memory(samples)
    canvas.heading(title)
    width, height = _LEFT + canvas.span + _RIGHT, canvas.bottom + 30
    size = f'width="{width:.0f}" height="{height}" font-family="DejaVu Sans, Verdana, sans-serif"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', _box(0, 0, width, height, "#fff"), *canvas.parts]
    return "\n".join([*parts, "</svg>\n"])
