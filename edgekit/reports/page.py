"""HTML elements for reports. All text is redacted and escaped, and a page loads no external resource."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from edgekit.redaction import redact_text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; color: #1c2430 }
h1, h2, h3 { line-height: 1.2; overflow-wrap: anywhere } h2 { margin-top: 1.8em }
table { border-collapse: collapse; width: 100% }
th, td { padding: .35em .7em; border-bottom: 1px solid #dde2e8; text-align: left }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.bars td { border: 0; padding: .1em .5em; font-size: 13px; overflow-wrap: anywhere } .bars td:last-child { width: 45% }
.bar { height: 13px; min-width: 1px; background: #3572b0 } .marked { background: #d9822b }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(240px, 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font-size: 11px; overflow-wrap: anywhere } svg { width: 100%; background: #f6f8fa }
"""


def _escape_text(text: str) -> str:
    return escape(redact_text(text))


def render_page(title: str, sections: Iterable[str]) -> str:
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{_escape_text(title)}</title><style>{_STYLE}</style><h1>{_escape_text(title)}</h1>{''.join(sections)}</html>\n"
    )


def render_heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{_escape_text(text)}</h{level}>"


def render_paragraph(text: str) -> str:
    return f"<p>{_escape_text(text)}</p>"


def format_cell(value: object, digits: int = 3) -> str:
    """Format `value` with `digits` decimals. None is `unknown`, and a float that would round to 0 has an exponent."""
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 10**-digits else f"{value:.{digits}f}"
    return "unknown" if value is None else str(value)


def is_numeric(rows: Iterable[Sequence[object]], column: int) -> bool:
    return any(isinstance(row[column], int | float) for row in rows)


def render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rows = list(rows)
    css_classes = ["number" if is_numeric(rows, column) else "" for column in range(len(header))]

    def render_row(tag: str, cells: Sequence[object]) -> str:
        parts = (
            f'<{tag} class="{css_class}">{_escape_text(format_cell(cell))}</{tag}>'
            for css_class, cell in zip(css_classes, cells, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    return f"<table>{render_row('th', header)}{''.join(render_row('td', row) for row in rows)}</table>"


def render_bars(values: Mapping[str, float], marked: Iterable[str] = ()) -> str:
    max_value = max(values.values(), default=0) or 1
    classes = dict.fromkeys(marked, "bar marked")
    rows = (
        f'<tr><td>{_escape_text(name)}</td><td class="number">{format_cell(value)}</td>'
        f'<td><div class="{classes.get(name, "bar")}" '
        f'style="width:{100 * value / max_value:.1f}%"></div></td></tr>'
        for name, value in values.items()
    )
    return f'<table class="bars">{"".join(rows)}</table>'


def render_histogram(
    caption: str, heights: Sequence[float], span: tuple[float, float], shaded: tuple[float, float]
) -> str:
    """Render `heights` as equal bins over the range `span`, with the range `shaded` highlighted."""
    left, right = (240 * (value - span[0]) / (span[1] - span[0] or 1) for value in shaded)
    steps = "".join(
        f"V{70 - 66 * height / (max(heights) or 1):.0f}h{240 / len(heights):g}" for height in heights
    )
    return (
        f'<figure><svg viewBox="0 0 240 84"><rect x="{left:.0f}" width="{right - left:.0f}" height="70" '
        'fill="#fbe3c7"/>'
        f'<path d="M0 70{steps}V70z" fill="#3572b0"/><text y="81" font-size="9">{span[0]:.3g}</text>'
        f'<text x="240" y="81" font-size="9" text-anchor="end">{span[1]:.3g}</text></svg>'
        f"<figcaption>{_escape_text(caption)}</figcaption></figure>"
    )


def render_scatter(points: Mapping[str, tuple[float, float]], x_title: str, y_title: str) -> str:
    """Render `points`, which maps labels to (x, y). Both axes start at 0, and the y axis ends at 1."""
    left, bottom, width, height = 50, 270, 520, 250
    max_x = 1.25 * max(x for x, _ in points.values()) or 1
    parts = []
    for fraction in (0, 0.25, 0.5, 0.75, 1):
        plot_x, plot_y = left + fraction * width, bottom - fraction * height
        parts += [
            f'<path d="M{left} {plot_y}h{width}M{plot_x} {bottom}v-{height}" stroke="#d8dee4"/>',
            f'<text x="{plot_x}" y="{bottom + 15}">{fraction * max_x:.3g}</text>',
            f'<text x="{left - 16}" y="{plot_y + 4}">{fraction:g}</text>',
        ]
    for name, (x, y) in points.items():
        plot_x, plot_y = left + width * x / max_x, bottom - height * y
        parts += [
            f'<circle cx="{plot_x:.1f}" cy="{plot_y:.1f}" r="4" fill="#3572b0"/>',
            f'<text x="{plot_x:.1f}" y="{plot_y - 8:.1f}">{_escape_text(name)}</text>',
        ]
    parts += [
        f'<text x="{left + width / 2}" y="{bottom + 33}">{_escape_text(x_title)}</text>',
        f'<text transform="translate(13 {bottom - height / 2}) rotate(-90)">{_escape_text(y_title)}</text>',
    ]
    return f'<svg viewBox="0 0 600 310" font-size="11" text-anchor="middle">{"".join(parts)}</svg>'


def render_grid(figures: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(figures)}</div>'
