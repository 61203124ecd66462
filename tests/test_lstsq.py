"""`lstsq`. What it shares with the other solvers is in test_solvers.py."""

import numpy as np
import pytest
from helpers import (
    DTYPES,
    draw,
    hidden,
    relative_error,
    residuals,
)

from mfree import gallery, lstsq


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
@pytest.mark.parametrize(("rank", "shift"), [(40, 0), (12, 0), (40, 0.1), (12, 0.1)])
@pytest.mark.parametrize("wrap", [np.asarray, hidden])
def test_least_squares(dtype, shape, rank, shift, wrap, rng):
    matrix = gallery.with_singular_values(np.linspace(1, 6, rank), shape, dtype=dtype)
    b, eps = draw(rng, (shape[0], 2), dtype), np.finfo(dtype).eps
    stacked = np.vstack([matrix, shift**0.5 * np.eye(shape[1])])
    expected = np.linalg.lstsq(stacked, np.pad(b, [(0, shape[1]), (0, 0)]), rcond=1e-4)[0]
    solution = lstsq(wrap(matrix), b, shift=shift)
    assert solution.x.dtype == dtype
    assert relative_error(solution.x, expected) < 50 * np.sqrt(eps)
    assert np.allclose(solution.residual, residuals(matrix, solution.x, b), atol=100 * eps)


def test_least_squares_is_more_accurate_than_the_normal_equations(rng):
    matrix, x = gallery.with_singular_values(np.geomspace(1e-6, 1, 30), (200, 30)), draw(rng, 30)
    normal = np.linalg.solve(matrix.T @ matrix, matrix.T @ (matrix @ x))
    ours = lstsq(matrix, matrix @ x, rtol=1e-14).x
    assert relative_error(ours, x) < 1e-8 < relative_error(normal, x)


@pytest.mark.parametrize("wrap", [np.asarray, hidden])
@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 1e4), (np.float64, 1e9), (np.float64, 1e12)]
)
def test_least_squares_fits_small_columns_beside_a_large_one(dtype, scale, wrap, rng):
    columns = draw(rng, (200, 3))
    b = columns.sum(axis=1) + 0.1 * draw(rng, 200)
    x = lstsq(wrap((columns * [scale, 1, 1]).astype(dtype)), b.astype(dtype)).x
    assert relative_error(x * [scale, 1, 1], np.linalg.lstsq(columns, b)[0]) < 0.01


def test_ridge_path(rng):
    matrix, b = gallery.with_singular_values(0.9 ** np.arange(80), (150, 80)), draw(rng, 150)
    shifts = np.geomspace(1e-4, 1, 10)
    solution = lstsq(hidden(matrix), b, shift=shifts, rtol=1e-11)
    for x, shift in zip(solution.x, shifts, strict=True):
        expected = np.linalg.solve(matrix.T @ matrix + shift * np.eye(80), matrix.T @ b)
        assert relative_error(x, expected) < 1e-6
    assert solution.products < 250
