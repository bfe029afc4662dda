"""jaxcheck against generated programs, and the generator's own interpreters and oracle."""

from itertools import islice

import jax
import numpy as np
import pytest

from benchmarks.generated.exact import Reading, Undefined
from benchmarks.generated.grammar import (
    Binary,
    Bisection,
    Cast,
    Clip,
    Constant,
    Guard,
    Input,
    Loop,
    Pool,
    Program,
    Rule,
    Unary,
)
from benchmarks.generated.oracle import label
from benchmarks.generated.search import FAILURES, draw, trials
from benchmarks.generated.source import loaded
from benchmarks.generated.truth import Truth

X, Y = Input(0), Input(1)


def program(*outputs, at=(0.7, -0.4), dtype="float32"):
    return Program(dtype, (at,), outputs, is_stacked=len(outputs) > 1)


def times(x, factor):
    return Binary("mul", x, Constant(factor))


def plus(x, offset):
    return Binary("add", x, Constant(offset))


def test_no_wrong_pass_and_no_false_alarm():
    done = dict(islice(trials(run_seed=0), 20))
    failures = [
        f"# --seed 0 --only {index}\n{trial.describe()}"
        for index, trial in done.items()
        if trial.outcome in FAILURES
    ]
    assert not failures, "\n".join(failures)
    # A checker that never decides, or an oracle that never does, must not get through.
    right = [trial.label.kind for trial in done.values() if trial.outcome == "right"]
    assert right.count("sound") >= 5 and right.count("faulty") >= 4


def test_a_seed_and_an_index_name_one_program():
    assert draw(3, 5) == draw(3, 5)
    assert len({draw(seed, index) for seed in range(3) for index in range(10)}) >= 28


def test_the_interpreters_agree_on_values():
    compared = 0
    for index in range(25):
        drawn = draw(1, index)
        try:
            expected = Truth(drawn, Reading()).values
        except Undefined:
            continue
        with loaded(drawn, is_wide=True) as (f, args):
            values = np.concatenate(jax.tree.leaves(jax.jit(f)(*args)))
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-7, err_msg=str(drawn))
        compared += 1
    assert compared >= 20


def test_the_truth_is_that_of_calculus():
    product = Program("float64", ((0.5, 2.0), (3.0,)), (Binary("mul", Unary("sin", X), Y),))
    expected = [[3 * np.cos(0.5), 0, np.sin(0.5)], [0, 3 * np.cos(2), np.sin(2)]]
    np.testing.assert_allclose(Truth(product, Reading()).pieces(1e-7), [expected], rtol=1e-14)


def test_every_order_of_tied_elements_is_a_piece():
    assert len(Truth(program(Unary("sort", X), at=(1.0,) * 3), Reading()).pieces(1e-7)) == 6


TIED, ZERO = (1.0, 1.0, 0.5), (0.0,)
HALVES = Binary("sub", Unary("relu", X), Unary("relu", Unary("neg", X)))
FAR = plus(X, 1e17)
REST = Unary("neg", plus(Unary("sigmoid", X), -1))
GELU = Binary("mul", X, plus(Unary("tanh", X), 1))
NAUGHT = Binary(
    "sub", Binary("mul", Unary("sin", X), Unary("cos", X)), times(Unary("sin", times(X, 2)), 0.5)
)
SOUND = {
    "callback": program(Rule("swish", "callback", "none", X), dtype="float64"),
    "mutation with no effect": program(Rule("sin", "vjp", "positive_only", X), at=(0.7,)),
    "tie that is shared": program(Pool("equal", X), at=TIED),
    "tied median": program(Unary("median", X), at=(1.0, 1.0, 1.0, 0.5)),
    "leaky rule": program(Rule("leaky", "vjp", "none", X)),
    "near tie": program(Unary("max", plus(X, 8)), at=(1.0, 1.0000001)),
    "guard with a series": program(Guard("exprel", "series", 1e-6, X), at=ZERO),
    "guard at a stationary point": program(Guard("sinc", "where", 1e-6, X), at=(3e-8,)),
    "guard under a clip": program(Clip(0, 1, Guard("logrel", "floor", 1e-5, X)), at=ZERO),
    "wide guard": program(Guard("exprel", "where", 0.15, X), at=ZERO),
    "converged solver": program(Loop("tolerance", 1e-6, "implicit", "none", X)),
    "loop to a time": program(Loop("time", 0.9, "carried", "none", X)),
    "bisection with a rule": program(Bisection(48, True, "none", X)),
    "cast": program(Cast("bfloat16", "sin", X)),
    "terms that cancel": program(Binary("sub", times(times(X, 0.1), 10), X)),
}
FAULTY = {
    "factor": program(Rule("sin", "jvp", "five_percent", X)),
    "small output": program(times(X, 1e8), times(Rule("sin", "vjp", "negate", X), 1e-10)),
    "tie that is counted twice": program(Pool("every", X), at=TIED),
    "lost leak": program(Rule("leaky", "callback", "drop_term", X), dtype="bfloat16"),
    "kinks that cancel": program(HALVES, at=ZERO),
    "narrow guard": program(Guard("exprel", "floor", 1e-6, X), at=(3e-8,)),
    "guard below a clip": program(Clip(0, 2, Guard("logrel", "floor", 1e-5, X)), at=ZERO),
    "NaN from the branch not taken": program(Guard("sinc", "unsafe", 1e-6, X), at=ZERO),
    "steady state's rule at a time": program(Loop("time", 0.9, "implicit", "none", X)),
    "bisection with no rule": program(Bisection(48, False, "none", X)),
    "small output that rounding loses": program(X, times(Cast("float16", "sin", X), 1e-10)),
    "offset": program(Unary("square", plus(plus(X, 1e8), -1e8))),
    "saturation": program(Unary("log", Binary("maximum", REST, Constant(1e-12))), at=(18.0,)),
}
BORDERLINE = {
    "small fault": program(Binary("add", times(X, 1e4), Rule("sin", "vjp", "double", X))),
    "rows that each fit another piece": program(
        Guard("exprel", "where", 1e-4, Binary("sub", X, Unary("max", X))), at=(0.55, 0.55)
    ),
    "factor that cancels": Program(
        "float32", ((0.7, -0.4), (1.3, 0.3)), (Binary("mul", Y, NAUGHT),), is_stacked=False
    ),
    "saturated slope": program(Unary("tanh", X), at=(12.0,)),
    "tail of a GELU": program(GELU, at=(1.0, -9.0)),
    "underflow beside ordinary slopes": program(Cast("float16", "square", X), at=(1.0, 1e-9)),
    "lost in float64": program(
        Unary("square", Binary("sub", FAR, Unary("mean", FAR))), dtype="float64"
    ),
    "wide guard in tiny units": program(
        Guard("exprel", "where", 0.15, times(X, 1e6)), at=(1e-7, 1e-6)
    ),
}
KNOWN = {"sound": SOUND, "faulty": FAULTY, "borderline": BORDERLINE}


@pytest.mark.parametrize(("kind", "name"), [(kind, n) for kind in KNOWN for n in KNOWN[kind]])
def test_the_oracle_labels_known_programs(kind, name):
    found = label(KNOWN[kind][name])
    assert found.kind == kind, found
