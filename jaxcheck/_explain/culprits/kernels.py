"""The closed kernel whose rule is off, or the kernel that races."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._explain import kernel_words
from jaxcheck._jaxpr import capture, isolate, meshes, rules, source, structure
from jaxcheck._jaxpr.precision import epsilon, rounding_of
from jaxcheck._jaxpr.structure import Equation, Nesting, Value
from jaxcheck._numerics.arrays import finite
from jaxcheck._report import Culprit
from jaxcheck._verify.kernels import races
from jaxcheck._verify.kernels.alone import Fault
from jaxcheck._verify.measure.finding import Finding, Reason

RACES = Reason.RACE, Reason.PARALLEL_STEPS
REASONS = Reason.KERNEL, *RACES
# A kernel that races only now and then is run this many times.
MOST_RUNS = 16


def blame_rules(findings: list[Finding]) -> list[Culprit]:
    """Each kernel that failed alone, by the first of its inputs that did."""
    culprits: dict[rules.Rule, Culprit] = {}
    for found in (x for finding in findings for x in finding.kernels if x.fault != Fault.NONE):
        rule, caller = rules.rule(found.site.eqn), source.entry(found.site.nesting)[0]
        called = f", called at {caller}" if caller.file else ""
        text = (
            f"{kernel_words.rule(rule)}{called}. It fails alone on the inputs and "
            f"the cotangent that it gets there: {kernel_words.fault(found)}"
        )
        place = rule.derivative
        culprits.setdefault(rule, Culprit("rule", rule.name, place.file, place.line, text))
    return list(culprits.values())


def blame_race(findings: list[Finding]) -> list[Culprit]:
    """The kernels whose own results depend on the order, on the inputs that they see."""
    problem, is_repeated = findings[0].problem, findings[0].reason == Reason.RACE
    program = problem.program
    assert isinstance(program, TracedProgram)
    is_suspect = races.runs_natively if is_repeated else isolate.applies
    suspects = [x for x in structure.nestings(program.trace.pullback) if is_suspect(x[-1])]
    inputs = program.observed_inputs(problem.points, problem.cotangent)
    kept, culprits = program.compiled.kept, []
    recorder = functools.partial(capture.Recorder, program.trace.pullback, suspects)
    found = kept(("racing inputs", is_repeated), recorder)(inputs)
    for nesting, seen in zip(suspects, found, strict=True):
        eqn, device = nesting[-1], (0,) * len(meshes.manual_axes(nesting))
        calls = [[x[device] if device else x for x in call] for call in seen.inputs]
        usual, isolated = kept(("alone", eqn), functools.partial(_runs_of, eqn))
        other = usual if is_repeated else isolated
        trials = (calls * MOST_RUNS)[:MOST_RUNS] if is_repeated else calls
        with contextlib.suppress(Exception):  # It may run only on its mesh.
            if any(_differ(eqn, usual, other, call) for call in trials):
                culprits.append(_racing(nesting, is_repeated))
    return culprits


def _runs_of(eqn: Equation) -> tuple[Callable[..., Value], Callable[..., Value]]:
    """The kernel as it is, and with the steps of its grid isolated."""
    usual = jax.jit(lambda *inputs: structure.bind(eqn, inputs))
    return usual, jax.jit(functools.partial(isolate.isolated, eqn))


def _differ(
    eqn: Equation, usual: Callable[..., Value], other: Callable[..., Value], call: Sequence[Value]
) -> bool:
    share = races.reordering(epsilon(rounding_of(eqn)))
    for pair in zip(usual(*call), other(*call), strict=True):
        first, second = (np.asarray(x).astype(complex) for x in pair)
        gaps = np.where(np.isfinite(first), second - first, 0)
        if not np.linalg.norm(gaps) <= share * np.linalg.norm(finite(first)):
            return True
    return False


def _racing(nesting: Nesting, is_repeated: bool) -> Culprit:
    eqn, place = nesting[-1], source.entry(nesting)[0]
    name = eqn.params.get("target_name") or structure.operation_name(eqn)
    what = f"{name} at {place}"
    if eqn.primitive.name in structure.KERNELS:
        place = source.kernel(eqn)
        name, what = place.function, f"the kernel {place.function} ({place})"
    if is_repeated:
        text = f"{what}. Run again on the same inputs, it gives other results."
    else:
        text = (
            f"{what}. One step of its grid reads what another wrote, along an axis whose steps "
            "run in parallel on its hardware."
        )
    return Culprit("operation", name, place.file, place.line, text)
