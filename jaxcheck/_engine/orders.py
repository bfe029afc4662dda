"""Forward mode and higher orders, as first-order checks of derived functions."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._engine import undeclared
from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate import devices, tracing
from jaxcheck._evaluate.compiled import Family
from jaxcheck._evaluate.derivative import FORWARD_MODES, Function, Given, Reverse
from jaxcheck._evaluate.program import Program
from jaxcheck._evaluate.session import Session
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import summary, unexercised, useless
from jaxcheck._explain.culprits.diagnose import diagnose
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.call import FlatCall
from jaxcheck._inputs.coordinates import Coordinates
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.precision import float_info
from jaxcheck._jaxpr.structure import Value
from jaxcheck._numerics.arrays import typical
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._render import text
from jaxcheck._report import VERDICTS, LeafReport, Report, Verdict, rank
from jaxcheck._verify import recourse
from jaxcheck._verify.driver import Examination, examine_call
from jaxcheck._verify.measure import cotangents
from jaxcheck._verify.plan import DIRECTIONS
from jaxcheck._verify.problem import Problem

# Forward mode costs a pass for each coordinate, so larger leaves get a few random directions.
MOST_FORWARD_COORDINATES = 512

_ADVICE = {
    "rev": "Reverse mode works, so pass modes=('rev',). "
    "A custom_jvp, unlike a custom_vjp, serves both.",
    "fwd": 'Forward mode works, so pass modes=("fwd",).',
}

# The modes in the order in which they are applied: ("rev", "fwd") is forward over reverse.
Composition = tuple[str, ...]


class Compositions:
    """Checks every composition of the modes up to the order, and keeps what it compiled."""

    def __init__(self, f: Callable[..., Any], session: Session, options: Options) -> None:
        self._f, self.session, self._options = f, session, options
        self._latest: Arguments | None = None
        self._derived: dict[Composition, Session] = {}

    def check(self, arguments: Arguments) -> Report:
        reports = {}
        for composition, examination, sampled in self.examine(arguments):
            if recourse.is_taken(examination):
                with devices.on_host():
                    return self.check(arguments)
            examination.notes += unexercised.notes(examination) if len(composition) == 1 else []
            if composition == ("rev",):
                examination.notes += useless.notes(examination, arguments)
            report = summary.report(examination, diagnose(examination), sampled)
            leaves = (
                _along_directions(found, arguments.leaves[n]) if n in sampled else found
                for n, found in enumerate(report.leaves)
            )
            reports[composition] = dataclasses.replace(report, leaves=tuple(leaves))
        is_plain = list(reports) == [("rev",)] and self._options.order == 1
        report = reports["rev",] if is_plain else _merge(reports)
        recheck = functools.partial(self._verdicts_under, arguments)
        return undeclared.with_hints(report, self._f, arguments, self._options, recheck)

    def _verdicts_under(self, arguments: Arguments, options: Options) -> list[Verdict]:
        other, call = prepare(self._f, arguments.build(*arguments.arrays)[0], options, 1)
        ranks = np.min([found.ranks[0] for _, found, _ in other.examine(call)], axis=0)
        return [VERDICTS[n] for n in ranks]

    def problem(self, arguments: Arguments) -> Problem:
        """The function itself at a point, with its gradient computed."""
        composition = ("rev",) if "rev" in self._options.modes else (self._options.modes[0],)
        session, derived, sampled = self._derive(composition, arguments)
        # The derived function's leaves are random directions, so start again from f's own.
        if sampled:
            session = Session(self._f, self._options, FORWARD_MODES[composition[0]])
            derived = arguments

        def computed(program: Program) -> Problem:
            problem = cotangents.problem_for(program, derived.point(), self._options)
            _ = problem.wide  # Here, where a failure can still fall back on the eager program.
            return problem

        with self._refusing(composition, arguments):
            return session.use(derived, computed)

    def programs(self, arguments: Arguments) -> Iterator[tuple[Composition, TracedProgram | str]]:
        """Each composition, shortest first, and its program for these leaves or why it has none."""
        for composition in self._every_composition():
            session, derived, directions = self._derive(composition, arguments)
            too_large = "Forward mode needs directions in a large leaf"
            yield composition, too_large if directions else session.traced(derived)

    def options_for(self, composition: Composition) -> Options:
        if composition == ("rev",):
            return self._options
        options = dataclasses.replace(self._options, wrt=0, kwargs=None, constraints=None)
        if len(composition) > 1:
            return dataclasses.replace(options, cotangent="random", has_aux=False, surrogates=())
        return options

    def examine(
        self, arguments: Arguments, inner: Composition = ()
    ) -> Iterator[tuple[Composition, Examination, list[int]]]:
        """Each composition, its findings, and the leaves that it moves along directions."""
        for mode in self._options.modes:
            composition = (*inner, mode)
            session, derived, sampled = self._derive(composition, arguments)
            with self._refusing(composition, arguments):
                examination = examine_call(session, derived)
            yield composition, examination, sampled
            # Beyond a wrong derivative there is nothing to learn.
            if examination.ok and len(composition) < self._options.order:
                yield from self.examine(arguments, composition)

    def raises(self, arguments: Arguments) -> bool:
        """Whether the user's own function, or its derivative, raises at this point."""
        derived = (self._derive(x, arguments) for x in self._every_composition())
        return any(session.raises(call) for session, call, _ in derived)

    @contextlib.contextmanager
    def _refusing(self, composition: Composition, arguments: Arguments) -> Iterator[None]:
        """Turn JAX's error into advice, if the function supports only the other mode."""

        def works(composition: Composition) -> bool:
            session, derived, _ = self._derive(composition, arguments)
            return not session.raises(derived)

        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            modes = ("rev", "fwd") if self._options.grad is None and not works(composition) else ()
            if (other := next((x for x in modes if works((x,) * len(composition))), None)) is None:
                raise
            raise UsageError(
                f"JAX cannot differentiate f in {_words(composition)}: "
                f"{one_line(error).rstrip('.')}. {_ADVICE[other]}"
            ) from error

    def _every_composition(self) -> Iterator[Composition]:
        for order in range(1, self._options.order + 1):
            yield from itertools.product(self._options.modes, repeat=order)

    def _derive(
        self, composition: Composition, arguments: Arguments
    ) -> tuple[Session, Arguments, list[int]]:
        """The derived function, its arguments, and the leaves that it moves along directions."""
        if composition == ("rev",):
            return self.session, arguments, []
        leaves, (given, fixed) = arguments.leaves, arguments.arrays
        checked = [jnp.asarray(x) if type(x) in (float, complex) else x for x in given]
        rng = np.random.default_rng([self._options.seed, Purpose.DIRECTION])
        large = [n for n, x in enumerate(leaves) if composition[-1] != "rev" and self._is_large(x)]
        values = arguments.point().values if large else Coordinates([])
        directions = {
            n: leaves[n].cast(
                typical(values[n]) * random_weights(rng, (DIRECTIONS, values[n].size))
            )
            for n in large
        }
        moving = [
            np.zeros(DIRECTIONS, float_info(leaves[n].dtype).dtype) if n in directions else x
            for n, x in enumerate(checked)
        ]
        spans = {n: (checked[n], directions[n]) for n in directions}
        session = self._session_for(composition, arguments)
        derived = session.arguments((moving, spans, tuple(fixed)))
        derived.leaves = [
            dataclasses.replace(new, path=leaf.path, name=leaf.name)
            for new, leaf in zip(derived.leaves, leaves, strict=True)
        ]
        derived.notes = arguments.notes
        return session, derived, list(directions)

    def _is_large(self, leaf: Leaf) -> bool:
        if self._options.method == "auto":
            return leaf.coordinates > MOST_FORWARD_COORDINATES
        return self._options.method == "directions" and leaf.coordinates > DIRECTIONS

    def _session_for(self, composition: Composition, arguments: Arguments) -> Session:
        latest, derived = self._latest, self._derived
        if latest is None or not arguments.traces_like(latest):
            self._derived = derived = {}
            self._latest = arguments
        if composition not in derived:
            call = FlatCall(self._f, arguments, has_aux=self._options.has_aux)
            options = self.options_for(composition)
            # A stop_gradient that only a rule holds is no choice of the function's, but a fault.
            program = self.session.traced(arguments) if len(composition) > 1 else None
            freezable = program.stops if isinstance(program, TracedProgram) else None
            prepared: Callable[[Function], Function] = lambda function: function  # noqa: E731
            if isinstance(program, TracedProgram):
                prepared = functools.partial(
                    tracing.prepared, program.trace, self._options.surrogates
                )
            function = functools.partial(
                _derived, call, prepared, composition[:-1], self._options.seed
            )
            derivative = FORWARD_MODES.get(composition[-1]) or Reverse()
            family = self.session.family
            if family and (len(composition) > 1 or "rev" in self._options.modes):
                family = family._replace(is_foremost=False)
            derived[composition] = Session(
                function, options, derivative, freezable=freezable, family=family
            )
        return derived[composition]


