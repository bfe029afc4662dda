"""Measuring what the wrong leaves of a check have in common."""

import math

import numpy as np

from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import describe, whole_tree
from jaxcheck._jaxpr import meshes
from jaxcheck._numerics.arrays import norm
from jaxcheck._report import Verdict
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.hypotheses import replicas
from jaxcheck._verify.measure import formula
from jaxcheck._verify.measure.finding import Finding, Reason

# The copies of this many leaves are combined, on the host.
MOST_COMBINED = 8


def diagnosis(examination: Examination) -> str:
    """One sentence for the whole tree, or nothing."""
    wrong, program = examination.with_verdict(Verdict.WRONG), examination.problem.program
    if apart := [x for x in wrong if x.reason == Reason.REPLICAS]:
        copies = replicas.differing(examination.problem)
        measured = [x for x in apart if x.comparison and not x.outcome.is_zero[0]]
        smallest = sorted(measured, key=lambda x: program.leaves[x.leaf].coordinates)
        are_parts = bool(measured) and all(map(_are_parts, smallest[:MOST_COMBINED]))
        return whole_tree.replicas(copies[apart[0].leaf].axis, are_parts)
    if not wrong:
        return ""
    factors = []
    for finding in wrong:
        factors.append(describe.factor(finding))
        if math.isnan(factors[-1]):
            break
    others = sum(
        x.verdict != Verdict.WRONG and not x.outcome.is_zero[0] for x in examination.findings
    )
    axes = meshes.sizes(program.trace.pullback) if isinstance(program, TracedProgram) else {}
    twins = {x.leaf: twin.leaf for x in wrong if (twin := describe.twin(x, wrong))}
    names = [leaf.name for leaf in program.leaves]
    pairs = [(names[a], names[b]) for a, b in twins.items() if a < b and twins.get(b) == a]
    return whole_tree.common_factor(factors, others, axes) or whole_tree.swapped(pairs)


def _are_parts(finding: Finding) -> bool:
    """Whether the mean or the sum of the devices' gradients is the true one, but for rounding."""
    assert finding.comparison is not None
    problem, now = finding.problem, finding.comparison
    if (copies := replicas.differing(problem)[finding.leaf].stacked()) is None:
        return False
    flats = problem.program.leaves[finding.leaf].flatten_gradient(copies)
    allowed = formula.limit(problem, finding.leaf) * norm(now.slopes.value)
    totals = flats.mean(0, keepdims=True), flats.sum(0, keepdims=True)
    return any(np.all(norm(now.directions.along(x) - now.slopes.value) <= allowed) for x in totals)
