"""Which call of `stop_gradient` makes the gradient differ from the true one."""

from jaxcheck._jaxpr.source import Place
from jaxcheck._render import text
from jaxcheck._report import Culprit, Verdict
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure import differences
from jaxcheck._verify.measure.finding import Finding

# Each place costs a compilation, and each leaf a sequence of steps.
MOST_PLACES, MOST_LEAVES = 16, 8
# Libraries are searched only until this share of every gap is accounted for.
ENOUGH = 0.5


def blame(examination: Examination) -> list[Culprit]:
    """The calls that move the slope when they alone are frozen. Harmless ones do not."""
    findings = examination.with_verdict(Verdict.STOPPED)[:MOST_LEAVES]
    program = examination.problem.program
    reach = program.stops
    places = [place for place in reach if any(place in f.stops for f in findings)]
    places.sort(key=lambda place: bool(place.package))
    explained = dict.fromkeys((finding.leaf for finding in findings), 0.0)
    effects: dict[Place, dict[int, float]] = {}
    for place in places[:MOST_PLACES]:
        if place.package and min(explained.values()) >= ENOUGH:
            break
        reached = [finding for finding in findings if reach[place] >> finding.leaf & 1]
        shares = {f.leaf: 1.0 if len(places) == 1 else _effect(f, place) for f in reached}
        if shares := {leaf: share for leaf, share in shares.items() if share}:
            effects[place] = shares
            explained |= {leaf: explained[leaf] + share for leaf, share in shares.items()}
    ranked = sorted(effects, key=lambda place: -sum(effects[place].values()))
    return [_culprit(place, [program.leaves[n].name for n in effects[place]]) for place in ranked]


def _effect(finding: Finding, place: Place) -> float:
    """The share of the gap by which the slope moves when one call is frozen."""
    worst = finding.worst()
    problem = finding.problem.under(frozen=frozenset({place}))
    frozen = differences.by_sequence(problem, worst.directions)
    shift = abs(frozen.value[0] - worst.slopes.value[0])
    is_real = shift > frozen.error[0] + worst.budget.total[0]
    return min(float(shift / worst.gaps[0]), 1.0) if is_real else 0.0


def _culprit(place: Place, names: list[str]) -> Culprit:
    where = f"{place.function} ({place}{f', in {place.package}' if place.package else ''})"
    listed = text.listed(names, 3)
    explanation = (
        f"stop_gradient in {where} cuts part of the gradient of {listed}. If that is meant, pass "
        "stop_gradient='freeze' to check the rest; if not, remove it."
    )
    return Culprit("stop_gradient", "stop_gradient", place.file, place.line, explanation)
