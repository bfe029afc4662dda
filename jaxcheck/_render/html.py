"""A report as HTML, with no scripts and nothing to fetch.

Styles are inline, so that none reaches the rest of the page. Text takes the page's own colour and
tints are translucent, so that one fragment suits light pages and dark ones.
"""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from jaxcheck._render import text
from jaxcheck._render.text import printable

if TYPE_CHECKING:
    from jaxcheck._report import Culprit, LeafReport, Report
    from jaxcheck._sweep_report import Sweep

# A dense check can have 10,000 leaves, and a notebook saves every row.
MOST_FOLDED_ROWS = 500
MOST_ELEMENTS = 10
MOST_STRIPES = 120
# An error's bar is empty at float64's rounding, and full at 100%.
BAR_DECADES = 16

_TINT = "rgba(128,128,128,.14)"
_RULE = "1px solid rgba(128,128,128,.35)"
_MONOSPACE = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:.93em;color:inherit"
_CELL = f"padding:.25em .7em;text-align:left;border:0;border-bottom:{_RULE};white-space:nowrap"


def render(report: Report) -> str:
    return _frame(_report(report))


def render_sweep(sweep: Sweep) -> str:
    parts = [_headline(sweep.verdict, text.sweep_headline(sweep)), _stripes(sweep)]
    parts += [_paragraph(text.sweep_tally(sweep)), _notes(sweep.notes)]
    if lines := text.unreached(sweep):
        parts += [
            _paragraph(text.UNREACHED),
            _aside("".join(map(_paragraph, lines)), "inconclusive"),
        ]
    if not sweep.ok:
        parts.append(_paragraph(f"At point {sweep._worst_index}, the worst:"))
        parts.append(_aside(_report(sweep.worst), "inconclusive"))
    if sweep._snippet:
        source = "\n".join(map(_escape, sweep._snippet.splitlines()))
        style = f"{_MONOSPACE};background:{_TINT};margin:0;padding:.6em .8em;white-space:pre-wrap"
        parts += [_paragraph("To repeat it:"), _tag("pre", source, style)]
    return _frame("".join(parts))


def page(fragment: str, title: str) -> str:
    """A whole document. It is ASCII, and so survives any encoding on its way to a browser."""
    document = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>{_escape(title)}</title></head>\n'
        f'<body style="margin:1.5em">{fragment}</body></html>\n'
    )
    return document.encode("ascii", "xmlcharrefreplace").decode()


def _frame(content: str) -> str:
    style = "font:14px/1.5 system-ui,sans-serif;max-width:64em;overflow-wrap:anywhere"
    # Without these classes, a notebook typesets whatever lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{content}</div>'


def _report(report: Report) -> str:
    ranked = text.worst_first(report.leaves)
    flagged = [leaf for leaf in ranked if leaf.verdict != "pass"]
    shown = min(len(flagged), text.MOST_ROWS) or text.MOST_DETAILS
    parts = [_headline(report.verdict, text.headline(report))]
    parts += [_paragraph(report._diagnosis) * bool(report._diagnosis), _leaves(ranked[:shown])]
    if rest := ranked[shown:]:
        unlisted = "".join(map(_paragraph, text.folded(rest[MOST_FOLDED_ROWS:])))
        parts.append(
            _fold(", ".join(text.folded(rest)), _leaves(rest[:MOST_FOLDED_ROWS]) + unlisted)
        )
    parts += map(_details, flagged[: text.MOST_DETAILS])
    if more := flagged[text.MOST_DETAILS : shown]:
        summary = f"Details of {text.count(len(more), 'more leaf', 'more leaves')}"
        parts.append(_fold(summary, "".join(map(_details, more))))
    causes = [_culprit(culprit, n) for n, culprit in enumerate(report.culprits)]
    parts += causes[: text.MOST_CULPRITS]
    if others := causes[text.MOST_CULPRITS :]:
        parts.append(_fold(text.count(len(others), "more cause"), "".join(others)))
    return "".join(parts) + _notes(text.other_notes(report))


def _headline(verdict: str, headline: str) -> str:
    rest = _escape(headline.removeprefix(f"{verdict}:"))
    return _tag("div", _badge(verdict) + rest, "font-size:1.08em;margin:.3em 0 .6em")


def _leaves(leaves: Sequence[LeafReport]) -> str:
    rows = []
    for leaf in leaves:
        name, shape, verdict, error, *figures = text.cells(leaf)
        rows.append([_code(name, leaf.name), shape, _badge(verdict), _bar(leaf) + error, *figures])
    return _table(text.COLUMNS, rows) if rows else ""


