"""Where two implementations part: after the last value of `f` that the reference also has.

Both run in float64, and each value leaves a sketch that ignores its layout. A value of `f` that
the reference lacks may only be another way to write the same thing, so what counts is a value
from which the way to the differing result never meets the reference again.
"""

import collections
import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.foreign import Seen, TorchDerivative
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import messages
from jaxcheck._explain.culprits import trail
from jaxcheck._jaxpr import axes, source, structure
from jaxcheck._jaxpr.sketching import Mark, Sketching
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.tape import Step
from jaxcheck._numerics import sketches
from jaxcheck._numerics.arrays import Floats, largest
from jaxcheck._render import text
from jaxcheck._report import Culprit
from jaxcheck._verify.problem import Problem

# Two float64 runs of one formula agree to this share. Rounded constants add this many times what
# moving them once showed. A value clears all before it only within this share of the final gap.
EXACT, MARGIN, BELOW_GAP = 1e-11, 8, 1 / 8
# A value is the reference's, slightly off, within this share and this multiple of the final gap.
NEAR, ABOVE_GAP = 0.05, 100
# Sketches this close, of results that are far apart, are of the same elements.
REORDERED = 1e-6
# So many of the first values on each side are searched for such a pair.
MOST_SEARCHED = 400


class _Run(NamedTuple):
    """The marks of one traced side, how far rounded constants move each, and its result's."""

    marks: list[Mark]
    noise: Floats
    result: Mark | None


def blame(ours: Problem, theirs: Problem, position: int, *, backward: bool) -> list[Culprit]:
    """For the output, or with `backward` the leaf, at this position."""
    if not isinstance(ours.program, TracedProgram):
        return []
    expected = (theirs.wide.gradients if backward else theirs.wide.outputs)[position][0]
    run, seen = _sketched(ours, position, backward), _seen(theirs, position, backward)
    if run.result is None or not seen:
        return []
    gap = float(sketches.distance(run.result.sketch, sketches.sketch(expected)))
    subject = ours.program.outputs[position].name if not backward else ""
    subject = subject or f"the gradient of {ours.program.leaves[position].name}"
    words = _Words(trail.Names(structure.walk(ours.program.trace.function)), run.marks, backward)
    actual = (ours.wide.gradients if backward else ours.wide.outputs)[position][0]
    if ABOVE_GAP * gap < largest(actual - expected) / (largest(expected) or 1) and gap < REORDERED:
        return words.reordered(run.result, subject)
    # A value that is the reference's but for rounded constants may still hide the slip.
    matches, clear = (_matches(run, seen, most) for most in (NEAR, BELOW_GAP * gap))
    if run.result in clear:
        return words.unfinished(run.result, seen[clear[run.result]], subject)
    if not (region := [x for x in _region(run.result, run.marks, clear) if x not in matches]):
        return []

    taken = set(matches.values())
    spare = [x for n, x in enumerate(seen) if n not in taken]
    end, twin, apart = _first_near(region, spare, min(NEAR, ABOVE_GAP * gap))
    inside = set(before := _region(end, run.marks, matches))
    entries = [x for x in before if inside.isdisjoint(x.parents)]
    depths = _depths(run.marks)
    entries.sort(key=lambda mark: -depths[mark])
    if twin is None or _call(end) != _call(entries[0]):
        # The reference's next step after the value that both still have.
        anchor = max(matches[x] for x in entries[0].parents)
        twin = next((x for n, x in enumerate(seen) if n > anchor and n not in taken), None)
    return words.parted(entries, end, apart or gap, twin, subject)


def _sketched(problem: Problem, position: int, backward: bool) -> _Run:
    program = problem.program
    assert isinstance(program, TracedProgram)
    trace = program.trace
    inputs = program.jit_inputs(problem.points, problem.cotangent if backward else ())
    jaxpr = trace.pullback if backward else trace.function
    # In a backward pass, only what the cotangent reaches is of interest.
    first = len(trace.avals) if backward else len(trace.closure)
    with devices.in_float64():
        plain, shifted = (
            Sketching(jaxpr, inputs, range(first, len(inputs)), sketches.sketch, shift)
            for shift in (0, 1)
        )
    noise = np.full(len(plain.marks), np.inf)
    for n, (mark, other) in enumerate(zip(plain.marks, shifted.marks, strict=False)):
        noise[n] = sketches.distance(mark.sketch, other.sketch)
    return _Run(plain.marks, noise, plain.result(position + backward * len(trace.outputs)))


def _seen(problem: Problem, position: int, backward: bool) -> list[Seen]:
    program = problem.program
    if isinstance(program.derivative, TorchDerivative):
        return program.derivative.seen(
            lambda: program.native(problem.points, problem.cotangent), backward
        )
    if not isinstance(program, TracedProgram):
        return []
    run = _sketched(problem, position, backward)
    return [
        Seen(mark.sketch, mark.size, noise, functools.partial(_place, mark))
        for mark, noise in zip(run.marks, run.noise, strict=True)
        if not mark.is_copy
    ]


def _place(mark: Mark) -> Place:
    return source.entry(mark.nesting)[0] if mark.nesting else Place("")


def _call(mark: Mark) -> object:
    return mark.nesting and source.call_key(mark.nesting)


