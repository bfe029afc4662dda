"""One check from start to end: every leaf of a program at one point."""

import dataclasses
import functools

import numpy as np

from jaxcheck._evaluate import progress
from jaxcheck._evaluate.program import FLOAT64, Arrays, Program, Pullback, ReplayError
from jaxcheck._inputs.arguments import Point
from jaxcheck._inputs.options import Options
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import PerPoint, largest, peak, spread_of
from jaxcheck._report import Verdict
from jaxcheck._verify import cotangents, tolerances
from jaxcheck._verify import native as rounding
from jaxcheck._verify.formula import Finding
from jaxcheck._verify.freeze import Freezer
from jaxcheck._verify.problem import Site

# A rule must be linear in its cotangent. A power of two keeps a linear one exact to the last bit,
# and the sign shows a rule that clips the cotangent or takes its absolute value.
SECOND_WEIGHT = -0.5
LINEAR_RTOL = 1e-9
# A GPU may take a sum in another order each time, which moves it by this share of its terms.
REORDERED = 1e-13
# Two runs of one function agree to this share of its size, and to this many narrow roundings.
VALUE_RTOL, VALUE_ROUNDINGS = 2e-6, 4
# The compiler is at fault if the plain run is this many times better than rounding's limit.
PLAIN_MARGIN = 30
UNDEFINED = "cannot be checked, since the value of f is not finite"


@dataclasses.dataclass
class Examination:
    """The findings of a check, before they are explained.

    Attributes:
        changed_outputs: Outputs that differ under autodiff, with their values without it.
        miscompiled: Whether the compiled gradient is bad where the plain one is good.
    """

    site: Site
    findings: list[Finding]
    notes: list[str] = dataclasses.field(default_factory=list)
    changed_outputs: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    miscompiled: bool = False

    def with_verdict(self, *verdicts: Verdict) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict in verdicts]

    @property
    def ok(self) -> bool:
        return not self.changed_outputs and all(finding.verdict.ok for finding in self.findings)


def examine(program: Program, point: Point, options: Options) -> Examination:
    examination = examine_site(cotangents.site_for(program, point, options))
    # vmap may be miscompiled, and a rerun in float64 may hide a cast: ask a more careful program.
    is_noisy = examination.with_verdict(Verdict.INCONCLUSIVE) and not program.is_traced
    if (examination.changed_outputs or is_noisy) and (careful := program.more_cautious()):
        second = examine_site(cotangents.site_for(careful, point, options))
        is_clearer = is_noisy and not second.with_verdict(Verdict.INCONCLUSIVE)
        if (
            is_clearer
            or second.ok
            or len(second.changed_outputs) < len(examination.changed_outputs)
        ):
            return second
    return examination


def examine_site(site: Site) -> Examination:
    examination = Examination(site, [])
    native = site.native
    compiled = filter(None, (native.outputs, site.program.compiled_alone(site.point)))
    if any(_differing(site, y, site.wide.outputs, rounding.limit(site)) for y in compiled):
        plain = _plain(site)
        if not _differing(
            site, plain.outputs, site.wide.outputs, rounding.limit(site) / PLAIN_MARGIN
        ):
            native = Pullback(plain.outputs, native.gradients)
            examination.notes.append(
                "The value of f under jit differs from a plain run by more than rounding. "
                "That is the compiler's doing, not the gradient's."
            )
    leaves = range(len(site.program.leaves))
    outputs = zip(site.program.outputs, native.outputs, strict=True)
    if bad := [f"{leaf.name} holds {_kind(y)}" for leaf, y in outputs if not np.isfinite(y).all()]:
        why = f"{UNDEFINED}: {bad[0]}."
        examination.findings = [
            Finding(n, Verdict.NONFINITE, site, explanation=why) for n in leaves
        ]
        return examination

    second = site.reweighted(SECOND_WEIGHT)
    if _differing(site, second.wide.outputs, site.wide.outputs):
        why = "cannot be judged: f gives another value each time. Fix its randomness or its state."
        examination.findings = [
            Finding(n, Verdict.INCONCLUSIVE, site, explanation=why) for n in leaves
        ]
        return examination

    progress.expect(sum(site.evaluations))
    freezers = Freezer(site), Freezer(second)
    examination.findings = [_judge_leaf(site, second, freezers, leaf) for leaf in leaves]
    examination.notes += freezers[0].notes
    _judge_rounding(examination)
    base = site.plain_outputs
    examination.changed_outputs = {n: base[n] for n in _differing(site, site.wide.outputs, base)}
    return examination


