"""Finding where a function changes sign, on arrays alone."""

import numpy as np
import pytest

from jaxcheck._numerics.crossings import Search


def crossing(margin, *start, far=None):
    def rounded(points):
        return points.astype(np.float32).astype(float)

    search, near = (
        Search(lambda x: margin(*x.T), rounded, np.eye(len(start)), 1e-4),
        np.array(start),
    )
    with np.errstate(all="ignore"):
        return search.from_point(near) if far is None else search.between(near, np.array([far]))


@pytest.mark.parametrize(
    ("margin", "root"),
    [
        (lambda x: x - 0.375, 0.375),
        (lambda x: np.sinh(x), 0),
        (lambda x: (x - 3) ** 2, 3),
        (lambda x: np.exp(x) - 1e6, np.log(1e6)),
    ],
)
def test_the_root_is_found_to_the_last_bit(margin, root):
    assert crossing(margin, 0.7).point == pytest.approx([root], rel=2e-7, abs=0)


def test_a_segment_is_narrowed_over_many_decades():
    found = crossing(lambda x: np.log(x) + 20, 0.7, far=1e-30)
    assert found.point == pytest.approx([np.exp(-20)], rel=2e-7, abs=0)


def test_one_coordinate_moves_where_that_is_enough_and_the_sides_differ():
    found = crossing(lambda x, y: x * y - 10, 1.0, 2.0)
    assert found.point.tolist() == [5, 2]
    assert sorted(np.sign(found.beside(1e-4).prod(-1) - 10)) == [-1, 1]


def test_there_may_be_none():
    assert crossing(lambda x: np.cos(x) - 2, 0.7) is None
    assert crossing(lambda x: 0 * x + 1, 0.7) is None
