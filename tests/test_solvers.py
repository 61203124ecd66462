"""`solve`, `pcg` and `minres`, and what `lstsq` shares with them."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import (
    DTYPES,
    FORMS,
    draw,
    hidden,
    path_laplacian,
    relative_error,
    residuals,
)

import mfree
from mfree import ConvergenceError, gallery, lstsq, minres, pcg, solve

SOLVERS = [solve, pcg, minres]
MATRIX = gallery.with_eigenvalues(np.geomspace(1, 1e3, 120))
B = np.cos(np.arange(120.0))


@pytest.mark.parametrize("wrap", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_reported_residual_is_the_true_one(solver, dtype, wrap, rng):
    matrix = gallery.with_eigenvalues(np.geomspace(1, 300, 120), dtype=dtype)
    b, eps = draw(rng, (120, 3), dtype), np.finfo(dtype).eps
    given = b.copy()
    solution = solver(wrap(matrix), given, shift=0.5)
    true = residuals(matrix + 0.5 * np.eye(120), solution.x, b)
    assert (solution.x.dtype, solution.converged) == (dtype, True)
    assert true.max() <= np.sqrt(eps) + 100 * eps
    assert np.allclose(solution.residual, true, atol=100 * eps, rtol=0)
    assert np.array_equal(given, b)


@pytest.mark.parametrize("solver", SOLVERS)
def test_second_difference_matrix(solver):
    T, b = gallery.laplacian(500), np.ones(500)
    solution = solver(T, b)
    assert solution.x[0] == pytest.approx(250)
    assert solution.residual == pytest.approx(residuals(T, solution.x, b), abs=1e-11)


@pytest.mark.parametrize("solver", SOLVERS)
def test_float32_says_what_it_cannot_reach(solver):
    matrix = gallery.with_eigenvalues(np.geomspace(1e-6, 1, 30), dtype=np.float32)
    with pytest.raises(ConvergenceError, match="float32 cannot reach") as caught:
        solver(matrix, np.ones(30, np.float32), rtol=1e-9)
    assert caught.value.result.residual < 1


@pytest.mark.parametrize("solver", [solve, pcg])
def test_default_tolerance_accepts_what_a_direct_solver_reaches(solver):
    T = gallery.laplacian(600)
    beam, b = T @ T, np.ones(600)
    solution = solver(beam, b, maxiter=10**5)
    direct = residuals(beam, np.linalg.solve(beam.toarray(), b), b)
    assert "rounding level" in solution.method
    assert 1.5e-8 < residuals(beam, solution.x, b) < 10 * direct
    with pytest.raises(ConvergenceError, match="float64 cannot reach"):
        solver(beam, b, rtol=1.5e-8, maxiter=10**5)


@pytest.mark.parametrize("solver", [*SOLVERS, lstsq])
@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_scaled_right_hand_side(solver, scale):
    x = solver(MATRIX, scale * B, rtol=1e-12).x
    assert relative_error(x / scale, np.linalg.solve(MATRIX, B)) < 1e-8


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("dtype", "scale"), [("d", 1e-150), ("d", 1e150), ("f", 1e-20), ("f", 1e20)]
)
def test_scaled_matrix(solver, dtype, scale):
    x = solver((scale * MATRIX).astype(dtype), B.astype(dtype)).x
    assert residuals(MATRIX, x.astype(float) * scale, B) < 1.5 * np.sqrt(np.finfo(dtype).eps)


@pytest.mark.parametrize("wrap", FORMS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_zero_tolerance_on_twice_the_identity(solver, wrap):
    assert np.array_equal(solver(wrap(2 * np.eye(120)), B, rtol=0).x, B / 2)


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_column_meets_the_tolerance_on_its_own(solver, rng):
    eigenvector = np.linalg.eigh(MATRIX)[1][:, 3]
    b = np.column_stack([1e12 * B, np.zeros(120), draw(rng, 120), eigenvector])
    solution = solver(hidden(MATRIX), b, rtol=1e-9)
    assert not solution.x[:, 1].any()
    assert residuals(MATRIX, solution.x[:, [0, 2, 3]], b[:, [0, 2, 3]]).max() <= 1e-9
    assert solution.products < 2 * solution.iterations + 150  # finished columns drop out


@pytest.mark.parametrize("wrap", FORMS)
def test_indefinite_matrix(wrap):
    signs = np.where(np.arange(120) % 10, 1, -1)
    matrix = gallery.with_eigenvalues(np.linspace(1, 50, 120) * signs)
    solution = solve(wrap(matrix), B)
    assert "MINRES" in solution.method
    assert residuals(matrix, solution.x, B) < 1.5e-8
    with pytest.raises(ValueError, match="not positive definite"):
        pcg(wrap(matrix), B)


@pytest.mark.parametrize("wrap", FORMS)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("nullity", [1, 40, 120])
def test_singular_matrix(solver, wrap, nullity):
    matrix = gallery.with_eigenvalues(np.linspace(1, 9, 120) * (np.arange(120) >= nullity))
    consistent = matrix @ B
    x = solver(wrap(matrix), consistent).x
    assert np.linalg.norm(matrix @ x - consistent) <= 1.5e-8 * np.linalg.norm(consistent)
    with pytest.raises(ConvergenceError, match="singular"):
        solver(wrap(matrix), B)


@pytest.mark.parametrize("solver", [*SOLVERS, lstsq])
@pytest.mark.parametrize("maxiter", [0, 1])
def test_iteration_limit(solver, maxiter):
    solution = solver(hidden(MATRIX), B, maxiter=maxiter, check=False)
    assert (solution.converged, solution.iterations) == (False, maxiter)
    with pytest.raises(ConvergenceError, match="Raise maxiter"):
        solver(hidden(MATRIX), B, maxiter=maxiter)
    assert solver(MATRIX, B, x0=np.linalg.solve(MATRIX, B), maxiter=maxiter).converged


def test_right_hand_sides_as_users_hold_them():
    b = np.arange(120)
    x = solve(MATRIX, b.astype(float)).x
    for held in (b, b.tolist(), pd.Series(b), b.repeat(2)[::2]):
        assert np.array_equal(solve(MATRIX, held).x, x)
    for held in (b[:, None], pd.DataFrame(b), scipy.sparse.csc_array(b[:, None])):
        assert np.array_equal(solve(MATRIX, held).x, x[:, None])
    assert solve(MATRIX, np.empty((120, 0))).x.shape == (120, 0)
    for wrap in FORMS:
        assert residuals(MATRIX, solve(wrap(MATRIX), b + 1j * B).x, b + 1j * B) < 1.5e-8


def test_absolute_tolerance_and_warm_start():
    rough = solve(hidden(MATRIX), B, rtol=0, atol=1e-3)
    assert 1e-5 < np.linalg.norm(MATRIX @ rough.x - B) <= 1e-3
    cold, warm = pcg(hidden(MATRIX, cost=1), B), pcg(hidden(MATRIX, cost=1), B, x0=rough.x)
    assert warm.iterations < cold.iterations
    assert residuals(MATRIX, warm.x, B) < 1.5e-8


@pytest.mark.parametrize("wrap", FORMS)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("columns", [(), (2,)])
def test_sequence_of_shifts(solver, wrap, columns, rng):
    b, shifts = draw(rng, (120, *columns)), [10.0, 0.0, -0.5, 1e4]
    solution = solver(wrap(MATRIX), b, shift=shifts)
    assert (solution.x.shape, solution.residual.shape) == ((4, 120, *columns), (4, *columns))
    for x, shift in zip(solution.x, shifts, strict=True):
        assert residuals(MATRIX + shift * np.eye(120), x, b).max() < 1.5e-8
    assert solver(wrap(MATRIX), b, shift=shifts, x0=solution.x).iterations == 0


def test_shifts_share_their_products():
    shifts = np.geomspace(1e-2, 1e2, 20)
    alone = solve(hidden(MATRIX), B, shift=shifts[0])
    assert solve(hidden(MATRIX), B, shift=shifts).products <= alone.products + 25


@pytest.mark.parametrize("wrap", [lambda A: A, hidden])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("path", [False, True])
def test_graph_laplacian_has_its_shortest_solution(solver, wrap, path, rng):
    L = path_laplacian(300) if path else gallery.graph_laplacian(gallery.power_law_graph(300))
    b = draw(rng, 300)
    x = solver(wrap(L), b, nullspace=np.ones(300), rtol=1e-10).x
    assert relative_error(x, np.linalg.pinv(L.toarray(), rcond=1e-12) @ b) < 1e-7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": B[1:]}, r"b has shape \(119,\)"),
        ({"b": B * np.nan}, "b contains NaN"),
        ({"A": np.triu(MATRIX)}, "not Hermitian"),
        ({"A": mfree.asoperator(np.triu(MATRIX), hermitian=True)}, "not Hermitian"),
        ({"A": MATRIX[:, :5]}, "square"),
        ({"shift": np.nan}, "shift contains NaN"),
        ({"shift": 1j}, "shift must be real"),
        ({"rtol": -1}, "rtol must be at least 0"),
        ({"tol": 1e-3}, "unexpected keyword argument 'tol'"),
        ({"x0": np.ones((120, 2))}, "x0 has shape"),
        ({"nullspace": B}, "not 0"),
        ({"preconditioner": "ilu"}, "preconditioner must be one of"),
        ({"preconditioner": np.eye(3)}, "preconditioner has shape"),
        ({"preconditioner": -np.eye(120)}, "preconditioner is not positive definite"),
        ({"A": hidden(MATRIX), "preconditioner": "jacobi"}, "needs the diagonal"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**{"A": MATRIX, "b": B, **arguments})


def test_slow_callable_is_finished_by_reorthogonalising(rng):
    matrix, b = gallery.with_eigenvalues(np.geomspace(1e-8, 1, 600)), draw(rng, 600)
    solution = solve(matrix.dot, b)
    assert solution.products < 4 * 600
    assert residuals(matrix, solution.x, b) < 1.5e-8


def test_failure_on_a_singular_matrix_keeps_a_sane_result(rng):
    L = 0.1 * path_laplacian(600)
    with pytest.raises(ConvergenceError, match="singular") as caught:
        solve(L, draw(rng, 600))
    assert caught.value.result.residual <= 1


def test_minres_drops_an_automatic_factor_that_an_indefinite_matrix_lacks():
    L, b = gallery.laplacian((15, 10)), np.cos(np.arange(150.0))
    x = mfree.minres(L, b, shift=-0.5, preconditioner="auto").x
    assert np.allclose(x, np.linalg.solve(L.toarray() - 0.5 * np.eye(150), b))
