"""`trace` and `logdet`. The trace of a function is in test_functions.py."""

import numpy as np
import pytest
import scipy.sparse
from helpers import DTYPES, FORMS, draw, hidden, hidden_with_matmat, kernel_matrix, path_laplacian

import mfree
from mfree import ConvergenceError, gallery, logdet, trace

N = 600
SPECTRA = {
    "flat": np.linspace(1, 3, N),
    "decaying": 1 / np.arange(1.0, N + 1) ** 2 + 1e-4,
    "gapped": np.where(np.arange(N) < 3, 1e3, 1.0),
}


def covers(estimate, truth):
    return abs(estimate.value - truth) <= estimate.error


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("function", [trace, logdet])
def test_intervals_hold_the_truth_and_are_not_wide(function, spectrum):
    values = SPECTRA[spectrum]
    A = hidden_with_matmat(gallery.with_eigenvalues(values))
    truth = (values if function is trace else np.log(values)).sum()
    options = {"atol": 3, "preconditioner": None} if function is logdet else {}
    estimates = [function(A, rtol=3e-3, rng=seed, **options) for seed in range(60)]
    assert sum(covers(estimate, truth) for estimate in estimates) >= 53
    assert all("probes" in estimate.method for estimate in estimates)
    errors = [abs(estimate.value - truth) for estimate in estimates]
    assert np.median([estimate.error for estimate in estimates]) < 2 * np.quantile(errors, 0.95)


@pytest.mark.parametrize("dtype", DTYPES)
def test_trace_of_a_general_matrix(dtype, rng):
    matrix = draw(rng, (N, 5), dtype) @ draw(rng, (5, N), dtype) + np.eye(N, dtype=dtype)
    truth = np.trace(matrix.astype(complex))
    exact, probed = trace(matrix, shift=2), trace(hidden_with_matmat(matrix), rtol=1e-2)
    assert covers(exact, truth + 2 * N)
    assert "exact" in exact.method
    assert abs(probed.value - truth) <= 2 * probed.error <= 0.021 * abs(truth)
    assert probed.products < 150


def test_trace_of_a_traceless_operator_returns_promptly():
    estimate = trace(mfree.asoperator(lambda v: np.roll(v, 1), shape=(10**5, 10**5)))
    assert covers(estimate, 0)
    assert estimate.converged
    assert estimate.products < 200


def test_small_operators_are_exact():
    matrix = gallery.with_eigenvalues(np.arange(1.0, 21))
    assert float(trace(hidden(matrix))) == pytest.approx(210, rel=1e-14)
    assert float(logdet(hidden(matrix))) == pytest.approx(np.log(np.arange(1, 21)).sum(), rel=1e-14)


@pytest.mark.parametrize("wrap", FORMS)
@pytest.mark.parametrize("preconditioner", ["auto", None])
@pytest.mark.parametrize(
    "values", [np.geomspace(1e-8, 1, 200), np.full(1000, 3.0), np.full(300, 0.5)]
)
def test_diagonal_determinants(values, wrap, preconditioner):
    estimate = logdet(wrap(np.diag(values)), preconditioner=preconditioner)
    assert covers(estimate, np.log(values).sum())
    assert estimate.error <= 1e-3 * abs(estimate.value)


@pytest.mark.parametrize("dtype", DTYPES)
def test_logdet_with_a_given_nystrom(dtype):
    values = 0.9 ** np.arange(N)
    matrix = gallery.with_eigenvalues(values, dtype=dtype)
    estimate = logdet(matrix, shift=1e-2, preconditioner=mfree.nystrom(matrix, 60))
    assert "Nyström rank 60" in estimate.method
    assert abs(estimate.value - np.log(values + 1e-2).sum()) <= 1.5 * estimate.error
    assert estimate.converged


@pytest.mark.parametrize(("kind", "choice"), [("gaussian", "Nyström"), ("matern32", "Vecchia")])
def test_logdet_of_a_kernel(kind, choice):
    X = gallery.points(2500)
    truth = np.linalg.slogdet(kernel_matrix(X, None, kind, 0.15) + 1e-3 * np.eye(2500))[1]
    estimate = logdet(mfree.Kernel(X, kind=kind, lengthscale=0.15), shift=1e-3)
    assert choice in estimate.method
    assert abs(estimate.value - truth) <= 1.5 * estimate.error <= 1.5e-3 * abs(truth)


