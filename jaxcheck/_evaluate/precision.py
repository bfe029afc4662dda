"""Reading from a trace which dtypes limit each of the three gradients."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jaxcheck._evaluate import devices
from jaxcheck._evaluate.program import FLOAT64, Precision, coarsest
from jaxcheck._evaluate.tracing import Trace
from jaxcheck._jaxpr import analysis, literals, source, structure
from jaxcheck._jaxpr.structure import Equation
from jaxcheck._jaxpr.widen import Widen


def of(
    trace: Trace, in_function: Widen, in_pullback: Widen | None, unshared: Collection[literals.Key]
) -> Precision:
    """The precision, given the replays that widened each jaxpr; None if the pullback was not."""
    native, default = native_dtype(trace), devices.default_matmul_dtype()
    matmuls = coarsest(structure.matmul_dtype(eqn, default) or FLOAT64 for eqn in _live(trace))
    formula = coarsest([native, matmuls])
    if in_pullback is not None:
        formula = _rounding(_lossy(in_pullback, trace.pullback_dependence))
    narrow = _lossy(in_function, trace.dependence)
    return Precision(
        native=native,
        formula=formula,
        literals=coarsest(dtype for dtype, _ in unshared),
        reference=tuple(
            _rounding([eqn for eqn in narrow if trace.dependence.of(eqn) >> n & 1])
            for n in range(len(trace.leaves))
        ),
        rule_literals=coarsest(dtype for dtype, _ in literals.in_rules(trace.function)),
        has_series=any(map(source.is_special_function, structure.walk(trace.function))),
        iterative=trace.leaves_in(analysis.leaves_in_solvers(trace.function, trace.dependence)),
        matmuls=matmuls,
    )


def native_dtype(trace: Trace) -> np.dtype[Any]:
    avals = (var.aval for eqn in _live(trace) for var in eqn.outvars)
    typed = [*trace.leaves, *trace.outputs, *filter(structure.is_inexact, avals)]
    return coarsest({x.dtype for x in typed})


def notes(trace: Trace, in_function: Widen) -> list[str]:
    """What the user should know about the operations that stayed narrow."""
    found = []
    for eqn in _lossy(in_function, trace.dependence):
        what = f"{structure.operation_name(eqn)} at {source.user_place(eqn)}"
        if (dtype := _rounding([eqn])) != FLOAT64:
            found.append(f"{what} cannot be widened, so steps and error bars are those of {dtype}.")
        if eqn.primitive.name in structure.CALLBACKS:
            found.append(f"{what} runs on the host, for one perturbation at a time.")
    return list(dict.fromkeys(found))


def _live(trace: Trace) -> Iterator[Equation]:
    """The operations, of the function and its gradient, that depend on a checked leaf."""
    yield from filter(trace.dependence.of, structure.walk(trace.function))
    yield from filter(trace.pullback_dependence.of, structure.walk(trace.pullback))


def _lossy(widen: Widen, dependence: analysis.Dependence) -> list[Equation]:
    """The operations that stayed narrow, and put their rounding into the differences."""
    return [
        eqn
        for eqn in widen.narrow.values()
        if dependence.of(eqn) and any(structure.is_inexact(var.aval) for var in eqn.outvars)
    ]


def _rounding(eqns: Sequence[Equation]) -> np.dtype[Any]:
    avals = (atom.aval for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))
    return coarsest(aval.dtype for aval in avals if structure.is_inexact(aval))
