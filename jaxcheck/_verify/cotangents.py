"""The weights that turn a function's outputs into one number."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcheck._errors import UsageError
from jaxcheck._evaluate.program import FLOAT64, Arrays, Program
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Point
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._numerics.arrays import PerPoint, peak
from jaxcheck._numerics.draws import Purpose, random_weights
from jaxcheck._verify.problem import AnySite, Site

# An output that responds this much more than another is weighted down, so as not to drown it.
IMBALANCE, LEAST_WEIGHT = 2.0**7, 2.0**-20
RESPONSE_NUDGE = 1e-6


def site_for(program: Program, point: Point, options: Options) -> Site:
    """The point with the cotangent that the options ask for."""
    return weighted(Site(program, point, [], options))


def weighted(site: AnySite) -> AnySite:
    """The site with the cotangent that its options ask for."""
    outputs, wanted = site.program.outputs, site.options.cotangent

    def having(weights: Sequence[Any]) -> AnySite:
        pairs = zip(outputs, weights, strict=True)
        cotangent = [_rounded(y, np.broadcast_to(w, site.point.shape + y.shape)) for y, w in pairs]
        return dataclasses.replace(site, cotangent=cotangent)

    if not isinstance(wanted, str):
        return having(_given(wanted, outputs))
    summed = having([1.0] * len(outputs))
    if wanted == "ones" or sum(y.coordinates for y in outputs) == 1:
        # A scalar loss gets the 1 of `jax.grad`. The engine tries a second weight as well.
        return summed
    rng = site.rng(Purpose.COTANGENT)
    weights = [y.unflatten(random_weights(rng, y.coordinates)) for y in outputs]
    return having(list(map(np.multiply.outer, _balance(summed), weights)))


def _rounded(output: Leaf, weights: Any) -> Any:
    """Wide weights that the output's own dtype holds exactly."""
    return output.unflatten(output.flatten(np.asarray(weights).astype(output.dtype)))


def _balance(site: Site) -> Sequence[PerPoint]:
    outputs, precision = site.program.outputs, site.program.precision
    is_wide = all(dtype == FLOAT64 for dtype in precision.reference)
    if len(outputs) == 1 or not is_wide or precision.native == np.float16:
        return [1.0] * len(outputs)
    rng = site.rng(Purpose.NUDGE)
    moved = site.moved(
        [x * (1 + RESPONSE_NUDGE * random_weights(rng, x.shape[-1])) for x in site.point.values]
    )
    try:
        pairs = zip(moved.wide.outputs, site.wide.outputs, strict=True)
    except Exception:  # The function refuses the moved point; at the given one it will speak up.
        return [1.0] * len(outputs)
    responses = np.array(list(map(peak, site.flattened([y - z for y, z in pairs]))))
    least = np.min(responses, axis=0, where=responses > 0, initial=np.inf)
    evened = np.maximum(np.exp2(np.round(np.log2(least / responses))), LEAST_WEIGHT)
    return list(np.where(responses > IMBALANCE * least, evened, 1.0))


def _given(cotangent: Any, outputs: list[Leaf]) -> Arrays:
    items = trees.flatten(cotangent).items
    by_path = {
        item.as_leaf("").path: item.value
        for item in items
        if item.is_array or np.isscalar(item.value)
    }
    if len(outputs) == 1 and outputs[0].path == "" and isinstance(cotangent, list):
        by_path = {"": np.asarray(cotangent)}
    weights = []
    for output in outputs:
        value = by_path.get(output.path)
        if value is None or np.shape(value) != output.shape:
            found = "nothing" if value is None else f"shape {np.shape(value)}"
            raise UsageError(
                f"cotangent must match the output of f, but for {output.name}, of shape "
                f"{output.shape}, it has {found}. Pass a pytree like the output, or 'random'."
            )
        if np.iscomplexobj(value) and not output.is_complex:
            raise UsageError(f"cotangent is complex where {output.name} is real. Make it real.")
        weights.append(_rounded(output, value))
    if not all(np.isfinite(w).all() for w in weights) or not any(w.any() for w in weights):
        raise UsageError(
            "cotangent must be finite and not all zero, or the check would test nothing. "
            "Pass other weights, or 'random'."
        )
    return weights
