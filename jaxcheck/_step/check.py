"""The check of a step: that of its loss, with the gradient that the optimiser receives."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.compiling import ReplayError, compile_guarded
from jaxcheck._evaluate.session import Session
from jaxcheck._explain import describe, summary, useless
from jaxcheck._explain.culprits.diagnose import diagnose
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr.replay import run_deeply
from jaxcheck._jaxpr.structure import Value
from jaxcheck._jaxpr.training.updates import Obstacle, Update
from jaxcheck._render import text
from jaxcheck._report import LeafReport, Report, Verdict
from jaxcheck._step.parts import LossOption, Parts, Received
from jaxcheck._verify import recourse
from jaxcheck._verify.driver import Examination, examine_call
from jaxcheck._verify.problem import gradient_size

# A norm is this near a number of one digit by chance about once in a thousand.
ROUND = 1e-4
_UNUSED = "is updated by the optimiser, but no path leads from it to the loss."
_OBSTACLES = {
    Obstacle.AFTER_UPDATE: "cannot be judged: it is taken after another update in the same step. "
    "Check each update as a step of its own.",
    Obstacle.NOT_FOUND: "cannot be judged: jaxcheck could not tell which value it enters optax as.",
}


def checked(
    step: Callable[..., Any], args: Sequence[Any], loss: LossOption, options: Options
) -> Report:
    parts = Parts(step, Arguments(step, args, wrt=options.wrt, kwargs=options.kwargs), loss)
    scales, notes = _scales(parts)
    own = dataclasses.replace(options, wrt=0, kwargs=None, cotangent="ones")
    session = Session(parts, own, Received(parts, scales, has_stand_ins=bool(options.surrogates)))
    arguments = session.arguments((parts.parameters, parts.fixed))
    arguments.leaves = [leaf for leaf, x in parts.leaves if not isinstance(x.gradient, Obstacle)]
    examination = examine_call(session, arguments)
    if recourse.is_taken(examination):
        with devices.on_host():
            return checked(step, args, loss, options)
    notes += parts.choice.notes + useless.notes(examination, arguments)
    examination.notes += notes
    report = summary.report(examination, diagnose(examination), with_unused=False)

    measured, frozen = iter(report.leaves), []
    leaves = []
    for leaf, update in parts.leaves:
        if update.gradient == Obstacle.FROZEN:
            frozen.append(leaf.name)
        else:
            found = None if isinstance(update.gradient, Obstacle) else next(measured)
            leaves.append(_leaf(leaf, update, found, parts))
    notes = list(report.notes)
    if frozen:
        notes.append(f"Not checked, since the optimiser freezes them: {text.listed(frozen, 3)}.")
    if report.verdict == Verdict.WRONG and not report.culprits:
        notes += _clues(examination, parts)
    return dataclasses.replace(report, leaves=(*leaves, *measured), notes=tuple(notes))


def _clues(examination: Examination, parts: Parts) -> list[str]:
    """For a wrong gradient that no rule or operation of the loss accounts for."""
    places = list(dict.fromkeys(str(update.place) for update in parts.checked))
    notes = [f"The gradient was taken where it first enters optax, at {text.listed(places, 3)}."]
    sizes = [gradient_size(examination.problem, x.leaf).norm[0] for x in examination.findings]
    length, wrong = float(np.linalg.norm(sizes)), examination.with_verdict(Verdict.WRONG)
    is_round = math.isclose(length, float(f"{length:.1g}"), rel_tol=ROUND)
    if is_round and 0 < describe.factor(wrong[0]) < 1:
        notes.append(
            f"Its norm is {length:.4g}, as if it had been clipped. To have it checked before "
            "that, clip it with optax.clip_by_global_norm."
        )
    if missing := list(map(str, parts.choice.missing)):
        notes.append(
            "The step also differentiates code that does not lead to this loss, at "
            f"{text.listed(missing, 3)}. If that is a part of the objective, return the whole "
            "of it, or pass it as loss=."
        )
    return notes


def _leaf(leaf: Leaf, update: Update, found: LeafReport | None, parts: Parts) -> LeafReport:
    if update.position in parts.unused and (found is None or found.ok):
        unused = summary.unmeasured(leaf, Verdict.UNUSED, _UNUSED)
        return dataclasses.replace(unused, _is_gradient=False)
    return found or summary.unmeasured(leaf, Verdict.INCONCLUSIVE, _OBSTACLES[update.gradient])


def _scales(parts: Parts) -> tuple[list[float], list[str]]:
    """The constant at the head of the chain if it undoes a loss scale, and otherwise ones.

    It may be a learning rate too. The rough size of the gradient tells which, before any verdict.
    """
    scales = [update.scale for update in parts.checked]
    ones, given = [1.0] * len(scales), (parts.parameters, parts.fixed)
    if (scale := np.median(scales)) == 1:
        return ones, []

    def true_share(parameters: list[Value], fixed: Any) -> Value:
        gradients = parts.received(parameters, fixed)[1:]
        peak = jnp.stack([jnp.abs(x).max().astype(float) for x in gradients]).max()
        moves = [
            (x.conj() / peak).astype(p.dtype) for x, p in zip(gradients, parameters, strict=True)
        ]
        jaxpr = jax.make_jaxpr(lambda moving: parts(moving, fixed))(parameters)
        slope = jax.jvp(lambda *x: run_deeply(jaxpr, *x)[0], parameters, moves)[1]
        return slope / peak / sum(jnp.sum(jnp.abs(x).astype(float) ** 2) for x in moves)

    share = np.nan
    with contextlib.suppress(ReplayError):  # JAX cannot differentiate a callback without its rule.
        share = abs(float(compile_guarded(true_share, 0)(*given)))
    if abs(np.log(share)) < abs(np.log(share / scale)):
        return ones, []
    does = "undoes" if np.isfinite(share) else "is assumed to undo"
    note = f"The gradient was taken after optax.scale({scale:.6g}), which {does} a loss scale."
    return scales, [note]