def _matches(run: _Run, seen: list[Seen], most: float) -> dict[Mark, int]:
    """For each value that the reference also has, which one of its own that is."""
    table, noise = np.array([x.sketch for x in seen]), np.array([x.noise for x in seen])
    order = np.argsort(table[:, 0])
    sizes, matches = table[order, 0], dict[Mark, int]()
    for mark, own in zip(run.marks, run.noise, strict=True):
        has_parents = all(x in matches for x in mark.parents)
        if mark.is_copy or not mark.parents:
            matches |= (
                {mark: matches[mark.parents[0]] if mark.parents else -1} if has_parents else {}
            )
            continue
        bounds = mark.sketch[0] * np.array([1 - most - EXACT, 1 + most + EXACT])
        near = order[np.searchsorted(sizes, bounds[0]) : np.searchsorted(sizes, bounds[1], "right")]
        allowed = EXACT + np.minimum(MARGIN * (own + noise[near]), most)
        found = near[sketches.distance(mark.sketch, table[near]) <= allowed]
        if found.size and (has_parents or sketches.is_telling(mark.sketch, mark.size)):
            matches[mark] = int(found.min())
    return matches


def _region(end: Mark, marks: list[Mark], matches: dict[Mark, int]) -> list[Mark]:
    """The values that the reference lacks and that lead to this one through others of the kind."""
    found = {end} - matches.keys()
    for mark in reversed(marks):
        if mark in found:
            found.update(x for x in mark.parents if x not in matches)
    return [mark for mark in marks if mark in found]


def _first_near(
    region: list[Mark], spare: list[Seen], most: float
) -> tuple[Mark, Seen | None, float]:
    """The first value that the reference nearly has, with that and their gap; or else the last."""
    by_size = collections.defaultdict(list)
    for seen in spare:
        by_size[seen.size].append(seen)
    for mark in (x for x in region if not x.is_copy and sketches.is_telling(x.sketch, x.size)):
        if others := by_size[mark.size][:MOST_SEARCHED]:
            gaps = sketches.distance(mark.sketch, np.array([x.sketch for x in others]))
            if gaps.min() <= most:
                return mark, others[gaps.argmin()], float(gaps.min())
    return region[-1], None, 0.0


def _depths(marks: list[Mark]) -> dict[Mark, int]:
    """The longest way from an input. A weight that is only prepared otherwise lies near them."""
    depths: dict[Mark, int] = {}
    for mark in marks:
        depths[mark] = max((depths[x] + (not mark.is_copy) for x in mark.parents), default=0)
    return depths


@dataclasses.dataclass
class _Words:
    names: trail.Names
    marks: list[Mark]
    is_backward: bool

    def parted(
        self, entries: list[Mark], end: Mark, gap: float, twin: Seen | None, subject: str
    ) -> list[Culprit]:
        start, last = entries[0], _place(end)
        words = (
            f"{self._described(start)} gives the first value on the way to {subject} that the "
            "reference does not have."
        )
        if last == _place(start):
            words += f" That line's result is off by about {messages.amount(gap)}."
        else:
            words += (
                f" That may be another way to write the same. The two part between there and "
                f"{self._described(end)}, whose result is off by about {messages.amount(gap)}."
            )
        if twin is not None and (place := twin.place()).file:
            words += f" In the reference, see {place}."
        others = {
            str(place): 0 for x in entries if (place := _place(x)) not in (_place(start), last)
        }
        if others and last != _place(start):
            words += f" Other values that it lacks come from {text.listed(list(others), 2)}."
        if moves := [x for x in self._copies(start) if _place(x) != _place(start)]:
            words += (
                f" The order of elements is not compared, and {self._described(moves[0])} sets it."
            )
        return [self._culprit(start, words)]

    def reordered(self, result: Mark, subject: str) -> list[Culprit]:
        mark = next(iter(self._copies(Mark(None, 0, parents=[result]))), result)
        words = f"{subject} has the reference's values in another order, last set by "
        return [self._culprit(mark, f"{words}{self._described(mark)}.")] if mark.nesting else []

    def unfinished(self, result: Mark, twin: Seen, subject: str) -> list[Culprit]:
        if not result.nesting:
            return []
        where = f" at {place}" if (place := twin.place()).file else ""
        words = (
            f"{subject} ends with {self._described(result)}. The reference has that value "
            f"too{where}, but goes on from it."
        )
        return [self._culprit(result, words)]

    def _copies(self, mark: Mark) -> list[Mark]:
        """The operations just before a value that put elements in another order."""
        found = []
        for parent in mark.parents:
            while parent.is_copy:
                name = parent.nesting[-1].primitive.name
                found += [parent] * (name in axes.LAYOUTS - {"broadcast_in_dim", "copy", "squeeze"})
                parent = parent.parents[0]
        return found

    def _operation(self, mark: Mark) -> trail.Operation:
        operation = self.names.of(Step(mark.nesting, [], []))
        return dataclasses.replace(operation, is_derivative=self.is_backward)

    def _described(self, mark: Mark) -> str:
        number, count = mark.round or self._python_round(mark)
        rounds = f" in round {number + 1}{f' of {count:,}' if count else ''}" * (count != 1)
        operation = self._operation(mark)
        # By JAX's version, the place of a step in a rule is its own line or that of the call.
        where = f" at {operation.place}" if operation.place.file else ""
        return f"{dataclasses.replace(operation, place=Place(''))}{where}{rounds}"

    def _python_round(self, mark: Mark) -> tuple[int, int]:
        """How often the run has come to the same expression, from the same calls."""
        visits = [
            list(run) for own, run in itertools.groupby(self.marks, _call) if own == _call(mark)
        ]
        number = next(n for n, visit in enumerate(visits) if mark in visit)
        if self.is_backward:
            number = len(visits) - 1 - number
        return number, len(visits)

    def _culprit(self, mark: Mark, words: str) -> Culprit:
        operation = self._operation(mark)
        place = operation.place
        return Culprit("divergence", operation.name, place.file, place.line, words)
