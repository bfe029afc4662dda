"""Wrong passes and false alarms on generated programs: `python -m benchmarks.generated`."""

import argparse
import sys
import time
from collections import Counter
from contextlib import nullcontext
from itertools import islice
from unittest import mock

from benchmarks.generated.exact import Undefined
from benchmarks.generated.routes import ROUTES
from benchmarks.generated.search import FAILURES, Trial, draw, shrink, trials, try_program

GATE = "jaxcheck._verify.gate.enforce"


def show(options: argparse.Namespace, index: int, trial: Trial, *, with_report: bool) -> None:
    print(f"# ---- --seed {options.seed} --only {index}\n{trial.describe()}", flush=True)
    if options.shrink and trial.outcome in FAILURES:
        trial = shrink(options.seed, index, trial)
        print(f"# ---- shrunk\n{trial.describe()}", flush=True)
    if with_report or trial.outcome == "crash":
        print("".join(f"# {line}\n" for line in trial.report.splitlines()), flush=True)


def summarise(done: dict[int, Trial], seconds: float) -> None:
    kinds = Counter(trial.label.kind for trial in done.values())
    counts = Counter((trial.outcome, trial.label.kind) for trial in done.values())

    def line(name: str, count: int, total: int, among: str = "programs") -> None:
        print(f"{name:<14}{count:>6} of {total:>5} {among:<11}{count / max(total, 1):>7.1%}")

    print(
        f"{len(done)} programs, indices {min(done)} to {max(done)}, "
        f"{seconds / len(done):.2f} s each"
    )
    for kind in ("sound", "faulty", "borderline"):
        line(kind, kinds[kind], len(done))
    line("wrong passes", counts["wrong pass", "faulty"], kinds["faulty"], "faulty")
    line("false alarms", counts["false alarm", "sound"], kinds["sound"], "sound")
    for kind in ("sound", "faulty", "borderline"):
        line("inconclusive", counts["inconclusive", kind], kinds[kind], kind)
    line("crashes", sum(counts["crash", kind] for kind in kinds), len(done))
    for outcome in (*FAILURES, "inconclusive"):
        if indices := [index for index, trial in done.items() if trial.outcome == outcome]:
            print(f"{outcome} at:", *indices)
    borderline = [trial.label for trial in done.values() if trial.label.kind == "borderline"]
    for reason, count in Counter(label.reason for label in borderline).most_common():
        print(f"borderline, {reason}: {count}")


def run(options: argparse.Namespace) -> dict[int, Trial]:
    done: dict[int, Trial] = {}
    if options.only:
        for index in options.only:
            try:
                done[index] = try_program(draw(options.seed, index))
            except Undefined:
                print(f"# Program {index} has no finite truth, so a search passes over it.")
            else:
                show(options, index, done[index], with_report=True)
        return done
    started = time.perf_counter()
    for index, trial in islice(trials(options.seed, options.start), options.programs):
        done[index] = trial
        if trial.outcome in FAILURES:
            show(options, index, trial, with_report=False)
    if done:
        summarise(done, time.perf_counter() - started)
    return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=200, help="how many to check")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="the index of the first program")
    parser.add_argument("--only", type=int, nargs="+", help="replay these, with their reports")
    parser.add_argument("--shrink", action="store_true", help="shrink each failure")
    parser.add_argument(
        "--without-gate", action="store_true", help="show that the search finds what the gate stops"
    )
    parser.add_argument("--route", choices=ROUTES, default="check", help="how to check them")
    options = parser.parse_args()
    gate = mock.patch(GATE, lambda *args: args[-1]) if options.without_gate else nullcontext()
    with gate, mock.patch("jaxcheck.check", ROUTES[options.route]):
        done = run(options)
    return int(any(trial.outcome in FAILURES for trial in done.values()))


if __name__ == "__main__":
    sys.exit(main())
