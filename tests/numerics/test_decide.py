"""The decision, on arrays alone."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxcheck._numerics.budget import ErrorBudget, limits
from jaxcheck._numerics.decide import Rank, Standard, decide
from jaxcheck._numerics.slopes import Slopes

TRUE = [1.0, -2.0, 0.5]
EXCUSES = "differences", "function_noise", "gradient_noise", "model_error", "kink", "tolerance"


def rank(analytic, value=TRUE, *, error=1e-9, rival=np.nan, standard=None, **terms):
    analytic, value = np.atleast_2d(analytic, value)
    slopes = Slopes.of(value, error, rival=rival, rival_error=1e-6)
    given = {field.name: 0.0 for field in dataclasses.fields(ErrorBudget)}
    given |= {"differences": error, "is_measured": True} | terms
    budget = ErrorBudget(**{name: np.full(value.shape, x) for name, x in given.items()})
    ranks = decide(analytic, slopes, budget, standard or Standard()).ranks
    return Rank(ranks[0]) if len(ranks) == 1 else list(ranks)


def test_each_point_gets_its_own_verdict():
    analytic = [TRUE, [1.0, -2.0, 0.5001], [np.nan, -2.0, 0.5]]
    assert rank(analytic, [TRUE] * 3) == [Rank.PASS, Rank.WRONG, Rank.INCONCLUSIVE]


@pytest.mark.parametrize("term", EXCUSES)
def test_a_term_excuses_its_own_size_in_its_own_element(term):
    excuse = {term: [1e-3, 1e-9, 1e-9]}
    assert rank([1.0009, -2.0, 0.5], **excuse) == (Rank.NONSMOOTH if term == "kink" else Rank.PASS)
    assert rank([1.0011, -2.0, 0.5], **excuse) == Rank.WRONG
    assert rank([1.0, -2.0009, 0.5], **excuse) == Rank.WRONG


def test_terms_add_up():
    terms = dict.fromkeys(["function_noise", "gradient_noise", "model_error"], 1e-4)
    assert rank([1.00029, -2.0, 0.5], **terms) == Rank.PASS
    assert rank([1.00031, -2.0, 0.5], **terms) == Rank.WRONG


@pytest.mark.parametrize(
    "doubt", [{"is_measured": False}, {"unresolved": 2.0}, {"rival": [2.0, np.nan, np.nan]}]
)
def test_a_gap_that_may_yet_be_explained_is_neither_wrong_nor_right(doubt):
    assert rank([2.0, -2.0, 0.5], **doubt) == Rank.INCONCLUSIVE


def test_agreement_within_large_error_bars_is_no_pass():
    assert rank(TRUE, error=0.019) == Rank.PASS
    assert rank(TRUE, error=0.021) == Rank.INCONCLUSIVE
    assert rank(TRUE, function_noise=np.inf) == Rank.INCONCLUSIVE
    assert rank(TRUE, [np.nan, -2.0, 0.5]) == Rank.INCONCLUSIVE


def test_a_large_gap_is_no_pass_whatever_excuses_it():
    assert rank([1.5, -2.0, 0.5], gradient_noise=1.0) == Rank.IMPRECISE
    assert rank([1.5, -2.0, 0.5], model_error=1.0) == Rank.INCONCLUSIVE


def test_a_zero_gradient_passes_only_if_its_error_bar_is_negligible():
    zeros = [0.0] * 3
    assert rank(zeros, zeros) == Rank.INCONCLUSIVE
    assert rank(zeros, zeros, standard=Standard(negligible=1e-8)) == Rank.PASS
    assert rank(zeros, zeros, standard=Standard(negligible=1e-10)) == Rank.INCONCLUSIVE
    assert rank([1e-8, 0, 0], zeros, standard=Standard(negligible=1e-6)) == Rank.WRONG


def test_beside_a_kink_another_kink_is_only_an_error_bar():
    beside = Standard(excuses_kinks=False)
    assert rank(TRUE, kink=[1e-4, 0, 0], standard=beside) == Rank.PASS
    assert rank(TRUE, kink=[0.5, 0, 0], standard=beside) == Rank.INCONCLUSIVE


def test_traced_arrays_get_the_same_decision(x64):
    rng, shape = np.random.default_rng(0), (5000, 2)

    def sizes(share):
        odd = rng.choice([1, np.inf, np.nan], shape, p=[0.98, 0.01, 0.01])
        return np.where(rng.random(shape) < share, 10 ** rng.uniform(-5, 1, shape) * odd, 0)

    def decided(value, gap, error, terms):
        slopes = dataclasses.replace(Slopes.of(np.zeros(shape)), value=value, error=error)
        budget = dataclasses.replace(ErrorBudget.of(np.zeros(shape), is_measured=True), **terms)
        return vars(decide(value + gap, slopes, budget, Standard(negligible=1e-3)))

    arrays = sizes(0.8), sizes(0.5), sizes(0.8), {term: sizes(0.3) for term in EXCUSES}
    with np.errstate(all="ignore"):
        plain, traced = decided(*arrays), jax.jit(decided)(*arrays)
    assert set(plain["ranks"]) == set(Rank) - {Rank.NONFINITE, Rank.STOPPED}
    for name, values in plain.items():
        np.testing.assert_allclose(traced[name], values, rtol=1e-9, err_msg=name)


def test_the_limits_follow_the_dtype():
    units = [np.finfo(name).eps for name in ("float64", "float32", "float16")] + [2.0**-7]
    assert [limits(unit).native for unit in units] == [0.01, 0.01, 0.1, 0.25]
