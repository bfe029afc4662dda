"""The compiler or a checkpoint, where an experiment has shown that the gradient is good without."""

import jax
import numpy as np

from jaxcheck._evaluate.program import all_finite
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._jaxpr import compat, source, structure
from jaxcheck._numerics.arrays import largest
from jaxcheck._report import Culprit
from jaxcheck._verify.measure import formula, values
from jaxcheck._verify.measure.finding import Finding, Reason

REASONS = Reason.MISCOMPILED, Reason.CHECKPOINT


def blame(findings: list[Finding]) -> list[Culprit]:
    program = findings[0].problem.program
    assert isinstance(program, TracedProgram)
    if any(finding.reason == Reason.CHECKPOINT for finding in findings):
        nestings = structure.nestings(program.trace.function)
        place = next(source.entry(x)[0] for x in nestings if compat.is_checkpoint(x[-1]))
        explanation = (
            f"jax.checkpoint, first called at {place}. The backward pass recomputes other values "
            "than the forward pass had. With policy=jax.checkpoint_policies.everything_saveable, "
            "most of the error goes."
        )
        return [Culprit("compiler", "jax.checkpoint", place.file, place.line, explanation)]
    explanation = (
        "the compiler. Run one operation at a time, the same program gives a good gradient; "
        "under jit it does not."
    )
    if options := next((x for x in compat.remedies() if _works(program, findings, x)), None):
        explanation += f" With jax.jit(..., compiler_options={options}) it is good here too."
    return [Culprit("compiler", "XLA compiler", None, None, explanation)]


def _works(program: TracedProgram, findings: list[Finding], options: dict[str, object]) -> bool:
    problem, native = findings[0].problem, program.compiled.replays.native
    jitted = program.compiled.kept(
        ("remedy", *options.items()),
        lambda: jax.jit(lambda *x: native(*x), compiler_options=options),
    )
    run = program.compiled_otherwise(jitted, problem.points, problem.cotangent)
    good = values.uncompiled(problem)
    if run is None or good is None or not all_finite(run.outputs).all():
        return False
    return all(
        np.abs(run.gradients[x.leaf] - good.gradients[x.leaf]).max()
        <= formula.limit(problem, x.leaf) * largest(good.gradients[x.leaf])
        for x in findings
    )
