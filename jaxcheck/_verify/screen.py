"""Passing the plain points of a sweep on the device, so that only the others come to the host.

At each point it takes the first measurements that the driver would, and passes the point only if
none of them calls for another. It makes no exception, tries no hypothesis and fails nothing.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate.moves import moved, split, weigh_lanes
from jaxcheck._evaluate.program import Branches, Variant, first
from jaxcheck._evaluate.reductions import Size
from jaxcheck._evaluate.vmapped import GRADIENT_LANES, VmappedProgram
from jaxcheck._inputs.arguments import Points
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr.disturb import Controls
from jaxcheck._jaxpr.structure import FLOAT64, Value, epsilon
from jaxcheck._jaxpr.widen import run_widened, widened
from jaxcheck._numerics import steps, windows
from jaxcheck._numerics.arrays import Flags, Floats, peak, reach, typical
from jaxcheck._numerics.budget import PROOF, ErrorBudget
from jaxcheck._numerics.decide import UNCERTAINTY_WIDE, Rank, decide
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._numerics.slopes import WORTH_REFINING, Depth, Slopes
from jaxcheck._verify import exceptions, plan
from jaxcheck._verify.hypotheses import branch
from jaxcheck._verify.measure import cotangents, faint, formula, kinks, noise, pointer, refine
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import coordinates
from jaxcheck._verify.measure.values import VALUE_RTOL
from jaxcheck._verify.problem import Problem

# For fewer points, compiling the screen would take longer than the host does to judge them.
FEWEST_POINTS = 2048
# Beyond this, the moves of a single point are a large batch, and the host's share is small.
MOST_COORDINATES = 1024


class Screened(NamedTuple):
    """For each point, whether it passes; and if so, the `gap` and the `error` of each leaf."""

    passes: Flags
    gaps: Floats
    errors: Floats


def applies(program: VmappedProgram, points: Points, options: Options) -> bool:
    """Whether a point of this program can be plain, with nothing assumed and nothing run on."""
    problem = Problem(program, points, [], options)
    return (
        len(points) >= FEWEST_POINTS
        and sum(leaf.coordinates for leaf in program.leaves) <= MOST_COORDINATES
        and set(plan.methods_of(problem)) == {"coordinates"}
        and all(map(problem.is_widened, range(len(program.leaves))))
        and not any(path.is_opaque or path.solver for path in program.paths)
        and not any(leaf.is_complex for leaf in (*program.leaves, *program.outputs))
        and not (options.step or options.surrogates or program.is_on_host)
    )


def screened(program: VmappedProgram, points: Points, options: Options) -> Screened:
    example = cotangents.problem_for(program, points[:1], options, balances=False)
    weightings = [first(x.cotangent) for x in (example, cotangents.positive(example)) if x]

    def judge(*inputs: Any) -> list[Value]:
        *held, leaves, runs = inputs
        return _Point(example, program, held, leaves).judged(weightings, runs)

    count = sum(leaf.coordinates for leaf in program.leaves)
    lanes = 10 * count + 10 * GRADIENT_LANES  # At most, with every guard and rule.
    return Screened(*program.beside_users_runs(judge, lanes, points, weightings))


class _Run(NamedTuple):
    outputs: list[Value]
    gradients: list[Value]


class _Point:
    """One point, traced under `vmap`. The problem gives only what is the same at every point."""

    def __init__(
        self, problem: Problem, program: VmappedProgram, held: list[Value], leaves: list[Value]
    ) -> None:
        self._problem, self._program, self._held = problem, program, list(map(widened, held))
        self._replays, self._paths = program.compiled.replays, program.paths
        self._values = [widened(x).ravel() for x in leaves]
        self._origin, self._weights = jnp.concatenate(self._values), first(problem.cotangent)
        self._edges = np.cumsum([0, *(x.size for x in leaves)])
        self._typical = [
            typical(x) if x.size > 1 else jnp.where(x[0], abs(x[0]), 1) for x in self._values
        ]
        pairs = zip(self._values, self._typical, strict=True)
        self._scales: list[Value] = [jnp.maximum(abs(x), scale) for x, scale in pairs]
        self._unit, self._alike = epsilon(program.widest), noise.alike(problem)
        self._wide = self._run(self._replays.wide(Variant()))

    def judged(self, weightings: Sequence[Any], runs: Sequence[Any]) -> list[Value]:
        outputs, comparisons, is_plain = self._compared()
        pairs = zip(outputs, self._wide.outputs, strict=True)
        is_plain += [_is_near(y, z, VALUE_RTOL) for y, z in pairs]
        is_plain += [*self._within_limit(weightings, runs), *self._alike_otherwise()]
        pairs = zip(comparisons, self._values, strict=True)
        return [
            functools.reduce(jnp.logical_and, is_plain),
            jnp.stack([peak(now.gaps * reach(x)) for now, x in pairs]),
            jnp.stack([peak(formula.errors_of(now)) for now in comparisons]),
        ]

    def _compared(self) -> tuple[list[Value], list[Comparison], list[Value]]:
        """The function's own outputs, a comparison for each leaf, and what must hold of those."""
        scales: Value = jnp.concatenate(self._scales)
        share = steps.first_share(self._unit)
        lengths = share * scales[:, None]
        if any(path.has_guards for path in self._paths):
            lengths = jnp.hstack([lengths, windows.clearing_steps(scales)])
        lanes = self._moved(lengths)
        changes, sizes = (x.reshape(2, *lengths.shape) for x in weigh_lanes(self._weights, lanes))
        comparisons, is_plain = [], []
        for n, path in enumerate(self._paths):
            own = slice(*self._edges[n : n + 2])
            whole = sum(jnp.sum(abs(self._weights[m] * lanes[m][0])) for m in path.outputs)
            size, (up, down) = sizes[:, own, 0].max(0), changes[:, own]
            measured: tuple[Value, Value, Value, Value] = (
                up[:, 0],
                down[:, 0],
                jnp.where(size > 0, size, whole),
                lengths[own, 0],
            )
            comparisons.append(
                now := self._comparison(
                    n, steps.by_one_step(*measured, self._scales[n], self._unit)
                )
            )
            if not path.outputs:
                is_plain.append((now.analytic == 0).all())
                continue
            is_plain.append(self._is_borne_out(n, now, share))
            if path.has_guards:
                around, allowed = ((up - down) / (2 * lengths[own]))[:, 1:], now.budget.total
                is_plain.append(~windows.is_suspect(around, now.slopes.value, allowed).any())
            if faint.may_drown(self._problem, n):
                ups = [
                    y[1:].reshape(2, *lengths.shape, -1)[0, own, 0] - y[0].ravel() for y in lanes
                ]
                felt = jnp.hstack(
                    [abs(ups[m] * self._weights[m].ravel()).max(0) for m in path.outputs]
                )
                is_plain.append((cotangents.IMBALANCE * felt >= felt.max()).all())
        return [y[0] for y in lanes], comparisons, is_plain

    def _moved(self, lengths: Value) -> list[Value]:
        """The outputs at the point, and then after each coordinate's steps up, and down."""
        function, vector = self._replays.function(Variant()), self._replays.packed(Controls())
        places = np.tile(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths.shape[1]), 2)

        def evaluate(place: Value, step: Value) -> list[Value]:
            flat = moved(self._origin, 1.0, place, place + 1, step)
            return run_widened(function, vector, *self._held, *split(self._program.leaves, flat))

        signed = jnp.concatenate([jnp.zeros(1), lengths.ravel(), -lengths.ravel()])
        return list(
            jax.lax.optimization_barrier(jax.vmap(evaluate)(np.pad(places, (1, 0)), signed))
        )

    def _comparison(self, leaf: int, slopes: Slopes) -> Comparison:
        directions = coordinates(self._problem, leaf)
        budget = ErrorBudget.of(
            slopes.error * (PROOF if self._program.widest == FLOAT64 else 1),
            tolerance=refine.tolerance(self._problem, directions, slopes.value),
        )
        return Comparison(directions, self._wide.gradients[leaf], slopes, budget)

    def _is_borne_out(self, leaf: int, now: Comparison, share: float) -> Value:
        kink = steps.suspected_kinks(now.slopes, share)
        slopes = dataclasses.replace(now.slopes, kink=kink)
        standard = formula.standard_for(self._problem, leaf)
        sharp = UNCERTAINTY_WIDE if self._program.in_float32 else WORTH_REFINING[Depth.ONE_STEP]
        is_sharp = (kink == 0) & (slopes.error <= sharp * slopes.scale) & (slopes.scale > 0)
        ranks = decide(now.analytic, slopes, now.budget, standard).ranks
        return (ranks == int(Rank.PASS)) & is_sharp.all()

    def _within_limit(self, weightings: Sequence[Any], runs: Sequence[Any]) -> Iterator[Value]:
        """The gate's limit, on each gradient that the user may get."""
        for weights, results in zip(weightings, runs, strict=True):
            is_first = weights is weightings[0]
            wide = self._wide if is_first else self._run(self._replays.wide(Variant()), weights)
            for run in map(self._as_run, results):
                yield from (jnp.isfinite(y).all() for y in run.outputs)
                for n, (ours, theirs) in enumerate(zip(wide.gradients, run.gradients, strict=True)):
                    error, whole = _size(theirs - ours), _size(ours)
                    usual = _size(self._wide.gradients[n])
                    whole = whole.or_else(usual, usual.norm >= whole.norm)
                    yield error.is_finite & exceptions.is_within_limit(
                        self._problem, n, error, whole
                    )

    def _alike_otherwise(self) -> Iterator[Value]:
        """That the gradient stays as it is under each change that a hypothesis would look at."""
        problem, replays, leaves = self._problem, self._replays, range(len(self._paths))
        live, ruled = replays.wide(Variant()), [n for n in leaves if self._paths[n].has_rule]

        def alike(run: _Run, share: float, among: Sequence[int] = leaves) -> Iterator[Value]:
            pairs = zip(among, run.gradients, strict=True)
            return (_is_near(x, self._wide.gradients[n], share) for n, x in pairs)

        if ruled and cotangents.is_random(problem):
            outputs, gradients = self._run(
                live, [cotangents.SECOND_WEIGHT * w for w in self._weights]
            )
            yield from alike(
                _Run(outputs, [x / cotangents.SECOND_WEIGHT for x in gradients]), self._alike
            )
        if any(path.has_branches for path in self._paths):
            nudge = max(noise.BESIDE, noise.least_nudge(problem, 0))
            sizes = [
                jnp.where(x != 0, abs(x), y)
                for x, y in zip(self._values, self._typical, strict=True)
            ]
            speeds = random_weights(problem.rng(Purpose.NEARBY), self._origin.size)
            moves = np.outer([nudge, -nudge], speeds) * jnp.concatenate(sizes)
            runs = jax.vmap(lambda move: self._run(live, flat=self._origin + move))(moves)
            yield from alike(runs, kinks.JUMP * nudge)
        if any(branch.may_take_other_branches(problem, n) for n in leaves):
            own = self._run(replays.wide(Variant(Branches.NATIVE)))
            yield from alike(own, self._alike)
            yield from map(
                _is_near, own.outputs, self._wide.outputs, [self._alike] * len(own.outputs)
            )
        if self._program.in_float32:
            vectors = np.array([replays.packed(Controls(phase=x)) for x in noise.PHASES])
            rounded = replays.randomly_rounded(with_gradients=True)
            runs = jax.vmap(lambda vector: self._run(rounded, vector=vector))(vectors)
            yield from alike(runs, min(formula.limit(problem, n) for n in leaves))
        if self._program.in_float32 and ruled:
            yield from alike(
                self._run(replays.rule_free(Variant(), ruled)), pointer.RTOL_IN_FLOAT32, ruled
            )

    def _run(self, replay: Any, weights: Any = None, flat: Any = None, vector: Any = None) -> _Run:
        vector = self._replays.packed(Controls()) if vector is None else vector
        leaves = split(self._program.leaves, self._origin if flat is None else flat)
        cotangent = map(jnp.asarray, self._weights if weights is None else weights)
        return self._as_run(replay(jnp.asarray(vector), *self._held, *leaves, *cotangent))

    def _as_run(self, results: Sequence[Value]) -> _Run:
        count, arrays = len(self._weights), [widened(jnp.asarray(x)) for x in results]
        return _Run(arrays[:count], [x.ravel() for x in arrays[count:]])


def _size(values: Value) -> Size:
    return Size._make([jnp.linalg.norm(values), peak(values), jnp.isfinite(values).all()])


def _is_near(values: Value, others: Value, share: float) -> Value:
    return (abs(values - others) <= share * peak(others.ravel())).all()
