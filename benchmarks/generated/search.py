"""Draws programs, and holds jaxcheck's verdict on each against the oracle's label."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import jax
import numpy as np
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings

import jaxcheck
from benchmarks.generated.exact import Undefined
from benchmarks.generated.grammar import Program
from benchmarks.generated.oracle import Label, label
from benchmarks.generated.source import loaded, source
from benchmarks.generated.strategies import programs

FAILURES = ("wrong pass", "false alarm", "crash")
# Compiled code is dropped after this many programs, so that memory stays flat. Each time, plain
# `jax.grad` has to compile its operations again, so a shorter life makes the search slower.
CACHE_LIFE = 150
# Each candidate costs a check, so shrinking settles for the best that it has by this time.
SHRINK_SECONDS = 45
_trials = count(1)


@dataclass(frozen=True)
class Trial:
    program: Program
    label: Label
    verdict: str
    is_ok: bool
    report: str  # Or the traceback of a crash.

    @property
    def outcome(self) -> str:
        """One of `FAILURES`, "inconclusive", "right", or "undecided" for a borderline program."""
        if self.verdict in ("crash", "inconclusive"):
            return self.verdict
        if self.label.kind == "borderline":
            return "undecided"
        if self.is_ok == (self.label.kind == "sound"):
            return "right"
        return "wrong pass" if self.is_ok else "false alarm"

    def describe(self) -> str:
        """A script that repeats the check, with the findings as comments."""
        label = self.label
        kink = f", the nearest mixture of {label.pieces} pieces" if label.pieces > 1 else ""
        with np.printoptions(precision=6, linewidth=96):
            findings = (
                f"{self.outcome}: the verdict is {self.verdict}\n{label.kind}: {label.reason}\n"
                f"true Jacobian{kink}:\n{label.true}\ngiven Jacobian:\n{label.given}"
            )
        comments = "".join(f"# {line}\n" for line in findings.splitlines())
        return (
            f"{comments}{source(self.program)}\nimport jaxcheck\nprint(jaxcheck.check(f, *args))\n"
        )


def try_program(program: Program) -> Trial:
    """Raises `Undefined` if the program has no finite truth to compare with."""
    if next(_trials) % CACHE_LIFE == 0:
        jax.clear_caches()
    found = label(program)
    with loaded(program) as (f, args):
        try:
            report = jaxcheck.check(f, *args)
            return Trial(program, found, str(report.verdict), bool(report.ok), str(report))
        except Exception:
            return Trial(program, found, "crash", False, traceback.format_exc())


def _explore(run_seed: int, index: int, visit: Callable[[Program], None]) -> None:
    """Visits Hypothesis's simplest program and then a random one, and shrinks one that raises.

    Each index has a search of its own, so it can be replayed alone, and is no mere variation on
    the programs before it.
    """

    @seed(run_seed * 2**32 + index)
    @settings(
        max_examples=2,
        phases=(Phase.generate, Phase.shrink),
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(programs())
    def search(program: Program) -> None:
        visit(program)

    search()


def draw(run_seed: int, index: int) -> Program:
    visited: list[Program] = []
    _explore(run_seed, index, visited.append)
    return visited[-1]


def trials(run_seed: int, start: int = 0) -> Iterator[tuple[int, Trial]]:
    """Trials without end, with their indices. Repeated and undefined programs are passed over."""
    seen: set[Program] = set()
    for index in count(start):
        program = draw(run_seed, index)
        if program not in seen:
            seen.add(program)
            with suppress(Undefined):
                yield index, try_program(program)


class _StillFails(Exception):
    pass


def shrink(run_seed: int, index: int, failure: Trial) -> Trial:
    """The smallest program that Hypothesis finds with the same outcome as the one at `index`."""
    tried: dict[Program, Trial | None] = {failure.program: failure}
    failures, deadline = [failure], time.monotonic() + SHRINK_SECONDS

    def visit(program: Program) -> None:
        if program not in tried:
            tried[program] = None
            is_shorter = len(source(program)) <= len(source(failures[-1].program))
            if is_shorter and time.monotonic() < deadline:
                with suppress(Undefined):
                    tried[program] = try_program(program)
        trial = tried[program]
        if trial and trial.outcome == failure.outcome:
            failures.append(trial)
            raise _StillFails

    with suppress(_StillFails):
        _explore(run_seed, index, visit)
    return failures[-1]  # Hypothesis runs its smallest failure last.
