"""A hunt among shapes: check a few, and shrink one that fails."""

import collections
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._errors import one_line
from jaxcheck._evaluate import progress
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._hunt.account import listed
from jaxcheck._hunt.integers import variations
from jaxcheck._hunt.ledger import Ledger, Tried
from jaxcheck._hunt.shapes import axes, sizes
from jaxcheck._hunt.shapes.resize import resized
from jaxcheck._hunt.shapes.sizes import Sizes
from jaxcheck._hunt.state import MOST_POINTS, Hunt
from jaxcheck._hunt.subject import Subject
from jaxcheck._inputs.options import with_any_cotangent
from jaxcheck._jaxpr import structure
from jaxcheck._numerics.decide import Rank
from jaxcheck._render import text

# Shapes are checked for about this long, within these numbers. The time of one grows with the
# equations to compile.
SHAPE_SECONDS, FEWEST_SHAPES, MOST_SHAPES = 20.0, 6, 12
SECONDS_PER_SHAPE, SECONDS_PER_EQUATION = 0.8, 0.005
# With the integers varied too, each shape gets this many changes of them.
INTEGERS_PER_SHAPE = 4
# Beyond this many coordinates, random directions find as much in less time.
MOST_BY_COORDINATE = 512


def search(hunt: Hunt, most: int | None) -> None:
    account, program = hunt.account, hunt.subject.program
    if program is None:
        account.remarks.append("Shapes can be varied only for a function that jax.jit accepts.")
        return
    equations = sum(1 for _ in structure.walk(program.trace.pullback))
    seconds = SECONDS_PER_SHAPE + SECONDS_PER_EQUATION * equations
    count = int(np.clip(SHAPE_SECONDS / seconds, FEWEST_SHAPES, MOST_SHAPES))
    hunter = _Hunter(hunt, program.trace)
    hunter.run(hunt.ledger, count, MOST_POINTS if most is None else most)
    account.varied["shapes"] = f"the size of {listed(hunter.varied)}" if hunter.varied else ""
    account.held_axes = hunter.held
    account.remarks += hunter.notes