def test_logdet_of_a_laplacian():
    dims = (20, 20, 20)
    estimate = logdet(gallery.laplacian(dims))
    truth = np.log(gallery.laplacian_eigenvalues(dims)).sum()
    assert abs(estimate.value - truth) <= 1.5 * estimate.error <= 1.5e-3 * truth


@pytest.mark.parametrize("preconditioner", ["auto", None])
@pytest.mark.parametrize("n", [50, 2000])
@pytest.mark.parametrize(("shift", "fault"), [(0, "singular"), (-1e-2, "indefinite")])
def test_logdet_says_singular_or_indefinite(n, shift, fault, preconditioner):
    L = gallery.graph_laplacian(gallery.power_law_graph(n))
    for A in (L, hidden_with_matmat(L), mfree.Diagonal(np.arange(n) % 7)):
        with pytest.raises(ValueError, match=fault):
            logdet(A, shift=shift, preconditioner=preconditioner)


@pytest.mark.parametrize("function", [trace, logdet])
def test_budget(function):
    A = hidden_with_matmat(gallery.with_eigenvalues(SPECTRA["flat"]))
    estimate = function(A, budget=100)
    assert estimate.products <= 100
    assert not estimate.converged
    with pytest.raises(ConvergenceError, match="Raise budget"):
        function(A, budget=100, rtol=1e-6)
    # Enough to read every column at first, but not once probing has begun.
    assert function(A, budget=N + 10, rtol=1e-6, check=False).products <= N + 10


def test_logdet_refuses_a_preconditioner_without_a_determinant():
    with pytest.raises(TypeError, match="only mfree's own"):
        logdet(np.eye(9), preconditioner=np.eye(9))


@pytest.mark.parametrize("seed", range(4))
def test_a_good_preconditioner_does_not_hide_a_singular_matrix(seed):
    for A in (
        (0.1 + seed) * path_laplacian(N),
        gallery.with_eigenvalues(np.linspace(1, 2, N) * (np.arange(N) > 0), rng=seed),
        gallery.with_eigenvalues(np.arange(N) < 20, rng=seed),
        N * np.eye(N) - 1,
    ):
        with pytest.raises(ValueError, match="singular"):
            logdet(A, rng=seed)


@pytest.mark.parametrize("wrap", [mfree.Diagonal, np.diag])
def test_interval_covers_what_a_negative_shift_cancels(wrap):
    estimate = logdet(wrap(np.float32([1, 2])), shift=-0.9999)
    assert covers(estimate, np.log(1e-4) + np.log(1.0001))


@pytest.mark.parametrize(
    ("values", "method", "most"),
    [
        (0.8 ** np.arange(N), "XNysTrace", 60),
        (-(0.8 ** np.arange(N)), "XNysTrace", 60),
        ((-0.8) ** np.arange(N), "XTrace", 130),
        (np.arange(N) < 30, "XNysTrace", 40),
    ],
)
@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_trace_exploits_a_decaying_spectrum(values, method, most, scale):
    estimate = trace(hidden_with_matmat(scale * gallery.with_eigenvalues(values)))
    assert method in estimate.method
    assert estimate.products <= most
    assert abs(estimate.value - scale * values.sum()) <= 1.5 * estimate.error


def test_trace_goes_on_where_memory_stops_the_sketch():
    values = 1 / np.arange(1.0, N + 1) ** 2
    A = hidden_with_matmat(gallery.with_eigenvalues(values))
    estimate = trace(A, budget=500, memory=2400 * N)
    assert "deflating" in estimate.method
    assert abs(estimate.value - values.sum()) <= 1.5 * estimate.error < 4e-3


def test_trace_with_several_shifts():
    A = hidden_with_matmat(gallery.with_eigenvalues(SPECTRA["flat"]))
    estimate = trace(A, shift=[1, -1], rtol=1e-2)
    assert (abs(estimate.value - [3 * N, N]) <= 1.5 * estimate.error).all()


@pytest.mark.parametrize("preconditioner", ["auto", "jacobi", None])
@pytest.mark.parametrize("n", [100, 1500])
def test_logdet_with_several_shifts(n, preconditioner):
    X, shifts = gallery.points(n), [1, 0.01, 0.1, 1]
    values = np.linalg.eigvalsh(kernel_matrix(X, None, "matern52", 0.1))
    K = mfree.Kernel(X, kind="matern52", lengthscale=0.1)
    estimate = logdet(K, shift=shifts, preconditioner=preconditioner, atol=30)
    truth = [np.log(values + shift).sum() for shift in shifts]
    assert (abs(estimate.value - truth) <= 1.5 * estimate.error).all()
    assert logdet(K, shift=shifts, preconditioner=None, budget=999).products <= 999


