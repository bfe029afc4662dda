"""A kink that no coordinate shows, so that their slopes do not add up to that along a move of all.

On a tied median every coordinate alone is flat, and a zero gradient fits each of them. This only
says where to look. It goes by differences, since a wrong gradient need not jump there.
"""

import numpy as np

from jaxcheck._numerics.arrays import Flags, Floats, PerPoint, finite, norm
from jaxcheck._numerics.decide import CLEAR
from jaxcheck._numerics.draws import Purpose
from jaxcheck._numerics.ties import SMOOTH
from jaxcheck._verify.measure import differences, formula, kinks, pointer
from jaxcheck._verify.problem import Problem, remembered, shifts

# A kink leaves one gap at all these shares of the coordinates. A narrow bend or noise does not.
SHARES = kinks.NEAR, kinks.CLEAR_OF_KINK, 1e-9, 1e-12


def is_found(problem: Problem, leaf: int) -> Flags:
    # Moved points cannot keep stopped values frozen.
    if problem.variant.frozen or not (kinks.may_jump(problem, leaf) or _is_hinted(problem, leaf)):
        return np.zeros(len(problem), bool)
    is_open = np.zeros(len(problem), bool)
    for share in SHARES[:2]:
        gap, noise, bends = _gap(problem, share, None)
        is_kink = ~is_open & (np.abs(gap) > noise + bends[leaf])
        for other in SHARES:
            if is_kink.any():
                there, blur, _ = _gap(problem, other, None)
                is_kink &= ~(CLEAR * (np.abs(there) + blur) < np.abs(gap))
        if is_kink.any():  # Another leaf's kink or fault leaves the gap when this one stands still.
            is_open |= is_kink & (CLEAR * np.abs(_gap(problem, share, leaf)[0] - gap) > np.abs(gap))
    return is_open


def _is_hinted(problem: Problem, leaf: int) -> bool:
    """In a large model: the leaf is ranked, and a rule differs from JAX's with no fault found."""
    leads = pointer.leads(problem) if problem.program.paths[leaf].has_ranks else {}
    found = (formula.in_first_pass(problem, n) for n, x in leads.items() if x.is_suspect.any())
    return any(x is None or x.verdict.ok for x in found)


@remembered
def _gap(problem: Problem, share: float, still: int | None) -> tuple[PerPoint, PerPoint, Floats]:
    """A random move's slope less the gradient's, and what rounding or each leaf's bends may add."""
    moves = shifts(problem, share, problem.rng(Purpose.NEARBY))
    moves = [move * (n != still) for n, move in enumerate(moves)]
    terms = [finite(g * move) for g, move in zip(problem.wide.gradients, moves, strict=True)]
    gap = differences.across(problem, moves) / 2 - np.hstack(terms).sum(-1)
    noise = CLEAR * differences.rounding_of_all(problem)
    return gap / share, noise / share, SMOOTH * np.array(list(map(norm, terms))) / share
