"""The true Jacobian of a program, or those of the pieces that meet at its point."""

from collections.abc import Sequence
from contextlib import suppress
from random import Random

import numpy as np

from benchmarks.generated.exact import STEP, Reading, Real, Run, Undefined, mp, point_of
from benchmarks.generated.grammar import Program

# So many moves show whether there is a kink, and so many more find the pieces that meet at it.
FIRST_MOVES, MOVES = 12, 160
# A move of this size leaves an exact tie, and crosses no other boundary.
NUDGE = mp.mpf(10) ** -40


class Truth:
    """A program's slopes under one reading. A Jacobian has a row for each element of an output."""

    def __init__(self, program: Program, reading: Reading) -> None:
        self.program, self.reading, self.point = program, reading, point_of(program)
        self.first = Run(program, reading, self.point)
        self.values = np.array([float(y.value) for y in self.first.outputs])
        zeros = np.zeros((3, len(self.point)))
        self.terms, self.saturated_terms, self.cancelled_terms = np.stack(
            [y.terms + zeros for y in self.first.outputs], axis=1
        )
        self._jacobians: dict[tuple[int, ...], np.ndarray] = {}

    def pieces(self, blur: float) -> np.ndarray:
        """The Jacobians of the pieces that relative errors of `blur` can reach. Mostly one."""
        found: dict[tuple[int, ...], None] = {}
        for seed in range(MOVES):
            if seed == FIRST_MOVES and len(found) == 1:
                break
            # Half of the moves are nudges, so that the pieces at an exact tie are always found.
            size = blur if seed % 4 < 2 else 0.0
            with suppress(Undefined):
                moved = self._moved(size, seed)
                run = Run(self.program, self.reading, moved, self.first, blur=size, seed=seed)
                choices = tuple(run.choices)
                if choices not in self._jacobians:
                    self._jacobians[choices] = self._jacobian(self.point, choices)
                found[choices] = None
        if not found:
            raise Undefined
        return np.unique([self._jacobians[choices] for choices in found], axis=0)

    def drift(self, blur: float) -> np.ndarray:
        """How far the slopes of one piece move with relative errors of `blur` in the inputs."""
        here = self._jacobian(self.point, self.first.choices)
        drift = np.zeros_like(here)
        for seed in range(0, 8, 2):
            with suppress(Undefined):
                there = self._jacobian(self._moved(blur, seed), self.first.choices)
                drift = np.maximum(drift, np.abs(there - here))
        return drift

    def _moved(self, blur: float, seed: int) -> list[Real]:
        """A point nearby. An odd seed gives the opposite move to the seed before it."""
        random, sign = Random(seed // 2), (-1) ** seed
        # Nudges of unlike sizes also enter the thin pieces that leaves in unlike units make.
        decades = random.choice((0, 0, 3, 7))
        return [
            x
            + sign * x * blur * random.uniform(-1, 1)
            + sign * NUDGE * random.uniform(-1, 1) * 10 ** random.uniform(-decades, decades)
            for x in self.point
        ]

    def _jacobian(self, point: list[Real], choices: Sequence[int]) -> np.ndarray:
        def values(point: list[Real]) -> list[Real]:
            run = Run(self.program, self.reading, point, self.first, held=choices)
            return [y.value for y in run.outputs]

        here = values(point)
        moved = [values([*point[:n], x + STEP, *point[n + 1 :]]) for n, x in enumerate(point)]
        return np.array([[float((ys[n] - y) / STEP) for ys in moved] for n, y in enumerate(here)])