class _Hunter:
    def __init__(self, hunt: Hunt, trace: Trace) -> None:
        subject, roles = hunt.subject, hunt.roles
        self._subject, self._roles, self._triage = subject, roles, hunt.triage
        self._coverage, self._extra = hunt.coverage, INTEGERS_PER_SHAPE * ("integers" in hunt.vary)
        self._tracer = axes.Tracer(
            subject.f, subject.example, roles.domains, holds_fixed=trace.holds_fixed
        )
        self._groups = axes.groups(self._tracer)
        self._planner = sizes.Planner(self._tracer, self._groups, trace.pullback)
        self._example_strays = bool(subject.strays(subject.given).any())
        self._raised: list[str] = []
        self._known: dict[Any, Tried | None] = {}
        # For each group, the sizes at which a verdict was had.
        self._judged: dict[axes.Group, set[int]] = collections.defaultdict(set)

    def run(self, ledger: Ledger, most_shapes: int, most_points: int) -> None:
        plan, limit, failed = self._planner.plan(), ledger.count + most_points, None
        with progress.counting(most_shapes, "shapes") as advance:
            while most_shapes and ledger.count < limit and (chosen := next(plan, None)):
                if (
                    tried := self._tried(chosen, min(self._extra, limit - ledger.count - 1))
                ) is None:
                    continue
                most_shapes -= 1
                advance(1)
                for group, size in chosen.items() if tried.is_judged.any() else ():
                    self._judged[group].add(size)
                if tried.rank < (failed[1].rank if failed else Rank.PASS):
                    failed, tried = (chosen, tried), failed and failed[1]
                if tried:
                    ledger.add(dataclasses.replace(tried, found=None))
                if failed and failed[1].rank <= Rank.WRONG:
                    break
        if failed:
            ledger.add(self._smallest(*failed))

    @property
    def varied(self) -> list[str]:
        return [
            f"{self._name(group)} ({', '.join(map(str, sorted(found)))})"
            for group, found in self._judged.items()
        ]

    @property
    def held(self) -> list[str]:
        labels, moved = self._subject.example.labels, {x for g in self._judged for x in g.places}
        places = ((n, k) for n, shape in self._tracer.given.items() for k in range(len(shape)))
        return [f"axis {k} of {labels[n]}" for n, k in places if (n, k) not in moved]

    @property
    def notes(self) -> list[str]:
        notes = []
        if refused := len(self._planner.refused):
            notes.append(f"Left out {text.count(refused, 'shape')} that f does not take.")
        if self._raised:
            notes.append(
                f"At {text.count(len(self._raised), 'shape')} f can be traced, but its gradient "
                f"could not be checked. {self._raised[0]}"
            )
        return notes

    def _smallest(self, chosen: Sizes, failure: Tried) -> Tried:
        plainest = {tuple(chosen.items()): failure}

        def still_fails(other: Sizes) -> bool | None:
            other = {group: n for group, n in other.items() if n != group.size}
            if not (other and self._planner.is_possible(other, counts=False)):
                return None
            if (tried := self._tried(other, self._extra if failure.found else 0)) is None:
                return None
            if tried.rank == failure.rank:
                plainest[tuple(other.items())] = tried
            return tried.rank == failure.rank

        unchanged = {
            group: group.size
            for group in self._groups
            if not any(
                _overlap(group, x) for x in (*chosen, *self._groups[: self._groups.index(group)])
            )
        }
        sizes.smallest(unchanged | chosen, still_fails)
        return list(plainest.values())[-1]

    def _tried(self, chosen: Sizes, extra: int) -> Tried | None:
        """The example at other sizes, and some changes of its integers. None if it is left out."""
        shapes = self._tracer.shapes(chosen)
        if (key := tuple(shapes.values())) not in self._known:
            self._known[key] = self._checked(shapes, extra)
        return self._known[key]

    def _checked(self, shapes: axes.Shapes, extra: int) -> Tried | None:
        base, where = self._subject, self._words(shapes)
        made = resized(base.example, self._roles, self._tracer, shapes, base.options.seed)
        if made is None:
            self._planner.refused.add(tuple(shapes.values()))
            return None
        options = with_any_cotangent(base.options)
        coordinates = sum(math.prod(shapes.get(n, ())) for n in base.example.checked)
        if options.method == "auto" and coordinates > MOST_BY_COORDINATE:
            options = dataclasses.replace(options, method="directions")
        try:
            subject = Subject(base.f, made.args, options)
        except Exception as error:
            self._raised.append(f"With {where}, the check raised {one_line(error).rstrip('.')}.")
            return None
        calls = subject.given
        if extra:
            rng = np.random.default_rng(options.seed)
            calls = variations.of(subject.example, made.roles, extra, rng, with_example=True)
        strays = np.asarray(subject.strays(calls).any(-1) & (not self._example_strays))
        if strays[0]:
            self._planner.refused.add(tuple(shapes.values()))
            return None
        tried = subject.judged(calls[~strays], self._triage, f"This is with {where}.")
        subject.cover(self._coverage, tried)
        args = made.args
        if tried.found:
            changed = tried.calls.call(tried.found)[0]
            args = snippet.sharing(changed, args)
        code = functools.partial(
            snippet.for_call, base.f, base.example, args, options, made.recipes
        )
        return dataclasses.replace(tried, snippet=code)

    def _words(self, shapes: axes.Shapes) -> str:
        labels, given = self._subject.example.labels, self._tracer.given
        return text.listed(
            [f"{labels[n]} of shape {x}" for n, x in shapes.items() if x != given[n]], 4
        )

    def _name(self, group: axes.Group) -> str:
        labels, (first, *others) = self._subject.example.labels, group.axes
        more = f" with {text.count(len(others), 'other')}" if others else ""
        return f"axis {first.axis} of {labels[first.item]}{more}"


def _overlap(first: axes.Group, second: axes.Group) -> bool:
    return first.places <= second.places or second.places <= first.places
