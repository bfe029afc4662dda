"""Passing the plain points of a sweep on the device, so that only the others come to the host.

At each point it takes the first measurements that the driver would, and passes the point only if
none of them calls for another. It makes no exception, tries no hypothesis and fails nothing.
"""

import functools
import itertools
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
from jaxcheck._jaxpr.precision import epsilon
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.widen import run_widened, widened
from jaxcheck._numerics import steps, windows
from jaxcheck._numerics.arrays import Flags, Floats, peak, reach, typical
from jaxcheck._numerics.budget import PROOF, ErrorBudget
from jaxcheck._numerics.decide import UNCERTAINTY_WIDE, Rank, decide
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._numerics.slopes import WORTH_REFINING, Depth
from jaxcheck._verify import exceptions, plan
from jaxcheck._verify.hypotheses import branch
from jaxcheck._verify.measure import (
    cotangents,
    faint,
    formula,
    guards,
    kinks,
    lone,
    noise,
    pointer,
    refine,
)
from jaxcheck._verify.measure.comparison import Comparison
from jaxcheck._verify.measure.directions import coordinates
from jaxcheck._verify.measure.values import VALUE_RTOL
from jaxcheck._verify.problem import Problem

# With fewer coordinates over all points, the host judges them before the screen is compiled.
FEWEST_IN_ALL = 2**19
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
    count = sum(leaf.coordinates for leaf in program.leaves)
    return (
        FEWEST_IN_ALL / len(points) <= count <= MOST_COORDINATES
        and set(plan.methods_of(problem)) == {"coordinates"}
        and all(map(problem.is_widened, range(len(program.leaves))))
        and not any(path.is_opaque or path.solver for path in program.paths)
        and not any(leaf.is_complex for leaf in (*program.leaves, *program.outputs))
        and not (options.step or options.surrogates or program.is_on_host)
    )


