"""A hunt among indices, counts, masks and missing data, at the example's floats."""

import numpy as np

from jaxcheck._hunt.account import listed
from jaxcheck._hunt.integers import variations
from jaxcheck._hunt.state import Hunt
from jaxcheck._numerics.draws import Purpose
from jaxcheck._render import text

# By default the integers take this share of the points that the values do.
SHARE = 1 / 8
# Where the arrays are built into the trace, each point costs a compilation.
MOST_COMPILED = 12


def search(hunt: Hunt, most: int | None) -> None:
    subject, roles, account = hunt.subject, hunt.roles, hunt.account
    most = max(2, int(SHARE * hunt.affordable_points)) if most is None else most
    if subject.program and subject.program.trace.holds_fixed:
        most = min(most, MOST_COMPILED)
    rng = np.random.default_rng([subject.options.seed, Purpose.POINTS])
    if not (calls := variations.of(subject.example, roles, most, rng)):
        return
    if (strays := subject.new_strays(calls)).any():
        count = text.count(int(strays.sum()), "point")
        account.remarks.append(f"Left out {count} at which f would index out of bounds.")
    tried = subject.judged(calls[~strays], hunt.triage)
    subject.cover(hunt.coverage, tried)
    hunt.ledger.add(tried)
    changed, labels = variations.changed(tried.calls[tried.is_judged]), subject.example.labels
    words = [f"{labels[n]} as {x}" for n, x in roles.domains.items() if n in changed]
    words += [f"{labels[n]} with NaN" for n in roles.may_be_missing if n in changed]
    account.varied["integers"] = listed(words)
    account.moved |= changed
