"""The report on a call of a step whose result was not finite."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcheck._errors import UsageError, one_line
from jaxcheck._evaluate.session import environment
from jaxcheck._explain import summary
from jaxcheck._explain.culprits import nonfinite, trail
from jaxcheck._inputs import trees
from jaxcheck._inputs.arguments import Arguments
from jaxcheck._inputs.options import Options
from jaxcheck._inputs.trees import Leaf
from jaxcheck._jaxpr import source, structure
from jaxcheck._jaxpr.replay import run_deeply
from jaxcheck._jaxpr.structure import Jaxpr, Value
from jaxcheck._jaxpr.tape import Step, Tape
from jaxcheck._jaxpr.training import guard, losses, roles, slices
from jaxcheck._report import Culprit, LeafReport, Report, Verdict
from jaxcheck._step import rows, state, tracing
from jaxcheck._step.state import Named

_DIAGNOSIS = "A call of the step returned NaN or inf. Its arguments are in this error's inputs."
_RESULT = Leaf("", "the result", (), jnp.dtype(float))


def report(step: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
    """Whatever goes wrong in the search, the call is still reported."""
    found = _Findings([_leaf(_RESULT)], [], [])
    try:
        with environment(Options(), args):
            _search(step, Arguments(step, args, kwargs=kwargs, is_differentiated=False), found)
    except UsageError as error:
        found.notes.append(f"The line could not be searched for. {error}")
    except Exception as error:
        found.notes.append(f"The search for the cause failed ({one_line(error)}).")
    notes = _DIAGNOSIS, *found.notes
    return Report(tuple(found.leaves), tuple(found.culprits), notes, _diagnosis=_DIAGNOSIS)


@dataclasses.dataclass
class _Findings:
    leaves: list[LeafReport]
    culprits: list[Culprit]
    notes: list[str]


def _search(step: Callable[..., Any], arguments: Arguments, found: _Findings) -> None:
    traced = tracing.trace(step, arguments)
    jaxpr, items = traced.jaxpr, [arguments.tree.items[n] for n in traced.places]
    names = [
        arguments.labels.get(n) or "/".join(trees.keys(item.path[1:]))
        for n, item in zip(traced.places, items, strict=True)
    ]
    inputs = list(map(_named, names, map(jnp.asarray, traced.inputs)))
    outputs = [
        Named(tuple(x.split("/")), y) for x, y in zip(traced.names, jaxpr.out_avals, strict=True)
    ]
    watched = state.watched(inputs, outputs, jaxpr)

    @jax.jit
    def flags(*arrays: Value) -> Value:
        results = run_deeply(jaxpr, *arrays)
        return jnp.stack([guard.are_finite([results[n]], [x]) for n, x in watched.items()])

    if not (bad := [n for n, x in zip(watched, flags(*traced.inputs), strict=True) if not x]):
        found.notes.append("When the call was repeated, its result was finite.")
        return
    found.leaves = [
        _leaf(Leaf(traced.names[n], traced.names[n], y.shape, y.dtype))
        for n in bad
        for y in [jaxpr.out_avals[n]]
    ]
    carried = set(state.carried(inputs, outputs).values())
    on_rows = rows.note(lambda *arrays: flags(*arrays).all(), traced.inputs, names, carried)
    found.notes += [on_rows] * bool(on_rows)

    tape, operations = Tape(jaxpr, traced.inputs, keep_rules=False), _operations(jaxpr)
    paths = {n: nonfinite.path_to(tape.outputs[n]) for n in _spread(bad)}
    paths = {n: path for n, path in paths.items() if not jnp.isfinite(path[0].value)}
    if not paths:
        found.notes.append("One operation at a time, the result is finite: only jit spoils it.")
    culprits: dict[Any, Culprit] = {}
    for n, path in sorted(paths.items(), key=lambda pair: _time(tape, pair[1][-1].cell.step)):
        if culprit := nonfinite.origin_of(tape, operations, path, traced.names[n]):
            made = next(x.cell.step for x in reversed(path) if x.cell.step)
            culprits.setdefault(
                (culprit.name, culprit.file, culprit.line), _in_optax(culprit, made)
            )
        else:
            given = dict(zip(tape.inputs, names, strict=True))
            holder = given.get(path[-1].cell, "A constant of the step")
            note = f"{holder} already held {trail.number(path[-1].value)} when the call began."
            found.notes += [note] * (note not in found.notes)
    found.culprits = list(culprits.values())


def _named(name: str, array: Value) -> Named:
    return Named(tuple(name.split("/")[1:]), array)


def _leaf(leaf: Leaf) -> LeafReport:
    words = "holds NaN or inf."
    return dataclasses.replace(
        summary.unmeasured(leaf, Verdict.NONFINITE, words), _is_gradient=False
    )


def _spread(outputs: list[int]) -> list[int]:
    """A few outputs, with the last among them: the loss is usually returned after the state."""
    return outputs[:: -(len(outputs) // nonfinite.MOST_TARGETS + 1)]


def _time(tape: Tape, step: Step | None) -> int:
    return -1 if step is None else tape.steps.index(step)


def _operations(step: Jaxpr) -> trail.Names:
    """The step's own operations are those of its forward pass, which lead to what it logs."""
    facts = enumerate(losses.outputs(step, ()))
    forward = [n for n, x in facts if not (x.follows_backward or x.follows_optimiser)]
    eqns = list(structure.walk(slices.sliced(step, forward).jaxpr))
    # If the step returns no loss, the forward pass is what comes before a derivative.
    known = set(map(source.origin_key, eqns))
    for nesting in structure.nestings(step):
        if any(map(roles.is_differentiated, nesting)) and not structure.bodies(nesting[-1]):
            eqns += [nesting[-1]] * ((key := source.origin_key(nesting[-1])) not in known)
            known.add(key)
    return trail.Names(x for x in eqns if not structure.bodies(x) or roles.is_library_call(x))


def _in_optax(culprit: Culprit, step: Step) -> Culprit:
    if (eqn := next(filter(roles.is_optimiser, reversed(step.nesting)), None)) is None:
        return culprit
    name = roles.transformation(eqn).partition(".")[0]
    words = f"{culprit.explanation} That is in the optimiser, in {name} ({source.place(eqn)})."
    return dataclasses.replace(culprit, explanation=words)
