"""A whole hunt: each thing that is varied, in turn."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxcheck._engine import snippet
from jaxcheck._errors import UsageError, suggest
from jaxcheck._hunt.account import VARIED
from jaxcheck._hunt.integers import search as integers
from jaxcheck._hunt.shapes import search as shapes
from jaxcheck._hunt.state import MOST_POINTS, Hunt
from jaxcheck._hunt.subject import Subject
from jaxcheck._hunt.transforms import search as transforms
from jaxcheck._hunt.values import search as values
from jaxcheck._inputs.options import Options
from jaxcheck._sweep_report import Sweep

# The cheapest first. They come before the values, since a fault at ordinary values matters most.
AT_THE_EXAMPLE = {
    "integers": integers.search,
    "transforms": transforms.search,
    "shapes": shapes.search,
}


def parse_vary(vary: Any) -> tuple[str, ...]:
    names = vary if isinstance(vary, list | tuple | set | frozenset) and vary else [vary]
    for name in names:
        if not (isinstance(name, str) and name in (*VARIED, "all")):
            raise UsageError(
                f"Unknown vary={name!r}.{suggest(str(name), (*VARIED, 'all'))} "
                f"Use 'all', or one or a list of {', '.join(map(repr, VARIED))}."
            )
    return tuple(name for name in VARIED if name in names or "all" in names)


def run(
    f: Callable[..., Any],
    args: Sequence[Any],
    options: Options,
    vary: Sequence[str],
    most: int | None,
) -> Sweep:
    """Call it inside `environment`.

    Args:
        most: The most points to try in all. If None, each thing that is varied has its own limit.
    """
    subject = Subject(f, args, options, MOST_POINTS if "values" in vary else 1)
    hunt, names = Hunt(subject, vary), [name for name in AT_THE_EXAMPLE if name in vary]
    ledger, account = hunt.ledger, hunt.account
    own = subject.judged(subject.given, None) if names else None
    for n, name in enumerate(names if own and own.found is None else ()):
        if not ledger.is_decided and own and own.outcomes.is_defined[0]:
            account.varied[name] = ""
            # An equal part of the points that are left, after one for the example.
            share = None if most is None else (most - 1 - ledger.count) // (len(vary) - n)
            AT_THE_EXAMPLE[name](hunt, share)
    if own is None or ("values" in vary and not ledger.is_decided):
        budget = hunt.points_within_memory(most - ledger.count) if most else hunt.affordable_points
        own = values.search(hunt, budget)
    subject.cover(hunt.coverage, own)
    notes = account.notes(subject.example, vary) + hunt.coverage.notes + subject.notes
    sweep = ledger.result(own, notes, hunt.coverage.unreached)
    more = f", vary={list(vary)}" + (f", points={most}" if most else "")
    code = snippet.with_hunt(sweep._snippet, f, subject.example, options, more)
    return dataclasses.replace(sweep, _snippet=code)
