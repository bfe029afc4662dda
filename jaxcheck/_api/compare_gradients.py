"""The entry point `compare_gradients`: two pytrees from anywhere."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.program import as_wide
from jaxcheck._explain import summary
from jaxcheck._harness import entry_point
from jaxcheck._inputs import trees
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Item
from jaxcheck._report import LeafReport, Report, Verdict


@entry_point
def compare_gradients(
    analytic: Any, numeric: Any, *, rtol: float = 1e-5, atol: float = 0.0
) -> Report:
    """Compare two pytrees of arrays, element by element: `abs(a - n) <= atol + rtol * abs(n)`.

    Returns:
        A `Report` with the errors of each leaf. Its `worst` lists the elements outside the
        tolerance, up to a thousand.

    Raises:
        UsageError: If the structures or shapes differ. Nothing is broadcast.
    """
    options = Options(rtol=rtol, atol=atol)
    ours, theirs = _numbers(analytic), _numbers(numeric)
    for side, other, here, there in (
        ("analytic", "numeric", ours, theirs),
        ("numeric", "analytic", theirs, ours),
    ):
        if missing := [path for path in here if path not in there]:
            raise UsageError(
                f"{side} has an array at {missing[0] or 'its root'}, and {other} has none there. "
                "Pass two pytrees of the same structure."
            )
    with np.errstate(all="ignore"):
        leaves = [_compare(item, theirs[path], options) for path, item in ours.items()]
    if not any(leaves):
        raise UsageError("There is nothing to compare. Pass two pytrees that hold numbers.")
    reference = f"rtol {options.rtol or 0:g}, atol {options.atol or 0:g}"
    return Report(tuple(filter(None, leaves)), reference=reference)


def _numbers(tree: Any) -> dict[str, Item]:
    found = {}
    for item in trees.flatten(tree).items:
        if hasattr(item.value, "__array__") and not isinstance(item.value, jax.Array):
            item = dataclasses.replace(item, value=np.asarray(item.value))
        if item.is_array or isinstance(item.value, int | float | complex):
            found[jax.tree_util.keystr(item.path)] = item
    return found


def _compare(ours: Item, theirs: Item, options: Options) -> LeafReport | None:
    leaf = ours.as_leaf(trees.name_of("gradient", ours.path), canonical=False)
    if leaf.shape != np.shape(theirs.value):
        raise UsageError(
            f"At {leaf.path or 'the root'}, analytic has shape {leaf.shape} and numeric has "
            f"{np.shape(theirs.value)}. Reshape one of them: nothing is broadcast."
        )
    if not leaf.coordinates:
        return None
    actual, expected = as_wide([ours.value, theirs.value])
    tolerance = np.asarray((options.atol or 0) + (options.rtol or 0) * np.abs(expected))
    report = summary.of_values(leaf, actual, expected, tolerance)
    if report.ok:
        return report
    if report.verdict == Verdict.NONFINITE:
        side = "numeric" if np.isfinite(actual).all() else "analytic"
        return dataclasses.replace(report, explanation=f"holds NaN or inf in {side}.")
    outside = np.sum(np.abs(actual - expected) > tolerance)
    words = f"is outside the tolerance in {outside:,} of {actual.size:,} elements."
    return dataclasses.replace(report, explanation=words)
