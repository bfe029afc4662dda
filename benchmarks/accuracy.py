"""False alarms, misses and blame on seeded programs: `python -m benchmarks.accuracy`."""

import argparse

import jax
from jax.test_util import check_grads

import jaxcheck
from benchmarks.measure import machine
from benchmarks.programs import random_program

FAULTS = (0.0, 1.0, 0.1, 0.01, 0.001, 0.0001)
DTYPES = ("bfloat16", "float32", "float64")


def peer_accepts(program):
    try:
        check_grads(jax.jit(program.loss), (program.params,), order=1, modes=["rev"])
    except AssertionError:
        return False
    return True


def count_errors(dtype, fault, programs):
    """How often each checker errs, how often we raise the alarm, and how often we blame aright."""
    ours = theirs = alarms = named = 0
    for seed in range(programs):
        program = random_program(seed, dtype, fault)
        report = jaxcheck.check(program.loss, program.params)
        ours += report.ok == bool(fault)
        theirs += peer_accepts(program) == bool(fault)
        alarms += not report.ok
        named += [culprit.name for culprit in report.culprits[:1]] == [program.suspect]
    return ours, theirs, alarms, named


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10, help="for each dtype and fault")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    options = parser.parse_args()
    print(f"{machine()}; {options.programs} programs a row\n")
    print("| dtype | fault | jaxcheck | check_grads | first culprit right |\n|---|---|---|---|---|")
    for dtype in options.dtypes:
        jax.config.update("jax_enable_x64", dtype == "float64")
        for fault in FAULTS:
            ours, theirs, alarms, named = count_errors(dtype, fault, options.programs)
            size, kind = (f"{100 * fault:g}%", "missed") if fault else ("none", "false alarms")
            blame = f"{named} of {alarms}" if fault and alarms else ""
            print(f"| {dtype} | {size} | {ours} {kind} | {theirs} {kind} | {blame} |", flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main()
