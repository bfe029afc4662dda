"""How much to measure. Cost never decides which rule applies.

Times are estimates from the jaxpr, never readings of a clock, so that a check is repeatable.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcheck._evaluate.program import Program, Variant
from jaxcheck._evaluate.traced import TracedProgram
from jaxcheck._inputs.coordinates import Reading
from jaxcheck._inputs.options import Options
from jaxcheck._numerics.draws import Purpose
from jaxcheck._verify.problem import Problem, remembered

# `method="auto"` checks every coordinate of the smallest leaves until this much time is spent.
COORDINATE_SECONDS = 2.0
# Each leaf is one more array to hand to every evaluation.
SECONDS_PER_LEAF = 5e-7
# This many leaves that have no more coordinates than directions keep them, whatever the time.
MOST_TINY_LEAVES = 8
# Evaluations in one sequence of steps, and the coordinates of a leaf that choose a step for all.
SEQUENCE_EVALUATIONS, PILOTS = 36, 4
# Where one evaluation takes this long, sequences are sparse and a fault is traced to one element.
COSTLY_SECONDS = 0.01
# Directions in each leaf; and the fewest, for when more would take longer than this in all.
DIRECTIONS, FEWEST_DIRECTIONS, DIRECTION_SECONDS = 4, 2, 10.0
# Every coordinate gets a sequence if that takes no longer than this, and every suspect likewise.
ALL_SEQUENCES_SECONDS, ALL_SUSPECTS_SECONDS, LEAST_SECONDS = 0.03, 0.5, 1e-6
# The search for a wrong element takes about this many evaluations, and all of them this long.
SEARCH_EVALUATIONS, SEARCH_SECONDS = 150, 20.0
# The host holds some dozens of numbers for each coordinate of a batch of points, and progress
# shows between batches.
BATCH_COORDINATES, BYTES_PER_COORDINATE, BATCH_SECONDS = 2**18, 512, 5.0
# Disturbed gradients up to this size are kept for the next leaf.
MOST_COORDINATES_KEPT = 2**22
# A sharded model stays so if at most this share of it is checked by coordinates.
SHARE_BY_COORDINATE = 0.1


def methods(program: Program, options: Options) -> list[str]:
    sizes = [leaf.coordinates for leaf in program.leaves]
    if options.method != "auto":
        return [options.method] * len(sizes)
    chosen, seconds = ["directions"] * len(sizes), 0.0
    each = program.seconds + SECONDS_PER_LEAF * len(sizes)
    for place, n in enumerate(sorted(range(len(sizes)), key=lambda n: sizes[n])):
        seconds += _evaluations("coordinates", sizes[n]) * each
        if seconds <= COORDINATE_SECONDS or (sizes[n] <= DIRECTIONS and place < MOST_TINY_LEAVES):
            chosen[n] = "coordinates"
    return chosen


@remembered
def methods_of(problem: Problem) -> list[str]:
    return methods(problem.program, problem.options)


def evaluations(program: Program, options: Options) -> list[int]:
    """About how many evaluations each leaf needs at one point, if nothing is amiss."""
    sizes = (leaf.coordinates for leaf in program.leaves)
    return list(map(_evaluations, methods(program, options), sizes))


def evaluations_of(problem: Problem) -> list[int]:
    """The same for a problem, whose leaves may share the evaluations of a first pass."""
    counts = list(problem.evaluations) or evaluations(problem.program, problem.options)
    for place, n in enumerate(in_first_pass(problem)):
        counts[n] *= place == 0
    return counts


def seconds_per_point(program: TracedProgram, options: Options) -> float:
    batches = program.compiled.batches(Variant())
    return sum(evaluations(program, options)) * batches.seconds


def batch_size(program: TracedProgram, options: Options, points: int) -> int:
    """How many of these points to take at a time, so that the batches are about equal."""
    coordinates = min(BATCH_COORDINATES, (options.max_memory or math.inf) / BYTES_PER_COORDINATE)
    by_memory = coordinates / sum(leaf.coordinates for leaf in program.leaves)
    most = max(1, min(by_memory, BATCH_SECONDS / seconds_per_point(program, options)))
    return math.ceil(points / math.ceil(points / most))


def is_costly(program: Program) -> bool:
    return program.is_large and program.seconds > COSTLY_SECONDS


@remembered
def keeps_gradients(problem: Problem, count: int = 1) -> bool:
    """If not, a term of the budget is first bounded, and measured only where that is too loose."""
    coordinates = sum(leaf.coordinates for leaf in problem.program.leaves)
    return count * len(problem) * coordinates <= MOST_COORDINATES_KEPT


def reading(program: Program, options: Options) -> Reading | None:
    """What to keep of each wide gradient, if those are too large to store."""
    if sum(leaf.coordinates for leaf in program.leaves) <= MOST_COORDINATES_KEPT:
        return None
    return Reading([joint_keys(program, options, n) for n in range(len(program.leaves))])


def keeps_shards(program: Program, options: Options) -> bool:
    """Coordinates are checked far faster on one device, so a model with many such is gathered."""
    sizes = np.array([leaf.coordinates for leaf in program.leaves])
    by_coordinate = np.array(methods(program, options)) == "coordinates"
    return bool(sizes[by_coordinate].sum() <= SHARE_BY_COORDINATE * sizes.sum())


def in_passing(problem: Problem) -> Problem:
    """The problem, or if it is large, a copy whose new gradients are let go with it."""
    if keeps_gradients(problem):
        return problem
    return dataclasses.replace(problem, known=dict(problem.known))


@remembered
def in_first_pass(problem: Problem) -> list[int]:
    """The leaves that are first moved together."""
    is_possible = type(problem.program) is TracedProgram and problem.options.step is None
    return [n for n, x in enumerate(methods_of(problem)) if x == "directions" and is_possible]


def joint_count(program: Program) -> int:
    """Both of two slopes may be small by luck, and float32 could then resolve neither."""
    return FEWEST_DIRECTIONS if is_costly(program) and not program.in_float32 else DIRECTIONS


def joint_keys(program: Program, options: Options, leaf: int) -> Any:
    """Those of a leaf's parts in the directions of the first pass."""
    rng = np.random.default_rng([options.seed, Purpose.JOINT, leaf])
    return rng.integers(2**32, size=joint_count(program), dtype=np.uint32)


def direction_count(program: Program) -> int:
    seconds = 2 * DIRECTIONS * len(program.leaves) * program.seconds
    return FEWEST_DIRECTIONS if is_costly(program) and seconds > DIRECTION_SECONDS else DIRECTIONS


def affords(problem: Problem, sequences: int, seconds: float) -> bool:
    """Whether sequences beyond need are worth their time. They only make a report more exact."""
    needed = sequences * SEQUENCE_EVALUATIONS * max(problem.program.seconds, LEAST_SECONDS)
    return len(problem) == 1 and needed <= seconds


def may_search(problem: Problem) -> bool:
    """Whether there is time to trace one more wrong leaf to its elements."""
    return next(_searches(problem)) * SEARCH_EVALUATIONS * problem.program.seconds < SEARCH_SECONDS


@remembered
def _searches(problem: Problem) -> Iterator[int]:
    return itertools.count()


def _evaluations(method: str, coordinates: int) -> int:
    if method == "directions":
        return SEQUENCE_EVALUATIONS + 2 * DIRECTIONS
    return SEQUENCE_EVALUATIONS * min(coordinates, PILOTS) + 2 * coordinates
