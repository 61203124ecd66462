"""Structured operators whose eigenvectors, or whose factor, make every function exact."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from helpers import DTYPES, draw, relative_error

import mfree
from mfree import Circulant, Convolution, Gram, Kronecker, gallery

SHIFT = 0.01
BUMP = np.hanning(11)[1:-1]


def unit(psf):
    return psf / np.abs(psf).sum()


def covariance(order, dtype):
    return gallery.with_eigenvalues(0.7 ** np.arange(order), dtype=dtype)


def periodic(dtype, rng):
    column = np.fft.ifft(np.abs(np.fft.fft(draw(rng, 601, dtype))) ** 6)
    column = column / np.abs(column).sum() * 5
    return Circulant((column if np.dtype(dtype).kind == "c" else column.real).astype(dtype))


# Positive semidefinite, of order about 600 and norm about 1.
OPERATORS = {
    "circulant": periodic,
    "Gram of a circulant": lambda dtype, rng: Gram(Circulant(draw(rng, 600, dtype) / 50)),
    "wrapped, even filter": lambda dtype, rng: Gram(
        3j ** (np.dtype(dtype).kind == "c")
        * Convolution(unit(draw(rng, (8, 6), dtype)), (25, 24), mode="wrap")
    ),
    "wrapped, 3-D": lambda dtype, rng: Gram(
        2 * Convolution(unit(draw(rng, (5, 11, 3), dtype)), (9, 7, 10), mode="wrap")
    ),
    "reflected": lambda dtype, rng: Convolution(
        unit(np.outer(*[np.convolve(BUMP, BUMP)] * 2)).astype(dtype), (25, 24)
    ),
    "reflected, wider than the image": lambda dtype, rng: Gram(
        Convolution(unit(np.outer(BUMP, BUMP[1:-1])).astype(dtype), (3, 200))
    ),
    "Kronecker": lambda dtype, rng: 2 * Kronecker(covariance(25, dtype), covariance(24, dtype)),
    "Gram of a wide Kronecker": lambda dtype, rng: Gram(
        Kronecker(*(draw(rng, shape, dtype) / 5 for shape in [(5, 10), (9, 6), (12, 10)]))
    ),
}


@pytest.fixture(params=OPERATORS)
def problem(request, dtype, rng):
    """The operator, and the eigenpairs of it plus the shift."""
    A = OPERATORS[request.param](dtype, rng)
    matrix = A @ np.eye(A.shape[0]) + SHIFT * np.eye(A.shape[0])
    return A, *np.linalg.eigh(matrix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_solves_and_determinants(problem, dtype, rng):
    A, values, vectors = problem
    b, eps = draw(rng, A.shape[0], dtype), np.finfo(dtype).eps
    solution = mfree.solve(A, b, shift=[SHIFT, 2 * SHIFT])
    assert solution.x.dtype == dtype
    assert solution.iterations <= 13  # ten may pass before the set-up is known to pay
    for x, more in zip(solution.x, (0, SHIFT), strict=True):
        truth = vectors @ (vectors.conj().T @ b / (values + more))
        assert relative_error(x, truth) < 100 * eps**0.5
    estimate = mfree.logdet(A, shift=SHIFT)
    assert estimate.value == pytest.approx(np.log(values).sum(), rel=1e-11)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("f", [np.sqrt, lambda x: np.exp(3j * x)])
def test_functions(problem, f, dtype, rng):
    A, values, vectors = problem
    truth, b = vectors * f(values) @ vectors.conj().T, draw(rng, (A.shape[0], 3), dtype)
    product, entries = mfree.funm_multiply(A, f, b, shift=SHIFT), mfree.diagonal(A, f, shift=SHIFT)
    assert product.method == entries.method == "exact, from the known eigenvectors"
    assert product.x.dtype == entries.value.dtype == np.result_type(dtype, f(np.float32(1)))
    # LAPACK's own errors are about 1e-14.
    assert relative_error(product.x, truth @ b) <= product.error.max() + 1e-13
    assert (
        np.abs(entries.value - truth.diagonal().reshape(entries.value.shape))
        <= entries.error + 1e-13
    ).all()
    assert product.error.max() < 1e4 * np.finfo(dtype).eps


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_deblurring_with_a_small_penalty(mode, rng):
    A, b = Convolution(unit(np.outer(BUMP, BUMP)), (25, 24), mode=mode), draw(rng, 600)
    fit, matrix = mfree.lstsq(A, b, shift=1e-8), A.toarray()
    truth = np.linalg.lstsq(np.vstack([matrix, 1e-4 * np.eye(600)]), np.pad(b, (0, 600)))[0]
    assert relative_error(fit.x, truth) < 1e-9
    assert fit.iterations < 20


def test_a_singular_blur_keeps_the_shortest_solution(rng):
    A, b = Convolution([1, 0, 1], 200, mode="wrap"), draw(rng, 200)
    assert relative_error(mfree.lstsq(A, b).x, np.linalg.pinv(A.toarray(), 1e-10) @ b) < 1e-8


def test_graded_kronecker_factors(rng):
    weights, plain, other = np.logspace(0, -8, 20), draw(rng, (40, 20)), draw(rng, (30, 15))
    A, whole = Gram(Kronecker(plain * weights, other)), np.kron(plain, other)
    columns, gram = np.repeat(weights, 15), whole.T @ whole
    truth = np.linalg.slogdet(gram)[1] + 2 * np.log(columns).sum()
    assert mfree.logdet(A).value == pytest.approx(truth, rel=1e-10)


def test_kronecker_factors_are_formed_only_within_memory(rng):
    factor = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(999, 1000))
    A, b = Gram(Kronecker(factor, np.triu(np.ones((2, 2))))), draw(rng, 2000)
    calls = [
        lambda **options: mfree.logdet(A, shift=1, rtol=0.01, **options),
        lambda **options: mfree.trace(A, "exp", rtol=0.1, **options),
        lambda **options: mfree.solve(A, np.tile(b, (8, 1)).T, shift=1e-6, **options),
    ]
    for call in calls:
        call(memory=4e6)  # which compiles
        tracemalloc.start()
        call(memory=4e6)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8e6  # the bytes of the factor's Gram matrix


@pytest.mark.parametrize("scale", [1e-160, 1e160])
def test_least_squares_at_scales_whose_squares_are_out_of_range(scale, rng):
    column, b = np.pad([2.0, 1], (0, 298)), draw(rng, 300)
    truth = np.linalg.solve(Circulant(column).toarray(), b)
    for A in (Circulant(scale * column), scale * Circulant(column)):
        assert relative_error(mfree.lstsq(A, b).x * scale, truth) < 1e-7


def test_a_pole_on_a_direction_that_b_lacks(rng):
    A = Circulant(np.roll(np.pad([-1.0, 2, -1], (0, 61)), -1))
    x = draw(rng, 64)
    x -= x.mean()
    assert relative_error(mfree.funm_multiply(A, "inv", A @ x, rtol=1e-6).x, x) < 1e-6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_even", [True, False])
def test_low_rank_plus_diagonal(dtype, is_even, rng):
    U, b = draw(rng, (1500, 60), dtype) / 10, draw(rng, 1500, dtype)
    noise = (np.ones(1500) if is_even else 0.1 + rng.random(1500)).astype(U.real.dtype)
    A = 2 * mfree.LowRank(U) + mfree.Diagonal(noise)
    double = U.astype(np.promote_types(dtype, float))
    matrix = 2 * double @ double.conj().T + np.diag(noise)
    solution = mfree.solve(A, b, shift=[0, 1])
    assert solution.iterations <= 2
    assert relative_error(solution.x[0], np.linalg.solve(matrix, b)) < np.finfo(dtype).eps ** 0.5
    estimate = mfree.logdet(A, memory=2.5e7)  # too little to form it
    core = np.eye(60) + 2 * double.conj().T / noise @ double
    truth = np.linalg.slogdet(core)[1] + np.log(noise, dtype=float).sum()
    assert abs(estimate.value - truth) <= estimate.error
    assert estimate.products < 30