def _judge_leaf(site: Site, second: Site, freezers: tuple[Freezer, Freezer], leaf: int) -> Finding:
    native = site.native.gradients[leaf]
    if not np.isfinite(native).all():
        count = f"{np.sum(~np.isfinite(native)):,} of {native.size:,}"
        why = (
            f"has a gradient with {_kind(native)} in {count} coordinates; the value of f is finite."
        )
        return Finding(leaf, Verdict.NONFINITE, site, explanation=why)
    finding = freezers[0].judge(leaf)
    is_random = isinstance(site.options.cotangent, str) and site.options.cotangent == "random"
    if is_random and finding.verdict != Verdict.WRONG and not is_linear(site, second, leaf):
        other = freezers[1].judge(leaf)
        if other.verdict == Verdict.WRONG:
            why = (
                f"The gradient is not linear in the cotangent: this is for {SECOND_WEIGHT} times f."
            )
            return other.ruled(Verdict.WRONG, why)
    return finding


def is_linear(site: Site, second: Site, leaf: int) -> PerPoint:
    gradient, again = site.wide.gradients[leaf], second.wide.gradients[leaf] / SECOND_WEIGHT
    if np.all(is_equal := (again == gradient).all(-1)):
        return is_equal
    allowed = LINEAR_RTOL * np.abs(gradient) + REORDERED * peak(gradient)[..., None]
    return (np.abs(again - gradient) <= allowed).all(-1)


def _judge_rounding(examination: Examination) -> None:
    """Among leaves whose formula is right, find those that the user's own run gets wrong."""
    site, findings = examination.site, examination.findings
    plain = functools.cache(lambda: _plain(site))
    for leaf, finding in enumerate(findings):
        is_ok = finding.verdict.ok
        if finding.survey is None or not (is_ok or finding.verdict == Verdict.INCONCLUSIVE):
            continue
        facts = finding.survey, is_ok, finding.is_zero
        share = float(rounding.native_ruin(site, *facts))
        if share and rounding.is_step_choice(finding, share):
            examination.notes.append(
                "An adaptive solver takes other steps in float64, which moves the gradient by "
                "percents. Its tolerance, not rounding, limits the gradient."
            )
        elif share and _is_exact(site, leaf, plain()) and is_beyond_rounding(site, leaf):
            examination.miscompiled = True
            why = "The formula and a plain run are right; this is the gradient under jit."
            findings[leaf] = finding.ruled(Verdict.WRONG, why, shows_native=True)
        elif share := share or float(rounding.formula_ruin(finding.site, *facts)):
            dtype = site.program.precision.native
            why = f"has the right formula, but rounding in {dtype} puts it off by {_amount(share)}."
            findings[leaf] = finding.ruled(Verdict.IMPRECISE, why, shows_native=True)


def _is_exact(site: Site, leaf: int, run: Pullback) -> bool:
    wide = site.wide.gradients[leaf]
    allowed = rounding.limit(site) / PLAIN_MARGIN * largest(wide)
    return bool(np.abs(run.gradients[leaf] - wide).max() <= allowed)


def is_beyond_rounding(site: Site, leaf: int) -> bool:
    """Whether the native gradient is off by more than any way of rounding could explain.

    The compiler may round otherwise than a plain run, which is then right only by luck.
    """
    runs = site.program.dithered_gradients(site.point, site.cotangent, constants=False)
    spread = spread_of([run.gradients[leaf]] for run in runs)[0]
    noise = largest(spread) * site.program.precision.native_unit / epsilon(FLOAT64)
    return largest(site.native.gradients[leaf] - site.wide.gradients[leaf]) > PLAIN_MARGIN * noise


def _plain(site: Site) -> Pullback:
    try:
        return site.program.plain(site.point, site.cotangent)
    except ReplayError:  # Some operations run only under jit, so there is nothing to compare.
        return site.native


def _differing(site: Site, outputs: Arrays, expected: Arrays, share: float = 0.0) -> list[int]:
    return [n for n, differs in enumerate(differences(site, outputs, expected, share)) if differs]


def differences(site: Site, outputs: Arrays, expected: Arrays, share: float = 0.0) -> PerPoint:
    """For each output, whether it differs by more than `share`, or than two wide runs may."""
    precision = site.program.precision
    narrow = max(map(epsilon, (*precision.reference, precision.formula)))
    share = max(share, VALUE_RTOL, VALUE_ROUNDINGS * max(tolerances.automatic_rtol(site), narrow))
    if precision.iterative:
        share = max(share, tolerances.SOLVER_RTOL)
    flat = site.flattened
    # An output that nearly cancels is no more exact than its terms.
    terms = site.variation / np.max(list(map(peak, flat(site.cotangent))), axis=0)
    differs = []
    for y, z in zip(flat(outputs), flat(expected), strict=True):
        is_close = np.abs(y - z) <= share * np.maximum(peak(z), terms)[..., None]
        differs.append(~(is_close | (y == z) | (np.isnan(y) & np.isnan(z))).all(-1))
    return np.array(differs)


def _kind(array: np.ndarray) -> str:
    return "NaN" if np.isnan(array).any() else "inf"


def _amount(share: float) -> str:
    if share < 10:
        return f"{share:.1%}"
    return f"{share:,.0f} times its size" if share < 1e6 else "far more than its size"
