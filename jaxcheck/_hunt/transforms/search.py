"""A hunt among transformations: one check for each, at the example's values."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxcheck._engine import snippet
from jaxcheck._errors import one_line
from jaxcheck._evaluate import progress
from jaxcheck._hunt.domains import Kind
from jaxcheck._hunt.integers.variations import with_changes
from jaxcheck._hunt.ledger import Tried
from jaxcheck._hunt.state import Hunt
from jaxcheck._hunt.subject import Subject
from jaxcheck._hunt.transforms.calls import FACTORS, Rows, Transform, transforms
from jaxcheck._numerics.decide import Rank, is_ok


def search(hunt: Hunt, most: int | None) -> None:
    subject, account, done = hunt.subject, hunt.account, []
    if subject.options.grad is not None:
        account.remarks.append("Transformations act on JAX's own derivative, and so not on grad.")
        return
    if most == 0 or (rows := _rows(hunt)) is None:
        return
    wanted = list(transforms(subject.f, rows, _outputs(subject), subject.options))[:most]
    with progress.counting(len(wanted), "transformations") as advance:
        for transform in wanted:
            if (tried := _tried(hunt, transform)) is not None:
                hunt.ledger.add(tried)
                done += [transform.words] * bool(tried.is_judged.any())
            advance(1)
            if hunt.ledger.is_decided:
                break
    account.varied["transforms"] = f"the call: {'; '.join(done)}" if done else ""


def _tried(hunt: Hunt, transform: Transform) -> Tried | None:
    base, words = hunt.subject, transform.words
    try:
        subject = Subject(transform.function, transform.args, transform.options)
    except Exception as error:
        hunt.account.remarks.append(f"The check {words} could not be run ({one_line(error)}).")
        return None
    tried = subject.judged(subject.given, None, f"This is f {words}. Called plainly, it passes.")
    parts = transform.args, transform.options, transform.recipes, transform.wrapping
    code = functools.partial(snippet.for_call, base.f, base.example, *parts)
    return dataclasses.replace(tried, snippet=code)


def _rows(hunt: Hunt) -> Rows | None:
    """Rows at which f passes alone, so that only the transformation can fail their batch."""
    subject, example = hunt.subject, hunt.subject.example
    domains = hunt.roles.domains if "integers" in hunt.vary else {}
    unordered = (n for n, x in domains.items() if x.kind != Kind.OFFSETS and not x.is_sorted)
    free = set(unordered) - example.fixed_constraints.keys()
    rolled = {n for n in free if np.ndim(example.tree.items[n].value)}
    for factors in FACTORS:
        rows = Rows(example, factors, rolled if len(set(factors)) > 1 else ())
        items = list(filter(rows.differs, example.checked + example.fixed))
        calls = with_changes(example, [{n: rows.row(n, k) for n in items} for k in (1, 2)])
        if rolled and subject.new_strays(calls).any():
            continue
        if (tried := subject.judged(calls, None)).rank <= Rank.WRONG:
            hunt.ledger.add(tried)
            return None
        if is_ok(tried.outcomes.ranks).all():
            return rows
    hunt.account.remarks.append("No transformation was tried, since f does not pass without one.")
    return None


def _outputs(subject: Subject) -> list[int]:
    """The places of the float outputs among the leaves of the result."""
    example, paths = subject.example, {leaf.path for leaf in subject.problem.program.outputs}
    found: list[int] = []

    def look(checked: Any) -> None:
        args, kwargs = example.build(checked, example.arrays[1])
        result = subject.f(*args, **kwargs)
        pairs = jax.tree.leaves_with_path(result[0] if subject.options.has_aux else result)
        found.extend(n for n, x in enumerate(pairs) if jax.tree_util.keystr(x[0]) in paths)

    if subject.program:
        jax.eval_shape(look, example.arrays[0])
    return found