@pytest.mark.parametrize("n", [50, 3000])
@pytest.mark.parametrize("shift", [0, 0.5])
def test_pseudo_determinant(n, shift):
    path = path_laplacian(n)
    truth = np.log(shift + 4 * np.sin(np.arange(1, n) * np.pi / (2 * n)) ** 2).sum()
    estimate = logdet(path, shift=shift, nullspace=np.ones(n), rtol=0.01)
    assert abs(estimate.value - truth) <= 1.5 * estimate.error
    with pytest.raises(ValueError, match="singular"):
        logdet(scipy.sparse.block_diag([path, path]), nullspace=np.ones(2 * n))


def structured():
    rng = np.random.default_rng(3)
    small, tall = gallery.with_eigenvalues(np.arange(1.0, 8), dtype=complex), draw(rng, (90, 4))
    ring = mfree.Circulant([3, 1j, 0, 0, -1j])
    yield ring
    yield 2 * mfree.Kronecker(small, ring + mfree.Identity(5), mfree.Diagonal([1, 2]))
    yield mfree.Kronecker(-small, hidden(-small))
    yield mfree.LowRank(tall)
    yield mfree.LowRank(tall * [1, 2, 3, -1e-4], tall)
    yield mfree.nystrom(tall @ tall.T, 3)


@pytest.mark.parametrize("A", list(structured()))
def test_structure_gives_exact_determinants(A):
    estimate = logdet(A, shift=0.1)
    assert "known eigenvalues" in estimate.method
    truth = np.linalg.slogdet(A.toarray() + 0.1 * np.eye(A.shape[0]))[1]
    assert estimate.value == pytest.approx(truth, abs=1e-9)


def test_structure_shows_a_singular_matrix():
    ring = mfree.Circulant([2, -1, 0, -1])
    for A in (mfree.LowRank(np.ones(9)), ring):
        with pytest.raises(ValueError, match="singular"):
            logdet(A)
    assert logdet(ring, nullspace=np.ones(4)).value == pytest.approx(np.log(16))


def test_dominance_spares_a_full_solve_but_proves_nothing_false():
    L = gallery.laplacian((60, 60, 60))
    assert logdet(L, rtol=3e-3).iterations < 30  # ruling out a null vector takes about 90
    floating = gallery.graph_laplacian(gallery.power_law_graph(100))
    with pytest.raises(ValueError, match="singular"):
        logdet(scipy.sparse.block_diag([gallery.laplacian((20, 20, 20)), floating]))


def test_float32_products_only_where_they_are_accurate():
    X = gallery.points(3000, 6)
    truth = np.linalg.slogdet(kernel_matrix(X, None, "matern32", 0.7) + 0.01 * np.eye(3000))[1]
    for offset in (0, 1e7):
        K = mfree.Kernel(X + offset, kind="matern32", lengthscale=0.7)
        estimate = logdet(K, shift=0.01, rtol=3e-3)
        assert ("float32" in estimate.method) == (offset == 0)
        assert abs(estimate.value - truth) <= 1.5 * estimate.error


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_small_sparse_matrix_is_factorised(dtype):
    estimate = logdet(gallery.laplacian((40, 50)).astype(dtype), shift=[0, 1])
    truth = np.log(gallery.laplacian_eigenvalues((40, 50)) + np.array([[0], [1]])).sum(axis=1)
    assert "sparse factorisation" in estimate.method
    assert (abs(estimate.value - truth) <= estimate.error).all()
    assert estimate.error.max() < 1e-9


def test_a_hermitian_callable_needs_no_adjoint():
    L = gallery.graph_laplacian(gallery.power_law_graph(N))
    A, values = mfree.asoperator(L.dot, shape=L.shape), np.linalg.eigvalsh(L.toarray())
    assert float(logdet(A, nullspace=np.ones(N))) == pytest.approx(np.log(values[1:]).sum(), 2e-3)
    with pytest.raises(ValueError, match="indefinite"):
        logdet(A, shift=-3, preconditioner=None)