def prepare(
    f: Callable[..., Any], args: Sequence[Any], options: Options, points: int
) -> tuple[Compositions, Arguments]:
    """The derivatives to test, for about this many points, and the call as parsed."""
    if options.grad is None:
        has_several = len(options.modes) > 1 or options.order > 1
        family = Family(weakref.WeakValueDictionary(), is_foremost=True) if has_several else None
        session = Session(f, options, points=points, family=family)
        return Compositions(f, session, options), session.arguments(args)
    is_summed = isinstance(options.cotangent, str)
    if not is_summed or options.order != 1 or options.modes != ("rev",):
        raise UsageError(
            "grad is the gradient of the summed outputs, so it takes no cotangent, modes or order. "
            "Leave them out, or use check_jacobian or check_hessian."
        )
    given, options = Given(options.grad, "grad"), dataclasses.replace(options, cotangent="ones")
    arguments = Session(f, options, given).arguments(args)
    is_open = options.wrt is None and len(args) > 1
    if is_open and type(given.evaluate(arguments, *arguments.arrays)) is not tuple:
        # As with jax.grad, a lone gradient is that of the first argument.
        options = dataclasses.replace(options, wrt=0)
    session = Session(f, options, given, points=points)
    covered = session.arguments(args)
    checked = set(covered.leaves)
    if left := [x.name for x in arguments.leaves if x not in checked]:
        covered.notes.append(
            "grad returned no tuple, so it was taken for the gradient of the first argument. "
            f"Not checked: {text.listed(left, 4)}."
        )
    return Compositions(f, session, options), covered


