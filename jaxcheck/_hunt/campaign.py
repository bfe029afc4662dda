"""A whole hunt: each thing that is varied in turn, and an account of what was not."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._errors import UsageError, one_line, suggest
from jaxcheck._evaluate import progress
from jaxcheck._hunt import integers, transforms
from jaxcheck._hunt.coverage import Coverage
from jaxcheck._hunt.domains import Kind
from jaxcheck._hunt.ledger import Ledger, Tried
from jaxcheck._hunt.search import MOST_POINTS, Hunter
from jaxcheck._hunt.shapes import ShapeHunter
from jaxcheck._hunt.subject import Subject
from jaxcheck._hunt.triage import Triage
from jaxcheck._inputs import trees
from jaxcheck._inputs.batch import Calls
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr import structure
from jaxcheck._numerics.decide import Rank, is_ok
from jaxcheck._numerics.draws import Purpose
from jaxcheck._render import text
from jaxcheck._sweep_report import Sweep

VARIED = "values", "integers", "shapes", "transforms"
# By default the integers take this share of the points that the values do.
INTEGERS_SHARE = 1 / 8
# Shapes are checked for about this long, within these numbers. The time of one grows with the
# equations to compile.
SHAPE_SECONDS, FEWEST_SHAPES, MOST_SHAPES = 20.0, 6, 12
SECONDS_PER_SHAPE, SECONDS_PER_EQUATION = 0.8, 0.005
MOST_NAMES = 6


def parse_vary(vary: Any) -> tuple[str, ...]:
    names = [vary] if isinstance(vary, str) else vary
    is_collection = isinstance(names, list | tuple | set | frozenset) and names
    for name in names if is_collection else [vary]:
        if not (isinstance(name, str) and name in (*VARIED, "all")):
            raise UsageError(
                f"Unknown vary={name!r}.{suggest(str(name), (*VARIED, 'all'))} "
                f"Use 'all', or one or a list of {', '.join(map(repr, VARIED))}."
            )
    return tuple(name for name in VARIED if name in names or "all" in names)


class Campaign:
    """Use it inside `environment`.

    Args:
        most: The most points to try in all. If None, each thing that is varied has its own limit.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        options: Options,
        vary: Collection[str],
        most: int | None,
    ) -> None:
        self._subject = subject = Subject(f, args, options, MOST_POINTS if "values" in vary else 1)
        self._vary, self._most, self._triage = vary, most, Triage(subject.problem)
        self._hunter = Hunter(subject, self._triage)
        self._ledger, self._coverage = Ledger(), Coverage()
        self._varied: dict[str, str] = {}
        self._held: dict[str, list[str]] = {}
        self._notes: list[str] = []
        self._moved: set[int] = set()

    def run(self) -> Sweep:
        subject, ledger = self._subject, self._ledger
        # A fault at ordinary values matters most, so the values come last.
        stages = {
            "integers": self._integers,
            "transforms": self._transforms,
            "shapes": self._shapes,
        }
        stages = {name: stage for name, stage in stages.items() if name in self._vary}
        own = subject.judged(subject.given, None) if stages else None
        is_sound = own is not None and own.found is None and bool(own.outcomes.is_defined[0])
        for n, (name, stage) in enumerate(stages.items()):
            if is_sound and not ledger.is_decided:
                self._varied[name] = ""
                stage(self._share(len(self._vary) - n))
        if own is None or ("values" in self._vary and not ledger.is_decided):
            own = self._values()
        subject.cover(self._coverage, own)
        notes = [*self._account(is_stopped=not is_sound or ledger.is_decided), *self._notes]
        sweep = ledger.result(own, notes, self._coverage.unreached)
        more = f", vary={list(self._vary)}" + (f", points={self._most}" if self._most else "")
        code = snippet.with_hunt(sweep._snippet, subject.f, subject.example, subject.options, more)
        return dataclasses.replace(sweep, _snippet=code)

    def _share(self, stages: int) -> int | None:
        """An equal part of the points that are left, less one for the example."""
        return None if self._most is None else (self._most - 1 - self._ledger.count) // stages

    @functools.cached_property
    def _roles(self) -> integers.Roles:
        program = self._subject.program
        return integers.roles_of(self._subject.example, program.trace if program else None)

    def _values(self) -> Tried:
        hunter, example = self._hunter, self._subject.example
        left = None if self._most is None else self._most - self._ledger.count
        tried = hunter.run(left or hunter.affordable_points())
        names = text.listed([leaf.name for leaf in example.leaves], MOST_NAMES)
        aimed = f", with {text.count(hunter.aimed, 'point')} aimed at branches" * bool(hunter.aimed)
        self._varied["values"] = ""
        if len(tried.calls) > 1:
            self._varied["values"] = f"the values of {names}{aimed}"
            self._moved |= set(example.checked)
        self._notes += hunter.notes
        return tried

    def _integers(self, most: int | None) -> None:
        subject, roles, labels = self._subject, self._roles, self._subject.example.labels
        if most is None:
            most = max(2, int(INTEGERS_SHARE * self._hunter.affordable_points()))
        if subject.program and subject.program.trace.holds_fixed:  # Each point is compiled.
            most = min(most, MOST_SHAPES)
        rng = np.random.default_rng([subject.options.seed, Purpose.POINTS])
        calls = integers.variations(subject.example, roles, most, rng)
        strays = (subject.strays(calls) & ~subject.strays(subject.given)).any(-1) if calls else ()
        if np.any(strays):
            count = text.count(int(np.sum(strays)), "point")
            self._notes.append(f"Left out {count} at which f would index out of bounds.")
            calls = calls[~np.asarray(strays)]
        if not calls:
            return
        tried = subject.judged(calls, self._triage)
        subject.cover(self._coverage, tried)
        self._ledger.add(tried)
        changed = integers.changed(tried.calls[tried.is_judged])
        words = [f"{labels[n]} as {x}" for n, x in roles.domains.items() if n in changed]
        words += [f"{labels[n]} with NaN" for n in roles.may_be_missing if n in changed]
        self._varied["integers"], self._moved = (
            text.listed(words, MOST_NAMES),
            self._moved | changed,
        )

    def _shapes(self, most: int | None) -> None:
        subject = self._subject
        if subject.program is None:
            self._notes.append("Shapes can be varied only for a function that jax.jit accepts.")
            return
        equations = sum(1 for _ in structure.walk(subject.program.trace.pullback))
        seconds = SECONDS_PER_SHAPE + SECONDS_PER_EQUATION * equations
        count = int(np.clip(SHAPE_SECONDS / seconds, FEWEST_SHAPES, MOST_SHAPES))
        with_integers = "integers" in self._vary
        hunter = ShapeHunter(
            subject, self._roles, self._triage, self._coverage, with_integers=with_integers
        )
        hunter.run(self._ledger, count, MOST_POINTS if most is None else most)
        sizes = hunter.varied and f"the size of {text.listed(hunter.varied, MOST_NAMES)}"
        self._varied["shapes"], self._held["shapes"] = sizes or "", hunter.held
        self._notes += hunter.notes

    def _transforms(self, most: int | None) -> None:
        subject, done = self._subject, []
        if subject.options.grad is not None:
            self._notes.append("Transformations act on JAX's own derivative, and so not on grad.")
            return
        if (rows := self._rows()) is None:
            return
        wanted = list(transforms.transforms(subject.f, rows, self._outputs(), subject.options))[
            :most
        ]
        with progress.counting(len(wanted), "transformations") as advance:
            for transform in wanted:
                if (tried := self._transformed(transform)) is not None:
                    self._ledger.add(tried)
                    done += [transform.words] * bool(tried.is_judged.any())
                advance(1)
                if self._ledger.is_decided:
                    break
        self._varied["transforms"] = f"the call: {'; '.join(done)}" if done else ""

    def _transformed(self, transform: transforms.Transform) -> Tried | None:
        base, words = self._subject, transform.words
        try:
            subject = Subject(transform.function, transform.args, transform.options)
        except Exception as error:
            self._notes.append(f"f was not checked {words}, where it raised {one_line(error)}")
            return None
        tried = subject.judged(
            subject.given, None, f"This is f {words}. Called plainly, it passes."
        )
        subject.cover(self._coverage, tried)
        parts = transform.args, transform.options, transform.recipes, transform.wrapping
        code = functools.partial(snippet.for_call, base.f, base.example, *parts)
        return dataclasses.replace(tried, snippet=code)

    def _rows(self) -> transforms.Rows | None:
        """Rows at which f passes alone, so that only the transformation can fail their batch."""
        subject, example = self._subject, self._subject.example
        domains = self._roles.domains if "integers" in self._vary else {}
        rolled = {
            n
            for n, x in domains.items()
            if x.kind != Kind.OFFSETS and not x.is_sorted and n not in example.fixed_constraints
        }
        rolled = {n for n in rolled if np.ndim(example.tree.items[n].value)}
        for factors in transforms.FACTORS:
            rows = transforms.Rows(example, factors, rolled if len(set(factors)) > 1 else ())
            items = example.checked + example.fixed
            changes = [{n: rows.row(n, k) for n in items if rows.differs(n)} for k in (1, 2)]
            calls: Calls = integers.with_changes(example, changes)
            tried = subject.judged(calls, None)
            if tried.rank <= Rank.WRONG:
                self._ledger.add(tried)
                return None
            if is_ok(tried.outcomes.ranks).all():
                return rows
        return None

    def _outputs(self) -> list[int]:
        """The places of the float outputs among the leaves of the result."""
        subject = self._subject
        paths = {leaf.path for leaf in subject.problem.program.outputs}
        found: list[int] = []

        def look(checked: Any) -> None:
            args, kwargs = subject.example.build(checked, subject.example.arrays[1])
            result = subject.f(*args, **kwargs)
            pairs = jax.tree.leaves_with_path(result[0] if subject.options.has_aux else result)
            found.extend(n for n, x in enumerate(pairs) if jax.tree_util.keystr(x[0]) in paths)

        if subject.program:
            jax.eval_shape(look, subject.example.arrays[0])
        return found

    def _account(self, *, is_stopped: bool) -> list[str]:
        """What was varied, what was held fixed, and where the branches could not be followed."""
        subject, varied = self._subject, self._varied
        example, items = subject.example, subject.example.tree.items
        inputs = (n for n in example.labels if n not in self._moved and _is_data(items[n]))
        held = [text.listed([example.labels[n] for n in inputs], MOST_NAMES)]
        held[0] = held[0] and f"the values of {held[0]}"
        held.append("the keyword arguments" * bool(subject.options.kwargs))
        if "shapes" in self._held:
            held.append(text.listed(self._held["shapes"], MOST_NAMES))
        else:
            held.append("every shape" * any(np.ndim(x) for part in example.arrays for x in part))
        held.append("the way that f is called" * (not varied.get("transforms")))
        words = [varied.get(name, "") for name in VARIED]
        notes = [f"Varied {x}." for x in words if x] or ["Nothing was varied."]
        if any(held):
            notes.append(f"Held fixed: {'; '.join(filter(None, held))}.")
            if len(self._vary) < len(VARIED):
                notes[-1] += ' With vary="all", a hunt varies what it can of these.'
        if is_stopped and (skipped := [x for x in self._vary if x not in varied]):
            notes.append(f"The hunt ended at a failure, before it varied {', '.join(skipped)}.")
        if subject.blind_spot:
            notes.append(f"Branches were not aimed at or counted, since {subject.blind_spot}.")
        return notes + self._coverage.notes


def _is_data(item: trees.Item) -> bool:
    return item.is_array or (isinstance(item.value, int | float | complex) and not item.is_setting)
