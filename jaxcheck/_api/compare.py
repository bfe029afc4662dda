"""The entry point `compare`: one implementation against another."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.program import Program
from jaxcheck._evaluate.session import Session, environment
from jaxcheck._explain import patterns, summary
from jaxcheck._explain.culprits.diagnose import diagnose
from jaxcheck._harness import entry_point
from jaxcheck._inputs.options import OptionKeywords, parse_options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.structure import epsilon
from jaxcheck._numerics.arrays import largest
from jaxcheck._report import LeafReport, Report, Verdict
from jaxcheck._verify import cotangents, native, tolerances
from jaxcheck._verify.formula import nearby_sites
from jaxcheck._verify.problem import Site
from jaxcheck._verify.run import SECOND_WEIGHT, Examination, examine_site

# A result that cancels to zero is left with this share of the size of its terms, in float64.
CANCELLED = 1e-13


@entry_point
def compare(
    f: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *args: Any,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Compare the values and the VJPs of `f` with those of a plain implementation.

    Where the gradients disagree, finite differences decide which side is off.

    Args:
        f: The implementation under test, such as a kernel with a hand-written rule.
        reference: A function of the same arguments that should give the same outputs.
        *args: The arguments of both.
        **options: The fields of `Options`. By default, tolerances follow the dtypes.

    Returns:
        A `Report` with a leaf for each input, and after those, one for each output.
    """
    parsed = parse_options(options, "compare", without=("grad", "modes", "order", "points"))
    with environment(parsed):
        ours, theirs = Session(f, parsed), Session(reference, parsed)
        theirs.arguments(args)  # Refuses a reference that is not a function.
        arguments = ours.arguments(args)

        def with_programs(first: Program, second: Program) -> Report:
            _require_same_outputs(first.outputs, second.outputs)
            site = cotangents.site_for(first, arguments.point(), parsed)
            return _compare(site, dataclasses.replace(site, program=second))

        return ours.use(
            arguments,
            lambda first: theirs.use(arguments, lambda second: with_programs(first, second)),
        )


def _require_same_outputs(ours: list[Leaf], theirs: list[Leaf]) -> None:
    described = [[(y.name, y.shape, y.is_complex) for y in side] for side in (ours, theirs)]
    if described[0] != described[1]:
        first, second = (
            ", ".join(f"{y.name} {y.dtype}{list(y.shape)}" for y in side) for side in (ours, theirs)
        )
        raise UsageError(
            f"f returns {first}, but the reference returns {second}. "
            "Make both return the same structure and shapes."
        )


def _compare(ours: Site, theirs: Site) -> Report:
    outputs = [_compare_output(ours, theirs, n) for n in range(len(ours.cotangent))]
    inputs = [_compare_gradient(ours, theirs, n) for n in range(len(ours.point.values))]
    if all(leaf.ok for leaf in inputs):
        # At a single cotangent, a rule that is not linear in it could agree by chance.
        seconds = ours.reweighted(SECOND_WEIGHT), theirs.reweighted(SECOND_WEIGHT)
        again = [_compare_gradient(*seconds, n) for n in range(len(inputs))]
        inputs = [
            first if second.ok else second for first, second in zip(inputs, again, strict=True)
        ]
    notes = [*ours.program.notes, *(f"In the reference: {note}" for note in theirs.program.notes)]
    culprits = []
    if not all(leaf.ok for leaf in inputs + outputs):
        refereed = examine_site(ours), examine_site(theirs)
        inputs = [_referee(leaf, n, *refereed) for n, leaf in enumerate(inputs)]
        if not all(leaf.ok for leaf in inputs + outputs):
            culprits = diagnose(refereed[0]) + [
                dataclasses.replace(culprit, explanation=f"in the reference, {culprit.explanation}")
                for culprit in diagnose(refereed[1])
            ]
        notes += refereed[0].notes + refereed[1].notes
    return Report(
        (*inputs, *outputs),
        tuple(culprits),
        tuple(dict.fromkeys(notes)),
        "against the reference",
        ours.options.seed,
    )


def _allowed(ours: Site, theirs: Site, expected: Any, terms: float = 0.0) -> Any:
    """Both sides are widened, so this covers only constants, approximations and narrow kernels."""
    options = ours.options
    if options.rtol is not None:
        return (options.atol or 0.0) + options.rtol * np.abs(expected)
    unit = max(epsilon(site.program.precision.native) for site in (ours, theirs))
    share = max(tolerances.FORMULA_RTOL, tolerances.roundings(unit))
    if ours.program.precision.iterative or theirs.program.precision.iterative:
        share = max(share, tolerances.SOLVER_RTOL)
    floor = max(share * largest(expected), CANCELLED * terms, options.atol or 0.0)
    return np.full(np.shape(expected), floor)