def _bar(leaf: LeafReport) -> str:
    error = leaf.max_rel_error
    share = min(max(1 + math.log10(error) / BAR_DECADES, 0), 1) if error > 0 else 0
    colour = text.COLOURS[leaf.verdict]
    fill = _tag("span", "", f"display:block;height:100%;width:{share:.0%};background:{colour}")
    style = f"display:inline-block;width:4em;height:.6em;margin-right:.6em;background:{_TINT}"
    return _tag("span", fill, style, f"On a log scale from 1e-{BAR_DECADES} to 1")


def _details(leaf: LeafReport) -> str:
    content = "".join(map(_paragraph, text.sentences(leaf)))
    if not leaf.ok and len(leaf.worst) > 1:
        content += _elements(leaf)
    return _aside(content, leaf.verdict) if content else ""


def _elements(leaf: LeafReport) -> str:
    names = ("value", "expected") if leaf.method == "values" else ("gradient", "differences")
    rows = [
        [
            text.subscript(mismatch.index),
            *text.told_apart(mismatch),
            text.figure(mismatch.error_bar, 0),
            text.figure(mismatch.tolerance, 0),
        ]
        for mismatch in leaf.worst[:MOST_ELEMENTS]
    ]
    columns = ["element", *names, "error bar", "tolerance"]
    if leaf.verdict == "nonfinite" and leaf.method != "values":  # No differences were taken.
        columns, rows = columns[:2], [row[:2] for row in rows]
    return _fold(f"The {len(rows)} worst elements", _table(columns, rows))


def _culprit(culprit: Culprit, position: int) -> str:
    label = _tag("strong", "Also:" if position else "Cause:")
    style = f"background:{_TINT};border-radius:4px;margin:.6em 0;padding:.5em .8em"
    return _tag("div", f"{label} {_escape(culprit.explanation)}", style)


def _notes(notes: Iterable[str]) -> str:
    return "".join(_paragraph(f"Note: {note}") for note in notes)


def _stripes(sweep: Sweep) -> str:
    """The points in order. Each stripe takes its gravest verdict, so that no failure is hidden."""
    size = math.ceil(len(sweep) / MOST_STRIPES)
    stripes = []
    for start in range(0, len(sweep), size):
        verdicts = sweep.verdicts[start : start + size]
        gravest = next(verdict for verdict in type(sweep.verdict) if verdict in verdicts)
        points = f"points {start} to {start + len(verdicts) - 1}" if size > 1 else f"point {start}"
        # Height too tells failures from passes, for those who cannot tell red from green.
        style = f"flex:1;height:{45 if gravest.ok else 100}%;background:{text.COLOURS[gravest]}"
        stripes.append(_tag("span", "", style, f"{points}: {gravest}"))
    style = "display:flex;align-items:flex-end;gap:1px;height:1.6em"
    return _tag("div", "".join(stripes), f"{style};max-width:{1.5 * len(stripes):g}em")


def _table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def line(kind: str, cells: Iterable[str]) -> str:
        return _tag("tr", "".join(_tag(kind, cell, _CELL) for cell in cells), "background:none")

    body = _tag("tbody", "".join(line("td", row) for row in rows))
    style = "border-collapse:collapse;border:0;margin:0;width:auto;color:inherit;font:inherit"
    table = _tag("table", _tag("thead", line("th", columns)) + body, style)
    return _tag("div", table, "overflow-x:auto;margin:.3em 0")


def _badge(verdict: str) -> str:
    style = "color:#fff;font-weight:600;border-radius:4px;padding:.1em .5em;white-space:nowrap"
    return _tag("span", verdict, f"background:{text.COLOURS[verdict]};{style}")


def _code(text: str, title: str) -> str:
    style = f"{_MONOSPACE};background:none;padding:0;white-space:pre"
    return _tag("code", _escape(text), style, title if title != text else "")


def _aside(content: str, verdict: str) -> str:
    style = f"border-left:3px solid {text.COLOURS[verdict]};margin:.8em 0;padding-left:.8em"
    return _tag("div", content, style)


def _fold(summary: str, content: str) -> str:
    handle = _tag("summary", _escape(summary), "cursor:pointer;display:list-item")
    return _tag("details", handle + content, "margin:.3em 0")


def _paragraph(text: str) -> str:
    return _tag("div", _escape(text), "margin:.3em 0")


def _tag(name: str, markup: str, style: str = "", title: str = "") -> str:
    attributes = (("style", style), ("title", title))
    opening = "".join(f' {key}="{_escape(value)}"' for key, value in attributes if value)
    return f"<{name}{opening}>{markup}</{name}>"


def _escape(text: str) -> str:
    return html.escape(printable(text))