def screened(program: VmappedProgram, points: Points, options: Options) -> Screened:
    example = cotangents.problem_for(program, points[:1], options)
    # In full precision, a share of the limit for the whole will do in place of its parts.
    paths = (x for n, x in enumerate(program.paths) if not faint.holds_tails(example, n))
    parts = dict.fromkeys(x for path in paths for x in lone.parts(example, path.outputs))
    weighted = [x for x in (example, cotangents.positive(example), *parts) if x]

    def judge(*inputs: Any) -> list[Value]:
        *held, leaves, runs = inputs
        return _Point(example, program, held, leaves).judged(weighted, runs)

    count = sum(leaf.coordinates for leaf in program.leaves)
    # This is the most that a point takes, with every guard and rule.
    lanes = 10 * count + (10 + len(parts)) * GRADIENT_LANES
    weightings = [first(x.cotangent) for x in weighted]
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
        self._spans = list(itertools.pairwise(np.cumsum([0, *(x.size for x in leaves)])))
        self._typical = jnp.concatenate([jnp.full_like(x, typical(x)) for x in self._values])
        self._scales: Value = jnp.maximum(abs(self._origin), self._typical)
        self._unit, self._live = epsilon(program.widest), self._replays.wide(Variant())
        self._wide = self._run(self._live)

        # A row for each coordinate: its one step, and then those that would clear a window.
        lengths = [steps.first_share(self._unit) * self._scales[:, None]]
        if any(path.has_guards for path in self._paths):
            lengths.append(windows.clearing_steps(self._scales))
        self._lengths: Value = jnp.hstack(lengths)
        self._lanes = self._moved()
        weighed = weigh_lanes(self._weights, self._lanes)
        self._changes, self._sizes = (x.reshape(2, *self._lengths.shape) for x in weighed)

    def judged(self, weighted: Sequence[Problem], runs: Sequence[Any]) -> list[Value]:
        comparisons = list(map(self._compared, range(len(self._paths))))
        pairs = zip(self._lanes, self._wide.outputs, strict=True)
        conditions = [
            *(_is_near(lanes[0], y, VALUE_RTOL) for lanes, y in pairs),
            *(x for now in comparisons for x in self._borne_out(now)),
            *self._alike_otherwise(),
            *(self._alike_in_float32() if self._program.in_float32 else ()),
            *self._within_limit(weighted, runs),
        ]
        gaps = (now.gaps * reach(x) for now, x in zip(comparisons, self._values, strict=True))
        return [
            functools.reduce(jnp.logical_and, conditions),
            jnp.stack(list(map(peak, gaps))),
            jnp.stack([peak(formula.errors_of(now)) for now in comparisons]),
        ]

    def _moved(self) -> list[Value]:
        """The outputs at the point, and then after each step up, and after each step down."""
        function, vector = self._replays.function(Variant()), self._replays.packed(Controls())
        places = np.tile(np.indices(self._lengths.shape, np.int32)[0].ravel(), 2)

        def evaluate(place: Value, step: Value) -> list[Value]:
            flat = moved(self._origin, 1.0, place, place + 1, step)
            return run_widened(function, vector, *self._held, *split(self._program.leaves, flat))

        signed = jnp.concatenate([jnp.zeros(1), self._lengths.ravel(), -self._lengths.ravel()])
        lanes = jax.vmap(evaluate)(np.pad(places, (1, 0)), signed)
        return list(jax.lax.optimization_barrier(lanes))

    def _compared(self, leaf: int) -> Comparison:
        own, outputs = slice(*self._spans[leaf]), self._paths[leaf].outputs
        (up, down), sizes = self._changes[:, own, 0], self._sizes[:, own, 0].max(0)
        # Outputs that did not move may only have rounded back to themselves.
        whole = sum(jnp.sum(abs(self._weights[n] * self._lanes[n][0])) for n in outputs)
        moving: Value = jnp.where(sizes > 0, sizes, whole)
        lengths = self._lengths[own, 0]
        slopes = steps.by_one_step(up, down, moving, lengths, self._scales[own], self._unit)
        slopes.kink = steps.suspected_kinks(slopes, steps.first_share(self._unit))
        directions = coordinates(self._problem, leaf)
        budget = ErrorBudget.of(
            slopes.error * (1 if self._program.in_float32 else PROOF),
            tolerance=refine.tolerance(self._problem, directions, slopes.value),
        )
        return Comparison(directions, self._wide.gradients[leaf], slopes, budget)

    def _borne_out(self, now: Comparison) -> Iterator[Value]:
        """That one step is sharp and agrees, in no window, and with no output drowned."""
        leaf, slopes = now.directions.leaf, now.slopes
        own, path = slice(*self._spans[leaf]), self._paths[leaf]
        if not path.outputs:
            yield (now.analytic == 0).all()
            return
        standard = formula.standard_for(self._problem, leaf)
        yield decide(now.analytic, slopes, now.budget, standard).ranks == int(Rank.PASS)
        sharp = UNCERTAINTY_WIDE if self._program.in_float32 else WORTH_REFINING[Depth.ONE_STEP]
        yield ((slopes.kink == 0) & (slopes.error < sharp * slopes.scale)).all()
        if path.has_guards:
            up, down = self._changes[:, own, 1:]
            around = (up - down) / (2 * self._lengths[own, 1:])
            yield ~windows.is_suspect(around, slopes.value, now.budget.total).any()
        if faint.may_drown(self._problem, leaf):
            felt = jnp.concatenate([self._responses(n)[own].max(0) for n in path.outputs])
            yield (felt >= faint.ROUGHLY_FAINT * felt.max()).all()

    def _responses(self, output: int) -> Value:
        """For each coordinate, how far its step up moved each weighted element of an output."""
        lanes = self._lanes[output]
        changes = (lanes[1:] - lanes[0]) * self._weights[output]
        return abs(changes.reshape(2, *self._lengths.shape, -1)[0, :, 0])

    def _alike_otherwise(self) -> Iterator[Value]:
        """That the gradient stays as it is under each change that a hypothesis would look at."""
        problem, share = self._problem, noise.alike(self._problem)
        if any(path.has_rule for path in self._paths) and cotangents.is_random(problem):
            factor = cotangents.SECOND_WEIGHT
            second = self._run(self._live, [factor * w for w in self._weights])
            yield from self._alike([x / factor for x in second.gradients], share)
        if any(path.has_branches for path in self._paths):
            nudge = max(noise.BESIDE, noise.finest(problem))
            sizes = jnp.where(self._origin != 0, abs(self._origin), self._typical)
            yield from self._alike(self._to_both_sides(nudge * sizes), kinks.JUMP * nudge)
        if any(guards.may_open(problem, n) for n in range(len(self._paths))):
            # Noise may hide a window from the steps, but not from the gradients beyond it.
            beyond = self._to_both_sides(2 * windows.hair(self._scales))
            limit = min(formula.limit(problem, n) for n in range(len(beyond)))
            yield from self._alike([x.mean(0) for x in beyond], min(limit, windows.LEAST_TAKEN))
        if any(branch.may_take_other_branches(problem, n) for n in range(len(self._paths))):
            own = self._run(self._replays.wide(Variant(Branches.NATIVE)))
            yield from self._alike(own.gradients, share)
            yield from map(_is_near, own.outputs, self._wide.outputs, itertools.repeat(share))

    def _to_both_sides(self, lengths: Value) -> list[Value]:
        """The gradients after a random move of about these lengths, and after the opposite one."""
        speeds = random_weights(self._problem.rng(Purpose.NEARBY), self._origin.size)
        beside = self._origin + np.outer([1, -1], speeds) * lengths
        return list(jax.vmap(lambda flat: self._run(self._live, flat=flat))(beside).gradients)

    def _alike_in_float32(self) -> Iterator[Value]:
        """That float32 does not lose the gradient, and that JAX's own rules give the same."""
        replays, leaves = self._replays, range(len(self._paths))
        vectors = np.array([replays.packed(Controls(phase=x)) for x in noise.PHASES])
        rounded = replays.randomly_rounded(with_gradients=True)
        runs = jax.vmap(lambda vector: self._run(rounded, vector=vector))(vectors)
        shares = (formula.limit(self._problem, n) * self._sure_share(n) for n in leaves)
        yield from self._alike(runs.gradients, min(shares))
        if any(path.has_rule for path in self._paths):
            rule_free = self._run(replays.rule_free(Variant(), leaves))
            yield from self._alike(rule_free.gradients, pointer.RTOL_IN_FLOAT32)

    def _within_limit(self, weighted: Sequence[Problem], runs: Sequence[Any]) -> Iterator[Value]:
        """The gate's limit, on each gradient that the user may get."""
        is_within = functools.partial(exceptions.is_within_limit, self._problem)
        usual = list(map(_size, self._wide.gradients))
        shares = [self._sure_share(n) for n in range(len(usual))]
        for problem, results in zip(weighted, runs, strict=True):
            weights = first(problem.cotangent)
            wide = self._wide if problem is self._problem else self._run(self._live, weights)
            for run in map(self._as_run, results):
                yield from (jnp.isfinite(y).all() for y in run.outputs)
                for n, (ours, theirs) in enumerate(zip(wide.gradients, run.gradients, strict=True)):
                    error, whole = _size((theirs - ours) / shares[n]), _size(ours)
                    if not problem.is_evened:
                        whole = whole.or_else(usual[n], usual[n].norm >= whole.norm)
                    yield error.is_finite & is_within(n, error, whole)

    def _sure_share(self, leaf: int) -> float:
        """The share of the limit within which nothing needs to be held to it alone."""
        problem, outputs = self._problem, self._paths[leaf].outputs
        is_divided = faint.has_quantities(problem, leaf) or lone.parts(problem, outputs)
        return faint.FAINT if is_divided and faint.holds_tails(problem, leaf) else 1.0

    def _alike(self, gradients: Sequence[Value], share: float) -> Iterator[Value]:
        return map(_is_near, gradients, self._wide.gradients, itertools.repeat(share))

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
