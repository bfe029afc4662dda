"""The warnings. `warn` runs in a callback, where running JAX could deadlock: NumPy only."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcheck._explain import whole_tree
from jaxcheck._jaxpr import hardware
from jaxcheck._render.text import MOST_ROWS, count, printable
from jaxcheck._watch.judge import Judgement, Outcome

# Two gradients are taken for one if their norms and their sums agree to this share of the norm.
SWAPPED = 0.02
_DOUBTS = {
    Outcome.FLAT: "is too near zero to tell",
    Outcome.DUST: "should be zero, and nearly is",
    Outcome.IMPRECISE: "is lost to rounding in its dtype",
    Outcome.UNCERTAIN: "has differences whose error bars are too large",
}


def is_possible() -> bool:
    """Whether compiled code can call back to warn. If it cannot, this says so now."""
    if hardware.host() is not None:
        return True
    warnings.warn(
        "jaxcheck.watch: JAX_PLATFORMS leaves out cpu, which a warning from compiled code needs. "
        "Failures are only counted, in failed_checks. Add cpu to it, or pass warn=False.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def lacks_float64() -> None:
    warnings.warn(
        "jaxcheck.watch: this step has x64 enabled on a device that has no float64, so its "
        "gradient is not checked, and every check is counted in inconclusive_checks. With x64 "
        "off, it is checked in float32.",
        RuntimeWarning,
        stacklevel=1,
    )


class Model(NamedTuple):
    """What is known of the leaves and the loss before any check.

    Attributes:
        axes: The number of devices along each axis of the mesh.
    """

    names: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    axes: Mapping[Any, int]
    may_be_stopped: bool


def warn(model: Model, step: Any, judgement: Judgement) -> Any:
    found = Judgement(*map(np.asarray, judgement))
    warnings.warn(_message(model, int(np.asarray(step)), found), RuntimeWarning, stacklevel=1)
    return np.int32(0)


def _message(model: Model, step: int, found: Judgement) -> str:
    names = model.names
    has_failed = found.outcomes.max() >= Outcome.WRONG
    if not found.is_loss_finite:
        head = f"jaxcheck.watch: the loss is not finite at step {step}, so no gradient can be right"
    else:
        verb = "fails its check" if has_failed else "could not be checked"
        head = f"jaxcheck.watch: the gradient {verb} at step {step}"
    flagged = np.flatnonzero(found.outcomes >= (Outcome.WRONG if has_failed else Outcome.FLAT))
    flagged = flagged[np.argsort(-found.errors[flagged], kind="stable")]
    lines = [f"{head} ({len(flagged):,} of {count(len(names), 'leaf', 'leaves')})."]
    if diagnosis := _diagnosis(model, found):
        lines.append(printable(diagnosis))
    else:
        lines += [f"{printable(names[n])} {_describe(found, n)}." for n in flagged[:MOST_ROWS]]
        if len(flagged) > MOST_ROWS:
            lines.append(f"And {len(flagged) - MOST_ROWS:,} more: see errors in the state.")
    return "\n  ".join([*lines, _advice(found, model.may_be_stopped)])


def _diagnosis(model: Model, found: Judgement) -> str:
    """One sentence that accounts for every leaf that failed, or nothing."""
    if found.outcomes.max() != Outcome.WRONG:
        return ""
    wrong = np.flatnonzero(found.outcomes == Outcome.WRONG)
    others = int(np.sum((found.outcomes != Outcome.WRONG) & ~found.is_zero))

    def has_gradient_of(leaf: int, other: int) -> bool:
        gaps = np.abs(found.marks[2:, leaf] - found.marks[:2, other])
        return bool((gaps < SWAPPED * found.marks[0, other]).all())

    pairs = [
        (model.names[a], model.names[b])
        for a, b in itertools.combinations(wrong[np.isnan(found.factors[wrong])], 2)
        if model.shapes[a] == model.shapes[b] and has_gradient_of(a, b) and has_gradient_of(b, a)
    ]
    swapped = whole_tree.swapped(pairs) if 2 * len(pairs) == len(wrong) else ""
    return whole_tree.common_factor(found.factors[wrong], others, model.axes) or swapped


def _describe(found: Judgement, leaf: int) -> str:
    outcome, factor = Outcome(found.outcomes[leaf]), found.factors[leaf]
    if outcome == Outcome.NONFINITE:
        return "holds NaN or inf" if found.is_loss_finite else "cannot be compared"
    if outcome != Outcome.WRONG:
        return _DOUBTS[outcome]
    if factor == 0:
        return "is zero, but the loss depends on it"
    error = f"has a relative error of {found.errors[leaf]:.1e}"
    is_scaled = np.isfinite(factor) and abs(factor - 1) > found.errors[leaf] / 2
    return f"{error}: it is {factor:.5g} times the true gradient" if is_scaled else error


def _advice(found: Judgement, may_be_stopped: bool) -> str:
    is_wrong = found.outcomes == Outcome.WRONG
    if not is_wrong.any():
        later = " Later checks like this one are only counted, in inconclusive_checks."
        is_failure = found.outcomes.max() == Outcome.NONFINITE
        return "Run jaxcheck.check on the loss to find the cause." + ("" if is_failure else later)
    if found.is_conjugate[is_wrong].all():
        return (
            "It is the conjugate of the gradient that optax descends along. "
            "Pass optax.tree.conj(gradient) to update."
        )
    if not found.has_autodiff:
        return "jax.grad cannot differentiate value_fn, so only differences were compared with it."
    if not found.is_autodiff[is_wrong].all():
        return (
            "jax.grad of value_fn gives another gradient. So this one was changed before it "
            "reached watch, or was not taken by jax.grad from the same loss, batch and key."
        )
    if may_be_stopped:
        return "The loss calls stop_gradient. If that is meant, pass stop_gradient='freeze'."
    return "jax.grad of value_fn gives the same. Run jaxcheck.check on it to find the faulty line."
