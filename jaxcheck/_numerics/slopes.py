"""Slopes as measured by differences."""

import dataclasses
import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxcheck._numerics.arrays import Floats, Indices, PerPoint, Table, filled, namespace, peak

# Error bars above these shares of the leaf's largest slope are worth a closer look, by depth.
WORTH_REFINING = np.array([1e-5, 1e-7, np.inf])


class Depth(enum.IntEnum):
    """How hard a slope was looked at."""

    ONE_STEP, SEQUENCE, FULL_SEQUENCE = range(3)


@dataclasses.dataclass
class Slopes(Table):
    """A slope for each direction. Nothing in it depends on the gradient under test.

    Attributes:
        kink: The distance between the one-sided slopes. After one step it is only a suspicion.
        unresolved: A wider error bar, for a slope that does not stand clear of the noise.
        rival: A slope that long steps agree on, though short ones do not; else NaN.
        own_piece: A slope that the very shortest steps to one side agree on; else NaN.
        variation: The largest change of the function within the direction's own scale.
        step: The single step that serves best, and `step_error`, the error of that one.
        sequence: The `StepSequence` that measured it, or None, and `row`, its place there.
    """

    value: Floats
    error: Floats
    kink: Floats
    unresolved: Floats
    rival: Floats
    rival_error: Floats
    own_piece: Floats
    variation: Floats
    step: Floats
    step_error: Floats
    depth: Indices
    sequence: NDArray[np.object_]
    row: Indices

    @classmethod
    def of(cls, value: Floats, error: Any = np.inf, **known: Any) -> "Slopes":
        defaults = {"rival": np.nan, "rival_error": np.inf, "step": np.nan, "sequence": None}
        defaults |= {"kink": 0.0, "unresolved": 0.0, "variation": 0.0, "depth": 0, "row": 0}
        defaults |= {"step_error": np.inf, "own_piece": np.nan}
        fields = defaults | known | {"error": error}
        return cls(value, **{name: filled(value.shape, x) for name, x in fields.items()})

    @property
    def scale(self) -> PerPoint:
        """The largest slope that stands clear of its error bar, or the largest corner."""
        xp = namespace(self.value)
        is_clear = (xp.abs(self.value) > self.error) & xp.isfinite(self.kink)
        return xp.maximum(peak(xp.where(is_clear, self.value, 0)), peak(self.kink))
