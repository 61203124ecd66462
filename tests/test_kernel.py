import math

import numba
import numpy as np
import pandas as pd
import pytest
import scipy.special
from helpers import RADIAL, assert_close, draw, kernel_matrix

import mfree


@pytest.mark.parametrize("kind", RADIAL)
@pytest.mark.parametrize("dimension", [1, 3, 4, 30, 1000])
@pytest.mark.parametrize("offset", [0, 1e3, 1e9])
def test_entries_of_near_repeated_and_far_points(kind, dimension, offset, rng):
    base = draw(rng, (25, dimension)) / dimension**0.5
    nearby = [base + size * draw(rng, base.shape) for size in (0, 1e-9, 1e-5, 1e-2)]
    X = np.vstack([base, *nearby, base + offset, nearby[2] + offset, nearby[3] - offset])
    options = {"kind": kind, "lengthscale": rng.uniform(0.3, 1.7, dimension), "variance": 3.0}
    entries = mfree.Kernel(X, **options).toarray()
    assert np.abs(entries - kernel_matrix(X, **options)).max() <= 3e-12
    assert (entries[np.arange(25), np.arange(25, 50)] == 3).all()
    single = X.astype(np.float32)
    entries = mfree.Kernel(single, **options).toarray()
    assert np.abs(entries - kernel_matrix(single, **options)).max() <= 3e-5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "n"), [(1, None), (241, None), (1500, None), (1300, 7), (5, 1300)])
@pytest.mark.parametrize("columns", [1, 4, 11])
def test_products_across_tiles(dtype, m, n, columns, rng):
    X, Y = draw(rng, (m, 6), dtype), n and draw(rng, (n, 6), dtype)
    K, matrix = mfree.Kernel(X, Y, lengthscale=2), kernel_matrix(X, Y, lengthscale=2)
    x, y = draw(rng, (K.shape[1], columns), dtype), draw(rng, (m, columns), dtype)
    assert_close(K @ x, matrix @ x)
    assert_close(K.H @ y, matrix.T @ y)


def test_points_far_from_the_origin():
    assert mfree.Kernel([1e9, 1e9 + 1]).toarray()[0, 1] == pytest.approx(math.exp(-0.5), abs=1e-15)


@pytest.mark.parametrize("kind", RADIAL)
def test_distances_that_overflow_give_zero(kind):
    X = np.array([[0.0] * 5, [1e200] * 5, [-1e200] * 5])
    assert np.array_equal(mfree.Kernel(X, kind=kind).toarray(), np.eye(3))


def wendland(r):
    return (1 - r) ** 4 * (4 * r + 1) if r < 1 else 0.0


@pytest.mark.parametrize(
    ("kind", "truth"),
    [
        (lambda r: np.exp(-(r**2)) * (2 + r) ** -2, None),  # compiles to vector code
        (wendland, np.vectorize(wendland)),  # compiles to scalar code
        (numba.njit(lambda r: math.cos(r)), np.cos),
        (scipy.special.j0, None),  # does not compile
        (lambda r: scipy.special.j0(r) * 2, None),
    ],
)
def test_own_function(kind, truth, rng):
    X, x = draw(rng, (700, 2)), draw(rng, (700, 3))
    K, matrix = mfree.Kernel(X, kind=kind), kernel_matrix(X, kind=truth or kind)
    assert_close(K @ x, matrix @ x)
    assert_close(K.diagonal(), matrix.diagonal())


def test_own_function_sees_the_present_value_of_what_it_closes_over():
    def decay(r):
        return np.exp(-rate * r)

    for rate in (1.0, 2.0):
        assert mfree.Kernel([0, 1], kind=decay).toarray()[0, 1] == pytest.approx(math.exp(-rate))


def test_faults_in_an_own_function_are_reported(rng):
    def broken(r):
        raise KeyError(scipy.special.j0)

    X = draw(rng, 600)
    with pytest.raises(KeyError):
        mfree.Kernel(X, kind=broken) @ X
    with pytest.raises(ValueError, match="NaN or infinity; check it at r = 0"):
        mfree.Kernel(X, kind=lambda r: np.sin(r) / r) @ X


def test_points_as_users_hold_them(rng):
    X = rng.integers(0, 9, (40, 3))
    mixed = pd.DataFrame(X).astype({0: "Int64", 1: "float32"})
    for held in (X, X.tolist(), np.asfortranarray(X), X.astype(">f8"), pd.DataFrame(X), mixed):
        assert_close(mfree.Kernel(held, lengthscale=3).toarray(), kernel_matrix(X, lengthscale=3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": [[0, np.nan]]}, "X contains NaN"),
        ({"X": np.zeros((0, 2))}, "non-empty"),
        ({"X": [["a"]]}, "X must hold numbers"),
        ({"X": [[1j]]}, "real coordinates"),
        ({"Y": [[0.0]]}, "X has 2 columns, but Y has 1"),
        ({"kind": "rbf"}, "kind must be one of"),
        ({"lengthscale": 0}, "lengthscale must be positive"),
        ({"lengthscale": [1, 2, 3]}, "each of the 2 columns"),
        ({"variance": -1}, "variance must be positive"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mfree.Kernel(**{"X": np.zeros((3, 2)), **arguments})
