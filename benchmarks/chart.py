"""A bar chart of how many times faster than its peer each row is."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from measure import Row

_LABELS, _BARS, _VALUES, _LINE = 310, 330, 200, 24


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def chart(rows: Sequence[Row], title: str) -> str:
    scale = _BARS / max(row.peer / row.ours for row in rows)
    width, height = _LABELS + _BARS + _VALUES, _LINE * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>',
    ]
    for index, row in enumerate(rows):
        y, ratio = _LINE * (index + 2), row.peer / row.ours
        parts += [
            f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect x="{_LABELS}" y="{y - 13}" width="{ratio * scale:.1f}" height="17" '
            'fill="#2f6fb3"/>',
            f'<text x="{_LABELS + ratio * scale + 6:.1f}" y="{y}">'
            f"{ratio:.{1 if ratio > 5 else 2}f}x "
            f'<tspan fill="#666">({_figure(row.peer)} to {_figure(row.ours)} ms)</tspan>',
            "</text>",
        ]
    return "\n".join([*parts, "</svg>\n"])
