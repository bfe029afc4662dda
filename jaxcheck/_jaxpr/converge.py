"""A widened replay in which solvers go on past their tolerances."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxcheck._jaxpr import literals, source, structure
from jaxcheck._jaxpr.analysis import Dependence
from jaxcheck._jaxpr.disturb import Disturb
from jaxcheck._jaxpr.replay import any_lane, select_lanes, spoiled, while_loop
from jaxcheck._jaxpr.solvers import Solver
from jaxcheck._jaxpr.structure import Equation, Value

# For each unit of effort, a loop takes as many rounds again, and these few more.
FURTHER_ROUNDS = 4
# A clock advances by the same amount in each round, to this share.
STEADY_CLOCK = 1e-6
# A loop that more rounds move by this share had not been solving anything.
FAR = 0.5


class _State(NamedTuple):
    """`stopped` is the carry after the `needed` rounds that the loop's own test asks for."""

    count: Value
    needed: Value
    is_needed: Value
    stopped: list[Value]
    carry: list[Value]


class Converge(Disturb):
    """Each solver has an entry in `Controls.efforts`, and is left as it is where that is 0.

    For an adaptive loop, the effort multiplies its error estimate. An iterative one gets more
    rounds; with a negative effort, only if it had run out of them.
    """

    def __init__(
        self,
        vector: Value,
        unshared: Sequence[literals.Key],
        solvers: Sequence[Solver],
        frozen: Collection[source.Place] = (),
        *,
        enabled: bool = True,
    ) -> None:
        super().__init__(vector, unshared, frozen, enabled=enabled)
        self._solvers = {eqn: n for n, solver in enumerate(solvers) for eqn in solver.controlled}

    def equation(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        if eqn not in self._solvers:
            return super().equation(eqn, inputs)
        effort = self.controls.efforts[self._solvers[eqn]]
        if eqn.primitive.name == "while":
            return self._run_on(eqn, inputs, effort)
        return [jnp.maximum(effort, 1) * y for y in super().equation(eqn, inputs)]

    def _run_on(self, eqn: Equation, inputs: list[Value], effort: Value) -> list[Value]:
        for_condition, for_body, start = structure.split_while(eqn, inputs)
        limit, tolerances = self.most_rounds(), _tolerances(eqn)
        flags = [n for n in _tested(eqn) if eqn.outvars[n].aval.dtype == bool]

        def is_active(carry: list[Value]) -> Value:
            return self.run(eqn.params["cond_jaxpr"], [*for_condition, *carry])[0]

        def has_run_out(stopped: list[Value]) -> Value:
            """Whether it would go on with its counters set back."""
            pairs = zip(start, stopped, strict=True)
            rewound = [a if jnp.issubdtype(a.dtype, jnp.integer) else b for a, b in pairs]
            return any_lane(is_active(rewound))

        def goes_on(state: _State) -> Value:
            further = jnp.where(has_run_out(state.stopped), abs(effort), effort)
            is_further = state.count - state.needed < further * (state.needed + FURTHER_ROUNDS)
            return jnp.where(state.is_needed, state.count < limit, is_further)

        def advance(state: _State) -> _State:
            count, needed, is_needed, stopped, old = state
            # A body that is told it has finished may stand still.
            given = [
                jnp.where(is_needed, x, start[n]) if n in flags else x for n, x in enumerate(old)
            ]
            held = [x * is_needed if n in tolerances else x for n, x in enumerate(for_body)]
            new = self.run(eqn.params["body_jaxpr"], [*held, *given])
            if structure.is_vmapped_loop(eqn):
                new = list(
                    map(functools.partial(select_lanes, is_active(old) | ~is_needed), new, old)
                )
            # At its exact solution a method may divide zero by zero.
            new = _chosen(is_needed | (_nonfinite(new) <= _nonfinite(old)), new, old)
            is_still_needed, stopped = (
                is_needed & any_lane(is_active(new)),
                _chosen(is_needed, new, stopped),
            )
            return _State(count + 1, needed + is_needed, is_still_needed, stopped, new)

        first = _State(np.int32(0), np.int32(0), any_lane(is_active(start)), start, start)
        count, needed, is_unfinished, stopped, carry = while_loop(goes_on, advance, first)
        speeds = [
            ((stopped[n] - start[n]) / needed, (carry[n] - stopped[n]) / (count - needed))
            for n in _tested(eqn)
            if structure.is_inexact(start[n])
        ]
        # A loop whose test reads only a clock stops where it is meant to.
        ticks = [
            (abs(after - before) < STEADY_CLOCK * abs(before)).all() for before, after in speeds
        ]
        is_near = _was_near(start, stopped, carry, jnp.where(has_run_out(stopped), 1, FAR))
        is_solver = ~jnp.all(jnp.array(ticks or [False])) & is_near
        # Counters and flags stay as they were, since a library reads its success from them.
        carry = [a if structure.is_inexact(a) else b for a, b in zip(carry, stopped, strict=True)]
        return spoiled(is_unfinished, _chosen(is_solver, carry, stopped))


def _tested(loop: Equation) -> list[int]:
    """The positions in the carry that the loop's test reads."""
    positions = range(len(loop.outvars))
    masks = [0] * loop.params["cond_nconsts"] + [1 << n for n in positions]
    (read,) = Dependence(loop.params["cond_jaxpr"], masks).outputs
    return [n for n in positions if read >> n & 1]


def _tolerances(loop: Equation) -> list[int]:
    """The constants of the body that the test shares, and that are only ever compared with."""
    for_condition, for_body, _ = structure.split_while(loop, loop.invars)
    body, found = structure.opened(loop.params["body_jaxpr"]), []
    for n, (given, var) in enumerate(zip(for_body, body.invars, strict=False)):
        uses = (eqn for eqn in body.eqns if any(x is var for x in eqn.invars))
        if any(x is given for x in for_condition) and all(map(structure.is_float_ordering, uses)):
            found += [n] * structure.is_inexact(var.aval)
    return found


def _was_near(start: list[Value], stopped: list[Value], limit: list[Value], share: Value) -> Value:
    """Whether the loop had come this near to anything. One that only halves a number has not."""
    triples = (x for x in zip(start, stopped, limit, strict=True) if structure.is_inexact(x[0]))
    near = [(a != c).any() & (abs(c - b).sum() < share * abs(c).sum()) for a, b, c in triples]
    return jnp.any(jnp.array(near, bool))


def _chosen(condition: Value, first: list[Value], second: list[Value]) -> list[Value]:
    return [jnp.where(condition, a, b) for a, b in zip(first, second, strict=True)]


def _nonfinite(carry: list[Value]) -> Any:
    return sum(jnp.sum(~jnp.isfinite(x)) for x in filter(structure.is_inexact, carry))
