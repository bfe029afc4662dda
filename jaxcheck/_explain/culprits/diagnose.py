"""Choosing the diagnoses that fit a failure. None of them can change the verdict."""

from collections.abc import Callable

from jaxcheck._errors import one_line
from jaxcheck._evaluate.program import FLOAT64
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain.culprits import nonfinite, operations, precision, rules, stops
from jaxcheck._jaxpr import structure
from jaxcheck._numerics.arrays import largest
from jaxcheck._report import Culprit, Verdict
from jaxcheck._verify.run import Examination

Diagnosis = Callable[[Examination], list[Culprit]]


def diagnose(examination: Examination) -> list[Culprit]:
    """The culprits, gravest failure first. What could not be done joins the notes."""
    wanted: list[Diagnosis] = []
    if examination.with_verdict(Verdict.NONFINITE):
        wanted.append(_nonfinite)
    if examination.with_verdict(Verdict.WRONG) or examination.changed_outputs:
        wanted.append(_wrong)
    if examination.with_verdict(Verdict.STOPPED):
        wanted.append(stops.blame)
    if examination.with_verdict(Verdict.IMPRECISE):
        wanted.append(precision.blame)
    if not isinstance(examination.site.program, TracedProgram):
        if wanted and examination.site.program.derivative.is_autodiff:
            examination.notes.append(
                "The cause can be found only in a function that jax.jit accepts, and "
                "stop_gradient can be told from a fault only there."
            )
        return []
    culprits = []
    for diagnosis in wanted:
        try:
            culprits += diagnosis(examination)
        except Exception as error:
            reason = one_line(error)
            examination.notes.append(
                f"The search for the cause failed ({reason}). The verdict stands."
            )
    return culprits


def _wrong(examination: Examination) -> list[Culprit]:
    if examination.miscompiled:
        return [_compiler()]
    if not examination.site.program.derivative.is_autodiff:
        return []  # The user's own derivative is the culprit.
    if culprits := rules.blame(examination):
        return culprits
    findings = examination.with_verdict(Verdict.WRONG)
    if not findings:
        return []
    survey, row = findings[0].worst_line()
    site, leaf = findings[0].site, findings[0].leaf
    plain = site.program.plain(site.point, site.cotangent).gradients[leaf]
    slope = survey.along(plain)[row]
    noise = 100 * site.program.precision.native_unit * largest(plain)
    # A narrow run can agree with the differences by underflow or luck, so it must be informative.
    is_informative = site.program.precision.native == FLOAT64 or plain.any()
    if is_informative and 10 * max(abs(slope - survey.slopes.value[row]), noise) < survey.gaps[row]:
        return [_compiler()]
    return operations.blame(findings[0])


def _nonfinite(examination: Examination) -> list[Culprit]:
    culprits = nonfinite.blame(examination)
    return [_compiler()] if culprits is None else culprits


def _compiler() -> Culprit:
    explanation = (
        "the compiler. Run one operation at a time, the same program gives a good gradient; "
        "under jit it does not, by far more than rounding. Try another version of jaxlib."
    )
    if options := structure.safe_compiler_options():
        explanation += f" On CPU, jax.jit(..., compiler_options={options}) avoids a known fault."
    return Culprit("compiler", "XLA compiler", None, None, explanation)
