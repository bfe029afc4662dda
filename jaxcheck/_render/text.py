"""A report as plain text."""

from __future__ import annotations

import collections
import math
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxcheck._report import LeafReport, Mismatch, Report
    from jaxcheck._sweep_report import Sweep

# With these limits a report on hundreds of leaves still fits one screen.
MOST_ROWS = 12
MOST_DETAILS = 3
MOST_CULPRITS = 3
LONGEST_NAME = 60
WIDTH = 96
UNREACHED = "Branches that no point took:"

COLUMNS = ("leaf", "shape", "verdict", "error", "resolution", "native error")
# For HTML and plots. Each bears white text, and shows on a white page and on a black one.
COLOURS = {
    "nonfinite": "#8f4bd1",
    "wrong": "#d1242f",
    "leaks": "#c2410c",
    "stopped": "#bf3989",
    "unused": "#8a6d00",
    "imprecise": "#b35900",
    "inconclusive": "#6a737d",
    "nonsmooth": "#1f6feb",
    "pass": "#1f8040",
}


def render(report: Report) -> str:
    """The verdict, a table of the worst leaves, what is wrong with them, and why."""
    ranked = worst_first(report.leaves)
    flagged = [leaf for leaf in ranked if leaf.verdict != "pass"]
    # After a diagnosis of the whole tree, one leaf is example enough.
    rows, details = (MOST_DETAILS, 1) if report._diagnosis else (MOST_ROWS, MOST_DETAILS)
    blocks = [headline(report), _paragraph(report._diagnosis)]
    blocks += [_table(ranked, min(len(flagged), rows)), *map(_details, flagged[:details])]
    for position, culprit in enumerate(report.culprits[:MOST_CULPRITS]):
        blocks.append(_paragraph(f"{'Also' if position else 'Cause'}: {culprit.explanation}"))
    if len(report.culprits) > MOST_CULPRITS:
        blocks.append(f"  {len(report.culprits) - MOST_CULPRITS} more in report.culprits.")
    blocks.append("\n".join(_paragraph(f"Note: {note}") for note in other_notes(report)))
    return "\n\n".join(block for block in blocks if block)


def other_notes(report: Report) -> list[str]:
    return [note for note in report.notes if note != report._diagnosis]


def render_sweep(sweep: Sweep) -> str:
    """How many points got each verdict, and the report on the worst if it failed."""
    blocks = [sweep_headline(sweep), _paragraph(sweep_tally(sweep))]
    blocks.append("\n".join(_paragraph(f"Note: {note}") for note in sweep.notes))
    if lines := unreached(sweep):
        blocks.append("\n".join([f"  {UNREACHED}", *(f"    {printable(x)}" for x in lines)]))
    if not sweep.ok:
        blocks.append(f"At point {sweep._worst_index}, the worst:\n\n{sweep.worst}")
    if sweep._snippet:
        lines = [f"    {printable(line)}" for line in sweep._snippet.splitlines()]
        blocks.append("To repeat it:\n\n" + "\n".join(lines))
    return "\n\n".join(block for block in blocks if block)


def unreached(sweep: Sweep) -> list[str]:
    lines = [branch.explanation for branch in sweep.unreached]
    more = [f"{len(lines) - MOST_ROWS:,} more are in its unreached."] if lines[MOST_ROWS:] else []
    return lines[:MOST_ROWS] + more


def render_rules(reports: Mapping[str, Report]) -> str:
    """A row for each rule, with its worst input; then the reports of those that failed."""
    if len(reports) == 0:
        return "No custom rule ran."
    rows: list[tuple[str, ...]] = [("rule", "verdict", "input", *COLUMNS[3:])]
    blocks = []
    for name, report in reports.items():
        worst = cells(worst_first(report.leaves)[0]) if report.leaves else ("-",) * len(COLUMNS)
        rows.append((printable(name), str(report.verdict), worst[0], *worst[3:]))
        if report.ok:
            blocks += [_paragraph(f"Note on {name}: {note}") for note in report.notes]
        else:
            blocks.append(f"{printable(name)} is {report}")
    failed = sum(not report.ok for report in reports.values())
    head = f"{failed:,} of {count(len(reports), 'rule')} failed."
    return "\n\n".join([head, "\n".join(f"  {line}" for line in aligned(rows)), *blocks])


def sweep_headline(sweep: Sweep) -> str:
    points = count(len(sweep), "point")
    if sweep.verdict != "pass":
        points = f"{sweep.verdicts.count(sweep.verdict):,} of {points}"
    mean = sweep.mean_max_error
    error = f"mean of the largest errors {mean:.1e}, " if math.isfinite(mean) else ""
    return f"{sweep.verdict}: {points} ({error}seed {sweep.seed})"