def _compare_output(ours: Site, theirs: Site, n: int) -> LeafReport:
    output = ours.program.outputs[n]
    output = dataclasses.replace(output, path=f"output{output.path}")
    native, expected = ours.native.outputs[n], theirs.wide.outputs[n]
    allowed = _allowed(ours, theirs, expected, theirs.variation)
    if not (np.isfinite(native).all() and np.isfinite(theirs.native.outputs[n]).all()):
        side = "the reference" if np.isfinite(native).all() else "f"
        return summary.of_values(
            output, native, theirs.native.outputs[n], allowed, f"of {side} is not finite."
        )
    leaf = summary.of_values(
        output,
        ours.wide.outputs[n],
        expected,
        allowed,
        "has another value in f than in the reference.",
    )
    if leaf.ok:
        plain = ours.plain_outputs
        leaf = summary.of_values(
            output,
            plain[n],
            expected,
            allowed,
            "has another value in f, without autodiff, than in the reference.",
        )
    return leaf


def _compare_gradient(ours: Site, theirs: Site, n: int) -> LeafReport:
    leaf = ours.program.leaves[n]
    natives = [site.native.gradients[n] for site in (ours, theirs)]
    is_finite = all(np.isfinite(native).all() for native in natives)
    flats = [site.wide.gradients[n] for site in (ours, theirs)] if is_finite else natives
    actual, expected = (leaf.unflatten_gradient(flat / ours.weight) for flat in flats)
    allowed = _allowed(ours, theirs, expected, theirs.variation / theirs.scales[n])
    report = summary.of_values(leaf, actual, expected, allowed)
    if report.verdict == Verdict.WRONG:
        inputs, wrong = leaf.unflatten(ours.point.values[n]), np.abs(actual - expected) > allowed
        words = patterns.describe(actual, expected, allowed, wrong, inputs)
        words = words.replace("true gradient", "reference's gradient")
        return dataclasses.replace(
            report, explanation=words + _through(ours, theirs, n, largest(allowed))
        )
    is_real = largest(expected) > largest(allowed)
    if report.ok and is_real and native.ruin(ours, n, natives[0]):
        return dataclasses.replace(report, verdict=Verdict.IMPRECISE)
    return report


def _through(ours: Site, theirs: Site, leaf: int, allowed: float) -> str:
    """Which outputs' cotangents the disagreement comes through, if not all."""
    outputs, names = ours.program.outputs, []
    for n, output in enumerate(outputs if len(outputs) > 1 else ()):
        alone = [weights * (m == n) for m, weights in enumerate(ours.cotangent)]
        first, second = (
            site.program.wide(site.point, alone).gradients[leaf] for site in (ours, theirs)
        )
        if largest(first - second) > allowed:
            names.append(output.name)
    return (
        f" They differ only through {' and '.join(names)}." if 0 < len(names) < len(outputs) else ""
    )


def _referee(leaf: LeafReport, n: int, ours: Examination, theirs: Examination) -> LeafReport:
    """Let differences of each function say which of two disagreeing gradients is off."""
    if leaf.ok:
        return leaf
    first, second = ours.findings[n], theirs.findings[n]
    verdict = leaf.verdict
    if verdict == Verdict.IMPRECISE:
        words = (
            first.explanation if not first.verdict.ok else "is right, but rounding ruins it in f."
        )
        return dataclasses.replace(leaf, explanation=words)
    if verdict == Verdict.NONFINITE:
        side, finding = ("f", first) if first.verdict == verdict else ("the reference", second)
        return dataclasses.replace(leaf, explanation=f"in {side} {finding.explanation}")
    is_off = [f.verdict in (Verdict.WRONG, Verdict.STOPPED) for f in (first, second)]
    if all(is_off):
        ruling = "Finite differences say that both are off."
    elif any(is_off):
        ruling = f"Finite differences say that {'f' if is_off[0] else 'the reference'} is off."
    elif Verdict.NONSMOOTH in (first.verdict, second.verdict) and _agree_nearby(
        ours.site, theirs.site, n
    ):
        words = "is on a kink, where the two choose different slopes; they agree on either side."
        return dataclasses.replace(leaf, verdict=Verdict.NONSMOOTH, explanation=words)
    elif first.verdict.ok and second.verdict.ok:
        if first.is_zero and second.is_zero:
            return dataclasses.replace(leaf, verdict=Verdict.PASS, explanation="")
        ruling = "Each gradient is right for its own function, so the functions differ."
    else:
        ruling = "Finite differences cannot tell which is off."
    return dataclasses.replace(leaf, explanation=f"{leaf.explanation} {ruling}")


def _agree_nearby(ours: Site, theirs: Site, leaf: int) -> bool:
    sites = nearby_sites(ours)
    return bool(sites) and all(
        _compare_gradient(site, dataclasses.replace(theirs, point=site.point), leaf).ok
        for site in sites
    )
