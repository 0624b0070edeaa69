"""Draws the medians of the loads as an SVG: a row of panels for each load, and a bar for each server."""

from collections.abc import Mapping
from typing import Any
from xml.sax.saxutils import escape

_PANELS = {
    "goodput_per_s": "goodput, requests/s (more is better)",
    "tokens_per_s": "tokens/s (more is better)",
    "first_token_p50_s": "first token p50, s",
    "gap_p99_ms": "gap p99, ms",
    "worst_gap_ms": "worst gap, ms",
}
_LABEL_WIDTH, _PANEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 130, 230, 160, 22


def _text(x: float, y: float, text: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(text)}</text>'


def draw(loads: Mapping[str, Mapping[str, Any]]) -> str:
    """The SVG of the results of `run_load`, by the loads' names."""
    parts, top = [], 24
    for load, result in loads.items():
        medians: dict[str, dict[str, float]] = result["medians"]
        parts.append(_text(10, top, load, "bold"))
        parts += [_text(10, top + _ROW_HEIGHT * row, name[:18]) for row, name in enumerate(medians, 1)]
        panels = [panel for panel in _PANELS if panel in next(iter(medians.values()))]
        for column, panel in enumerate(panels):
            left, largest = _LABEL_WIDTH + column * _PANEL_WIDTH, max(each[panel] for each in medians.values())
            parts.append(_text(left, top, _PANELS[panel], "bold"))
            for row, (name, figures) in enumerate(medians.items(), 1):
                y, width = top + _ROW_HEIGHT * row, _BAR_WIDTH * figures[panel] / (largest or 1)
                colour = "#1f6fb2" if name.startswith("kvrelay") else "#9aa3ab"
                parts.append(f'<rect x="{left}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>')
                parts.append(_text(left + width + 5, y, f"{figures[panel]:,.{0 if figures[panel] >= 100 else 2}f}"))
        top += _ROW_HEIGHT * (len(medians) + 2)
    size = f'width="{_LABEL_WIDTH + 4 * _PANEL_WIDTH}" height="{top - _ROW_HEIGHT}"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([frame, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])