def sweep_tally(sweep: Sweep) -> str:
    tally = ((verdict, sweep.verdicts.count(verdict)) for verdict in type(sweep.verdict))
    counts = ", ".join(f"{number:,} {verdict}" for verdict, number in tally if number)
    # Rounded down, so that one failure in 10,000 does not read as 100%.
    return f"{math.floor(1000 * sweep.pass_rate + 1e-9) / 10:g}% ok: {counts}"


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def listed(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def subscript(index: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, index))}]" if index else ""


def worst_first(leaves: Iterable[LeafReport]) -> list[LeafReport]:
    return sorted(leaves, key=_rank)


def _error(leaf: LeafReport) -> float:
    return leaf.max_rel_error if leaf._error is None else leaf._error


def _rank(leaf: LeafReport) -> tuple[int, float]:
    """Errors that are equal but for rounding keep the order of the tree."""
    error = math.inf if math.isnan(_error(leaf)) else _error(leaf)
    return list(type(leaf.verdict)).index(leaf.verdict), -float(f"{error:.4g}")


def headline(report: Report) -> str:
    leaves = count(len(report.leaves), "leaf", "leaves")
    if report.verdict != "pass":
        leaves = f"{sum(leaf.verdict == report.verdict for leaf in report.leaves):,} of {leaves}"
    facts = [" and ".join(sorted({leaf.dtype for leaf in report.leaves}))]
    for method, suffix in (("coordinates", ""), ("directions", " along random directions")):
        if size := sum(leaf.size for leaf in report.leaves if leaf.method == method):
            facts.append(count(size, "coordinate") + suffix)
    facts.append(report.reference)
    if not report.ok and any(leaf.method != "values" for leaf in report.leaves):
        facts.append(f"seed {report.seed}")
    known = ", ".join(filter(None, facts))
    return f"{report.verdict}: {leaves}" + (f" ({known})" if known else "")


def _table(ranked: list[LeafReport], flagged: int) -> str:
    shown = flagged or MOST_DETAILS
    rows = [COLUMNS, *map(cells, ranked[:shown])]
    return "\n".join(f"  {line}" for line in aligned(rows) + folded(ranked[shown:]))


def aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(_padded, row, widths)).rstrip() for row in rows]


def cells(leaf: LeafReport) -> tuple[str, ...]:
    """A leaf's row of the table, in the order of `COLUMNS`."""
    figures = (
        figure(_error(leaf), 1),
        figure(leaf.resolution, 0),
        figure(leaf.native_error, 0),
    )
    return _name(leaf), str(leaf.shape), str(leaf.verdict), *figures


def folded(leaves: list[LeafReport]) -> list[str]:
    """A line for each verdict among the leaves that got no row."""
    return [
        count(number, "other leaf passes", "other leaves pass")
        if verdict == "pass"
        else f"{count(number, 'more leaf is', 'more leaves are')} {verdict}"
        for verdict, number in collections.Counter(leaf.verdict for leaf in leaves).items()
    ]


def _width(text: str) -> int:
    """Columns on a terminal, where a CJK character takes two and an accent none."""
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in spacing)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def figure(value: float, digits: int) -> str:
    return f"{value:.{digits}e}" if math.isfinite(value) else "-"


def _details(leaf: LeafReport) -> str:
    return "\n".join(map(_paragraph, sentences(leaf)))


def sentences(leaf: LeafReport) -> list[str]:
    """What is the matter with a leaf, and its worst element."""
    subject = f"The gradient of {_name(leaf)}" if leaf._is_gradient else _name(leaf)
    lines = [f"{subject} {leaf.explanation}"] if leaf.explanation else []
    if not leaf.ok and leaf.verdict != "leaks":
        lines += [_element(leaf, mismatch) for mismatch in leaf.worst[:1]]
    return lines


def _element(leaf: LeafReport, mismatch: Mismatch) -> str:
    is_entry = len(mismatch.index) > len(leaf.shape)  # Of a Jacobian, with the output's index too.
    place = ("Entry " if is_entry else _name(leaf)) + subscript(mismatch.index)
    if leaf.verdict == "nonfinite":
        return f"{place}: {mismatch.analytic:.5g}"
    analytic, numeric = told_apart(mismatch)
    if leaf.method == "values":
        return f"{place}: {analytic}, expected {numeric}"
    return f"{place}: gradient {analytic}, differences {numeric} ± {mismatch.error_bar:.0e}"


def told_apart(mismatch: Mismatch) -> tuple[str, str]:
    """The two values, with enough digits to show that they differ."""
    digits = 5
    while digits < 15 and f"{mismatch.analytic:.{digits}g}" == f"{mismatch.numeric:.{digits}g}":
        digits += 2
    return f"{mismatch.analytic:.{digits}g}", f"{mismatch.numeric:.{digits}g}"


def _name(leaf: LeafReport) -> str:
    name = printable(leaf.name)
    return name if len(name) <= LONGEST_NAME else "..." + name[3 - LONGEST_NAME :]


def _paragraph(text: str) -> str:
    lines = textwrap.wrap(printable(text), WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"  {line}" for line in lines)


def printable(text: str) -> str:
    """Escape control characters, so that a leaf's name cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
