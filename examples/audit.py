"""Hunt through optax's losses, JAX's libraries and its Pallas kernels, and print what is found.

Run it with no arguments for every function (about an hour), or with parts of their names.
"""

import sys

import jax
import numpy as np
import optax
from audit_calls import calls

import jaxcheck

LONGEST_SHOWN = 16


def main(wanted=()):
    print(f"JAX {jax.__version__}, optax {optax.__version__}\n")
    print("| Function | Verdict | Points that fail | The plainest |\n|---|---|---|---|")
    verdicts = {}
    for name, function, args, options in calls():
        if wanted and not any(part in name for part in wanted):
            continue
        found = jaxcheck.hunt(function, *args, **options)
        failures = sum(not verdict.ok for verdict in found.verdicts)
        where = "" if found else ", ".join(map(shown, jax.tree.leaves(found.worst_args)))
        verdicts[name] = verdict = "ok" if found else found.verdict
        print(f"| {name} | {verdict} | {failures} of {len(found)} | {where} |", flush=True)
        jax.clear_caches()
    return verdicts


def shown(array):
    array = np.asarray(array)
    if array.size > LONGEST_SHOWN:
        return f"an array of shape {array.shape}"
    return f"[{', '.join(map(shown, array))}]" if array.ndim else f"{array.item():.7g}"


if __name__ == "__main__":
    main(sys.argv[1:])
