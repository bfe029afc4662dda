"""Choosing the output of a step that is its loss."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxcheck._errors import UsageError, suggest
from jaxcheck._inputs.selection import name_matches
from jaxcheck._jaxpr import structure
from jaxcheck._jaxpr.source import Place
from jaxcheck._jaxpr.training import losses
from jaxcheck._render import text
from jaxcheck._step.tracing import StepTrace

_REMEDY = "Return the loss from the step, or pass loss=, a function of the step's own arguments."


class Choice(NamedTuple):
    """The position of an output, and what to tell the user.

    Attributes:
        missing: The lines that the step differentiates, but which do not lead to that output.
    """

    position: int
    notes: list[str]
    missing: list[Place]


def choose(
    step: StepTrace, parameters: Sequence[int], wanted: str | int | None, lanes: Any
) -> Choice:
    """By the user's name for it; or else the output that the backward pass starts from.

    Args:
        lanes: The lengths that a loss may have, if it has a value for each device or model.
    """
    facts, names = losses.outputs(step.jaxpr, parameters), step.names
    scalars = [n for n, aval in enumerate(step.jaxpr.out_avals) if is_loss(aval, lanes)]
    candidates = [n for n in scalars if facts[n].has_slope]
    if wanted is not None:
        position = _named(str(wanted), names, scalars)
        if facts[position].follows_optimiser:
            raise UsageError(f"{names[position]} is computed after the update. {_REMEDY}")
        return Choice(position, [], facts[position].missing)
    candidates = [n for n in candidates if not facts[n].follows_backward or _fame(names[n]) == 0]
    if not candidates and (stepwise := [names[n] for n in scalars if facts[n].is_stepwise]):
        raise UsageError(
            f"The parameters reach {text.listed(stepwise, 3)} only through comparisons or "
            f"integers. If that is the loss, pass loss={stepwise[0]!r}. Otherwise, return the loss."
        )
    if not candidates:
        raise UsageError(
            f"The step returns no scalar that is computed from its old parameters. {_REMEDY}"
        )

    def doubt(n: int) -> tuple[int, ...]:
        fact = facts[n]
        return fact.follows_backward, len(fact.missing), _fame(names[n]), fact.operations

    position = min(candidates, key=doubt)
    others = text.listed([names[n] for n in candidates if n != position], 3)
    note = f"{names[position]} was taken for the loss, and not {others}. loss= chooses another."
    return Choice(position, [note] * bool(others), facts[position].missing)


def is_loss(aval: Any, lanes: Any) -> bool:
    is_real = structure.is_inexact(aval) and jnp.issubdtype(aval.dtype, jnp.floating)
    return is_real and (math.prod(aval.shape) == 1 or (aval.ndim == 1 and aval.size in lanes))


def _named(wanted: str, names: list[str], scalars: list[int]) -> int:
    exact = [n for n in scalars if names[n] in (wanted, f"output/{wanted}")]
    found = exact or [n for n in scalars if name_matches(wanted, names[n])]
    if len(found) == 1:
        return found[0]
    listed = text.listed([repr(names[n]) for n in found or scalars], 8)
    if found:
        raise UsageError(f"loss={wanted!r} matches {listed}. Name one of them in full.")
    hint = suggest(wanted, (names[n].rpartition("/")[2] for n in scalars))
    known = f"The step's scalars are {listed}." if scalars else _REMEDY
    raise UsageError(f"loss={wanted!r} names no scalar output of the step.{hint} {known}")


def _fame(name: str) -> int:
    """Among outputs that are functions of each other: 0 for the likeliest name of a loss."""
    parts = name.lower().split("/")
    is_bare = parts[0] == "output" and len(parts) <= 2 and not parts[-1].isidentifier()
    hints = "loss" in parts, is_bare or name == "output", "loss" in name.lower()
    return next((n for n, holds in enumerate(hints) if holds), 3) + 4 * ("scale" in name.lower())
