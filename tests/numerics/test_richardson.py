"""The estimator, on arrays alone."""

import numpy as np
import pytest

from jaxcheck._numerics import richardson
from jaxcheck._numerics.budget import PROOF

STEPS = 0.3 / 3.7 ** np.arange(18)[None]


def read(f, x):
    with np.errstate(all="ignore"):
        steps = (abs(x) + STEPS) - abs(x)
        rounding = np.finfo(float).eps * np.fmax(abs(f(x)), abs(f(x + steps)))
        return richardson.read(
            richardson.StepSequence(steps, f(x + steps) - f(x), f(x - steps) - f(x), rounding)
        )


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (np.exp, 1.0, np.e),
        (np.log, 1e-3, 1e3),
        (np.abs, 1e-5, 1),
        (lambda x: np.sin(50 * x), 0, 50),
    ],
)
def test_the_error_bar_is_tight_and_covers_the_truth(f, x, slope):
    reading = read(f, x)
    assert abs(reading.slope[0] - slope) <= reading.error[0] + 1e-16 < 1e-9 * slope
    assert not reading.kink[0]


@pytest.mark.parametrize("size", [1e-10, 1e-7, 1e-4])
def test_noise_widens_the_error_bar(size):
    rng = np.random.default_rng(0)
    for _ in range(50):
        reading = read(lambda x: np.exp(x) + size * rng.standard_normal(np.shape(x)), 1.0)
        assert abs(reading.slope[0] - np.e) <= reading.error[0] < 1e3 * size**0.7


@pytest.mark.parametrize("f", [np.abs, np.sign, np.cbrt, lambda x: np.exp(x) + 1e-4 * np.abs(x)])
def test_corners_jumps_and_cusps_are_kinks(f):
    assert read(f, 0.0).kink[0]


def test_short_steps_overrule_long_ones_and_keep_them_as_a_rival():
    reading = read(lambda x: np.round(x, 6), 0.1234562)
    assert reading.slope[0] == 0 and reading.rival[0] == pytest.approx(1, rel=1e-3)


def test_a_kink_that_a_short_step_spans_counts_against_every_longer_one():
    rng, steps = np.random.default_rng(0), 0.3 / 3.7 ** np.arange(17.0)

    def change(h):
        kinks = 0.02 * np.maximum(h - 1e-7, 0) + 0.5 * np.maximum(np.abs(h) - 2e-4, 0)
        return (h + kinks + 1e-10 * rng.standard_normal(h.size))[None]

    for _ in range(20):
        sequence = richardson.StepSequence(
            steps[None], change(steps), change(-steps), np.full((1, 17), 1e-16)
        )
        reading = richardson.read(sequence)
        assert abs(reading.slope[0] - 1) <= PROOF * reading.error[0] + reading.kink[0] / 2


@pytest.mark.parametrize(("height", "is_kink"), [(1e-7, False), (1e-6, True)])
def test_a_bend_within_the_stated_rounding_is_not_extrapolated_to_a_kink(height, is_kink):
    steps = 0.3 / 1.9 ** np.arange(24)[None]
    share = steps / steps[0, 12]
    bend = 4 * height * np.maximum(share * (1 - share), 0)
    sequence = richardson.StepSequence(steps, bend + steps, bend - steps, 1e-7 + 0 * steps)
    reading = richardson.read(sequence)
    assert (reading.error[0] + reading.kink[0] > 1e-5) == is_kink