def _derived(
    call: FlatCall,
    prepared: Callable[[Function], Function],
    inner: Composition,
    seed: int,
    moving: list[Value],
    spans: dict[int, Any],
    fixed: Sequence[Value],
) -> Any:
    """The function, differentiated along fixed random vectors in each of the `inner` modes."""
    function = prepared(lambda *checked: call(checked, fixed))
    for level, mode in enumerate(inner):
        key = [seed, Purpose.COTANGENT, level]
        function = functools.partial(_differentiate, function, mode, key)
    checked = [
        spans[n][0] + jnp.tensordot(x, spans[n][1], 1) if n in spans else x
        for n, x in enumerate(moving)
    ]
    if not inner:  # With its own structure, which the user's cotangent has too.
        return call.result(checked, fixed)
    return function(*checked)


def _differentiate(function: Function, mode: str, seed: list[int], *checked: Value) -> list[Value]:
    rng = np.random.default_rng(seed)

    def weights_like(x: Value) -> Value:
        leaf = Leaf("", "", x.shape, np.dtype(x.dtype))
        # With few bits, they are exact in every dtype.
        return jnp.asarray(leaf.cast(np.round(64 * random_weights(rng, leaf.coordinates)) / 64))

    if forward := FORWARD_MODES.get(mode):
        return list(forward.push_forward(function, checked, tuple(map(weights_like, checked)))[1])
    outputs, pull_back = jax.vjp(function, *checked)
    return list(pull_back(list(map(weights_like, outputs))))


def _along_directions(found: LeafReport, leaf: Leaf) -> LeafReport:
    own: dict[str, Any] = {"shape": leaf.shape, "dtype": str(leaf.dtype), "method": "directions"}
    return dataclasses.replace(found, **own, worst=(), analytic=None, numeric=None)


def _merge(reports: dict[Composition, Report]) -> Report:
    """For each leaf, its gravest result, and the first composition that gave it."""
    leaves: dict[str, LeafReport] = {}
    for composition, report in sorted(reports.items(), key=lambda pair: len(pair[0])):
        for leaf in report.leaves:
            known = leaves.get(leaf.name + leaf.path)
            if known is None or rank(leaf.verdict) < rank(known.verdict):
                words = leaf.explanation and f"{leaf.explanation} Found in {_words(composition)}."
                leaves[leaf.name + leaf.path] = dataclasses.replace(leaf, explanation=words)
    failed = [key for key, report in reports.items() if not report.ok]
    notes = [f"{'Failed in' if failed else 'Checked'} {'; '.join(map(_words, failed or reports))}."]
    notes += [note for report in reports.values() for note in report.notes]
    culprits = (culprit for report in reports.values() for culprit in report.culprits)
    return dataclasses.replace(
        next(iter(reports.values())),
        leaves=tuple(leaves.values()),
        culprits=tuple(dict.fromkeys(culprits)),
        notes=tuple(dict.fromkeys(notes)),
        _diagnosis=reports[failed[0]]._diagnosis if failed else "",
    )


def _words(composition: Composition) -> str:
    return f"{' over '.join(reversed(composition))} (order {len(composition)})"
