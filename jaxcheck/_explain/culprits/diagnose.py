"""Choosing the diagnoses that fit a failure. None of them can change the verdict."""

import dataclasses
from collections.abc import Callable

from jaxcheck._errors import one_line
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import describe
from jaxcheck._explain.culprits import (
    compiler,
    kernels,
    loops,
    nonfinite,
    operations,
    precision,
    rules,
    stops,
)
from jaxcheck._jaxpr.precision import FLOAT64, epsilon
from jaxcheck._numerics.arrays import largest
from jaxcheck._report import Culprit, Verdict
from jaxcheck._verify.driver import Examination
from jaxcheck._verify.measure import pointer
from jaxcheck._verify.measure.finding import Reason
from jaxcheck._verify.measure.values import PLAIN_MARGIN, uncompiled

Diagnosis = Callable[[Examination], list[Culprit]]


def diagnose(examination: Examination) -> list[Culprit]:
    """The culprits, gravest failure first. What could not be done joins the notes."""
    wanted: list[Diagnosis] = []
    everything, compiled = (
        examination,
        [x for x in examination.findings if x.reason in compiler.REASONS],
    )
    apart = *compiler.REASONS, *kernels.REASONS
    others = [x for x in examination.findings if not (x.blames_solver or x.reason in apart)]
    examination = dataclasses.replace(examination, findings=others)
    if examination.with_verdict(Verdict.NONFINITE):
        wanted.append(_nonfinite)
    if racing := [x for x in everything.findings if x.reason in kernels.RACES]:
        wanted.append(lambda _: kernels.blame_race(racing))
    if in_kernels := [x for x in everything.findings if x.kernels and not x.verdict.ok]:
        wanted.append(lambda _: kernels.blame_rules(in_kernels))
    if compiled:
        wanted.append(lambda _: compiler.blame(compiled))
    has_faulty_rule = any(x.reason == Reason.FAULTY_AT_TIE for x in others)
    if examination.with_verdict(Verdict.WRONG) or examination.is_changed.any() or has_faulty_rule:
        wanted.append(_wrong)
    if examination.with_verdict(Verdict.STOPPED):
        wanted.append(stops.blame)
    if rounded := precision.spoiled(examination):
        wanted.append(lambda _: precision.blame(rounded[0]))
    if any(finding.blames_solver for finding in everything.findings):
        wanted.append(lambda _: loops.blame(everything))
    if not isinstance(examination.problem.program, TracedProgram):
        if wanted and examination.problem.program.derivative.is_autodiff:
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
            note = f"The search for the cause failed ({one_line(error)}). The verdict stands."
            examination.notes.append(note)
    return list(dict.fromkeys(culprits))


def _wrong(examination: Examination) -> list[Culprit]:
    if not examination.problem.program.derivative.uses_rules:
        return []  # The user's own derivative is the culprit.
    if culprits := rules.blame(examination):
        return culprits
    findings = examination.with_verdict(Verdict.WRONG)
    if not (findings := [x for x in findings if x.reason not in (Reason.TIE, Reason.REPLICAS)]):
        return []
    worst, problem, leaf = findings[0].worst(), findings[0].problem, findings[0].leaf
    if not problem.program.derivative.is_autodiff:
        # What a step does to a right gradient afterwards is no operation of the loss.
        own = pointer.rule_free(problem, leaf) if findings[0].lead is None else None
        if own is None or describe.closes_gap(findings[0], own):
            return []
    if (run := uncompiled(problem)) is not None:
        plain, path = run.gradients[leaf], problem.program.paths[leaf]
        gap, compiled = (
            abs(worst.directions.along(gradient) - worst.slopes.value)[0]
            for gradient in (plain, problem.native.gradients[leaf])
        )
        noise = PLAIN_MARGIN * max(path.unit, epsilon(path.native)) * largest(plain)
        # A narrow run can agree with the differences by underflow or luck.
        is_informative = path.native == FLOAT64 or plain.any()
        if is_informative and PLAIN_MARGIN * max(gap, noise) < min(worst.gaps[0], compiled):
            return compiler.blame(findings[:1])
    return operations.blame(findings[0])


def _nonfinite(examination: Examination) -> list[Culprit]:
    culprits = nonfinite.blame(examination)
    return (
        compiler.blame(examination.with_verdict(Verdict.NONFINITE))
        if culprits is None
        else culprits
    )
